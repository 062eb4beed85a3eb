"""The released commit beside today's code: the same scripts, digests and checkpoints.

As a script, this file is one side. It runs on whichever samestep and harness its path has.
"""

import contextlib
import json
import os

import loop_shapes
import pytest
import torch
from earlier_commits import running_on, side_folder
from loop_checks import stop
from processes import Job, results
from released_scripts import SCRIPTS, play
from safetensors.torch import load_file

import samestep
from samestep import cli

RELEASE = "2e0373b"


def play_all(folder, stop_at=None):
    """Under a name, what the script gave. One lane allows one process only."""
    several = os.environ["WORLD_SIZE"] != "1"
    names = [name for name, each in SCRIPTS.items() if not several or each[1]["lanes"] > 1]
    return {name: play(name, folder / name, stop_at) for name in names}


# Today's shapes, each stopped in its middle and near its end.
def play_shapes(folder, copies=1, stops=False):
    found = {}
    for name, (function, steps, _) in loop_shapes.SHAPES.items():
        for number, step in enumerate([steps // 2 - 1, steps - 3][:copies]):
            with contextlib.suppress(SystemExit):
                strike = loop_shapes.signal_at(step) if stops else None
                out = folder / f"{name} {number}"
                found[out.name] = loop_shapes.play(function, out, strike, lanes=2, progress=False)
    return found


RECIPES = {
    "images": ["--steps", "6", "--log-every", "5"],
    "relu": ["--steps", "6"],
    "text": ["--steps", "6", "--width", "32", "--layers", "1", "--block", "8", "--data", __file__],
}


def recipe(name, folder):
    status = cli.main(["train", name, "--out", str(folder / name), *RECIPES[name]])
    assert not status
    return load_file(folder / name / "model.safetensors")


def one_side(folder):
    torch.save(results(1, play_all, folder / "unbroken")[0], folder / "unbroken.pt")
    assert not any(results(1, play_all, folder / "stopped", 5)[0].values())
    torch.save(results(1, play_shapes, folder / "shapes")[0], folder / "shapes.pt")
    results(1, play_shapes, folder / "stopped shapes", 2, True)
    for name in RECIPES:
        results(1, recipe, name, folder / "recipes")
        stop(1, 3, recipe, name, folder / "stopped recipes")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("release")


@pytest.fixture(scope="module")
def sides(folder):
    with running_on(RELEASE, __file__, folder, ["tests", "tests/loops"], ["tests/checkpoint"]):
        today = results(1, play_all, folder / "today")[0]
    several = Job(3, play_all, folder / "stopped").wait()[0]
    assert several.status == 0, several.output
    resumed = {"one lane": results(1, play, "one lane", folder / "stopped/one lane")[0]}
    return torch.load(folder / "unbroken.pt"), today, resumed | several.value, several.output


def losses(outcome):
    rows = map(json.loads, outcome["rows"].splitlines())
    return [row["loss"] for row in rows if "loss" in row]


@pytest.mark.parametrize("side", [1, 2], ids=["from the start", "from the release's checkpoint"])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_ends_as_under_the_release(sides, name, side):
    released, found = sides[0][name], sides[side][name]
    assert len(losses(found)) == 8
    if SCRIPTS[name][2] is None:
        assert samestep.digest(found["weights"]) == samestep.digest(released["weights"])
        assert found["rows"] == released["rows"]
        return
    tolerance = 0.01 if "16" in name else 1e-5
    torch.testing.assert_close(found["weights"], released["weights"], rtol=0, atol=tolerance)
    assert losses(found) == pytest.approx(losses(released), abs=tolerance)


def test_a_resume_from_the_release_says_that_rounding_has_changed(sides):
    assert sides[3].count("rounds differently") == sides[3].count("resuming from") > 0


def test_every_loop_shape_goes_on_from_the_release_s_checkpoints(sides, folder):
    released = torch.load(folder / "shapes.pt")
    [resumed] = results(1, play_shapes, folder / "stopped shapes", 2)
    assert len(resumed) == 2 * len(released) == 78
    assert [k for k, each in resumed.items() if each != released[f"{k[:-2]} 0"]] == []


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_goes_on_from_the_release_s_checkpoint(sides, folder, name):
    outcome = Job(2, recipe, name, folder / "stopped recipes").wait()[0]
    assert outcome.status == 0 and "after step 3" in outcome.output, outcome.output
    released = load_file(folder / "recipes" / name / "model.safetensors")
    # The text recipe's loss is a Mean, whose rounding has changed.
    torch.testing.assert_close(outcome.value, released, rtol=0, atol=1e-5 * (name == "text"))
    if name == "images":  # its row of train/loss spans the stop
        stopped, whole = (folder / each / name for each in ("stopped recipes", "recipes"))
        assert (stopped / "metrics.jsonl").read_text() == (whole / "metrics.jsonl").read_text()


if __name__ == "__main__":
    one_side(side_folder())
