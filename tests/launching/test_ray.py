"""Ray Train, which makes the process group itself."""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import pytest
from launcher_checks import output_of, plain_digest, private_loopback

HERE = Path(__file__).parent


@pytest.mark.skipif(
    not importlib.util.find_spec("ray"), reason="Ray isn't installed; run `make launchers`"
)
def test_ray_train_gives_the_same_digest_and_keeps_its_group():
    # pytest's own folders make the paths of Ray's sockets too long.
    with private_loopback() as enter, tempfile.TemporaryDirectory() as folder:
        # Without this file Ray asks the clouds' metadata servers, even with usage stats off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        output_of(
            *enter,
            sys.executable,
            HERE / "ray_program.py",
            folder,
            HOME=folder,
            PYTHONPATH=f"{HERE}:{os.environ['PYTHONPATH']}",
            RAY_USAGE_STATS_ENABLED="0",
            # At Ray's default of 15, its workers get almost no time beside other tests.
            RAY_worker_niceness="0",
            # Despite its name, this makes Ray take loopback as its address on every system.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )
        found = [Path(folder, f"{rank}.txt").read_text() for rank in range(2)]
    assert found == [f"an existing process group, 2, {plain_digest()}"] * 2
