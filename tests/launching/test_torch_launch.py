"""`python -m torch.distributed.launch`, which adds a flag to the script's own."""

import argparse
import sys

import pytest
from launcher_checks import output_of, private_loopback
from processes import results

import samestep
from samestep import cli

RECIPE = ["train", "relu", "--steps", "3", "--lanes", "2"]


def test_a_recipe_gives_the_same_weights(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.launch", "--nproc-per-node", 2]
    # The launcher's store listens on every interface, at one fixed port.
    with private_loopback() as enter:
        output = output_of(*enter, *launcher, "-m", "samestep", *RECIPE, "--out", tmp_path / "two")
    assert "processes: 2" in output
    assert results(1, cli.main, [*RECIPE, "--out", str(tmp_path / "one")]) == [0]
    one, two = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("one", "two"))
    assert one == two


@pytest.mark.parametrize("flag", ["--local-rank=1", "--local_rank=1"])
def test_a_parser_accepts_each_spelling(flag):
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    samestep.add_launcher_flags(parser)
    assert vars(parser.parse_args([flag, "mnist"])) == {"data": "mnist", "local_rank": 1}


def test_the_helper_and_launch_import_no_torch():
    code = "import sys; from samestep import add_launcher_flags, launch; print(*sys.modules)"
    assert "torch" not in output_of(sys.executable, "-c", code).split()
