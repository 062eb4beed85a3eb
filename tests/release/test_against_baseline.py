"""The baseline commit beside today's code: every bit and every logged row is the same.

As a script, this file is the baseline's side.
"""

import json

import pytest
import released_scripts
from baseline_scripts import SCRIPTS, play_all
from earlier_commits import BASELINE, running_on, side_folder
from processes import results

RELEASED = list(released_scripts.SCRIPTS)
ADDED = [name for name in SCRIPTS if name not in RELEASED]
SHARDED = [name for name in ADDED if "sharded" in name]
WHOLE = [name for name in ADDED if name not in SHARDED]
SPREADABLE = [name for name in RELEASED if name != "one lane"]

# Joining processes costs more than a script's steps, so the scripts are dealt out to the layouts.
FROM_THE_START = {
    "on 3, shared": (3, "shared", ADDED[::2]),
    "on 2, network": (2, "network", ADDED[1::2]),
}
RESUMED = {
    "alone": (1, "alone", ["one lane", *SHARDED[::2]]),
    "on 2, shared": (2, "shared", SPREADABLE[::2] + WHOLE[1::2]),
    "on 3, network": (3, "network", SPREADABLE[1::2] + WHOLE[::2] + SHARDED[1::2]),
}


def one_side(folder):
    """The released scripts stop at an epoch's end, before its evaluation; the others within one."""
    [unbroken] = results(1, play_all, folder / "unbroken", SCRIPTS)
    (folder / "unbroken.json").write_text(json.dumps(unbroken))
    for count, names, stop_at in (1, RELEASED, 5), (1, WHOLE, 6), (2, SHARDED, 6):
        stopped = results(count, play_all, folder / "stopped", names, stop_at)
        assert stopped == [dict.fromkeys(names)] * count


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("baseline")


@pytest.fixture(scope="module")
def sides(folder):
    with running_on(BASELINE, __file__, folder):
        today = results(1, play_all, folder / "today", SCRIPTS)
    return json.loads((folder / "unbroken.json").read_text()), today


def assert_same(processes, baseline, transport):
    main, *others = processes
    assert [name for name in main if main[name]["weights"] != baseline[name]["weights"]] == []
    for name, outcome in main.items():
        assert outcome["rows"] == baseline[name]["rows"], name
        assert (outcome["steps"][-1], outcome["transport"]) == (8, transport), name
        assert all(each[name] == {**outcome, "rows": None} for each in others), name


def test_every_script_ends_as_on_the_baseline(sides):
    assert_same(sides[1], sides[0], "alone")


@pytest.mark.parametrize("layout", FROM_THE_START)
def test_several_processes_end_as_one_did_on_the_baseline(sides, layout, tmp_path):
    count, transport, names = FROM_THE_START[layout]
    assert_same(results(count, play_all, tmp_path, names, transport=transport), sides[0], transport)


@pytest.mark.parametrize("layout", RESUMED)
def test_the_baseline_s_checkpoints_go_on_to_the_same_end_on_another_count(sides, folder, layout):
    count, transport, names = RESUMED[layout]
    found = results(count, play_all, folder / "stopped", names, transport=transport)
    assert_same(found, sides[0], transport)
    # A script that began anew would have the same end.
    assert [name for name in names if found[0][name]["steps"][0] < 4] == []


if __name__ == "__main__":
    one_side(side_folder())
