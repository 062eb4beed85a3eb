import gc
import os
from multiprocessing import forkserver
from pathlib import Path

import processes  # noqa: F401  (it says what the server imports)
import pytest

HURRIED = Path(__file__).parent / "support" / "hurried"

# TRL's trainers would report to the Hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# There are more processes than cores, so a thread that spins while it waits holds up another.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"
# On a machine with a GPU a `Run` would take it, and most tests' models are on the CPU.
if os.environ.get("TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


# What `make test` leaves to `make test-all`.
SLOW = (
    *("launching/", "ranks/", "comm/test_across_hosts", "release/test_installing"),
    *("fronts/", "device/test_fronts", "release/test_fronts", "data/test_hugging_face"),
    *("checkpoint/test_names", "checkpoint/test_object_store", "checkpoint/test_outages"),
    *("checkpoint/test_resume_anywhere", "checkpoint/test_soak", "release/test_against_release"),
    *("survival/test_launchers", "survival/test_more_scripts"),
    *("check/", "manual/", "recipes/test_images_command", "recipes/test_text_recipe"),
    *("device/test_on_a_device", "step/test_inductor", "watchdog/test_reports"),
    *("checkpoint/test_shares", "checkpoint/test_record", "checkpoint/test_generated_loops"),
    *("comm/test_transports", "parallel/test_traffic", "device/test_backend", "data/test_by_lanes"),
    *("lanes/test_against_ddp", "lanes/test_collectives_against", "loop/test_loop_examples"),
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.relative_to(Path(__file__).parent).as_posix().startswith(SLOW):
            item.add_marker("slow")
    # Run last, a long file would idle the cores. So would the watchdog's tests, which mostly wait.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    items.sort(key=lambda item: item.path.parent.name not in ("watchdog", "fronts"))
    gc.freeze()  # or each full collection would search torch's modules and every test


@pytest.fixture
def store(tmp_path_factory):
    """An S3 server with the empty bucket `runs`."""
    from object_store import object_store

    with object_store(tmp_path_factory.mktemp("cache")) as store:
        yield store


@pytest.fixture(scope="module", autouse=True)
def hurried_interpreters(request):
    """Not for the jobs' server, nor where the way in which a process exits is what is tested."""
    forkserver.ensure_running()
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "watchdog" and request.path.name != "test_launching.py":
            patch.setenv("PYTHONPATH", str(HURRIED), prepend=os.pathsep)
        yield
