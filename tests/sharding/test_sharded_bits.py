"""Sharding changes no bit."""

import os
import signal
from functools import partial

import pytest
import sharded_models as programs
from processes import LAYOUTS, Job, results

import samestep


@pytest.fixture(scope="module")
def whole():
    [found] = results(1, programs.train_all, False)
    assert len({each[0] for each in found.values()}) == len(found)
    return found


@pytest.mark.parametrize(("count", "transport"), LAYOUTS)
def test_one_result_on_any_processes(whole, count, transport):
    names = list(whole) if (count, transport) in [(1, "alone"), (3, "shared")] else ["own ways"]
    for found in results(count, programs.train_all, True, names, transport=transport):
        assert [name for name in names if found[name] != whole[name]] == []


@pytest.mark.parametrize("hosts", ["001", "0011", "0111"])
def test_one_result_across_hosts(whole, hosts):
    def on_its_host(names):
        os.environ["GROUP_RANK"] = hosts[int(os.environ["RANK"])]
        return programs.train_all(True, names)

    names = list(whole)[::3] if hosts == "001" else ["own ways", "Muon"]
    for found in results(len(hosts), on_its_host, names):
        assert [name for name in names if found[name] != whole[name]] == []


def test_muon_without_sharding_too(whole):
    assert results(3, programs.train_all, False, ["Muon"]) == [{"Muon": whole["Muon"]}] * 3


def resumable(folder, name, width, shard, stop_at):
    def after_step(run):
        if run.steps == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    run = samestep.Run(folder, lanes=programs.LANES, progress=False)
    block = programs.Adapted if name == "adapters" else programs.Block
    optimize = programs.PROGRAMS[name][1]
    build = partial(programs.Language, width, block)
    return programs.train(run, build, optimize, shard, after_step, epochs=3)


# The widest has several slices in a weight, and its state goes into parts.
@pytest.mark.parametrize(("name", "width"), [("tied weights", 300), ("adapters", 12), ("Muon", 12)])
def test_a_resume_may_change_both_processes_and_sharding(name, width, tmp_path):
    [expected] = results(1, resumable, None, name, width, False, None)
    for count, shard, stop_at in (4, True, 1), (3, True, 3), (2, False, 6):
        outcomes = Job(count, resumable, tmp_path, name, width, shard, stop_at).wait()
        assert [each.status for each in outcomes] == [75] * count, outcomes[0].output
    assert results(3, resumable, tmp_path, name, width, True, None) == [expected] * 3
