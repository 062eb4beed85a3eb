"""What earlier commits wrote, in stored/, opens whole. These runs are never written again.

Loaded values are compared exactly. Training after them isn't, since its bits depend on the CPU.
"""

import json
import shutil
from pathlib import Path

import pytest
import stored_scripts
from processes import Job, results
from stored_scripts import STOP, Net, plain

import samestep
from samestep.cli import main

STORED = Path(__file__).parent / "stored"


def written(name):
    return json.loads((STORED / f"{name}.json").read_text())


def copy_of(name, folder):
    return shutil.copytree(STORED / name, folder / name, symlinks=True)


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, each in items for k, v in leaves(each, f"{path}/{key}").items()}


@pytest.mark.parametrize(
    ("name", "count"),
    [("format_1", 3), ("format_2", 1), ("format_2", 3), ("trainer", 1), ("lightning", 1)],
)
def test_every_stored_value_comes_back_and_the_run_goes_on(name, count, tmp_path):
    expected = written(name)
    found = results(count, getattr(stored_scripts, name), copy_of(name, tmp_path))[0]
    # A resume may hand the script its last step's result again.
    assert found["first step"] in (STOP, STOP + 1)
    assert leaves(found["at the stop"]) == leaves(expected["at the stop"])
    assert leaves(found["at the end"]) == pytest.approx(leaves(expected["at the end"]), abs=1e-4)


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_the_newest_and_the_best_weights_load_without_a_run(name, tmp_path):
    folder, newest, best = copy_of(name, tmp_path), Net(), Net()
    assert (samestep.load(folder, newest), samestep.load(folder, best, best=True)) == (STOP, 4)
    assert plain(newest.state_dict()) == written(name)["at the stop"]["weights"]
    assert best.gain.equal(newest.gain) and not best.last.weight.equal(newest.last.weight)


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_inspect_shows_the_digest_of_the_stored_weights(name, tmp_path):
    samestep.load(folder := copy_of(name, tmp_path), model := Net())
    [outcome] = Job(1, main, ["inspect", str(folder)]).wait()
    assert not outcome.status and not outcome.value, outcome
    assert samestep.digest(model) in outcome.output
