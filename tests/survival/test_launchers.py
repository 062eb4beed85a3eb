"""`samestep run --min-processes`, on one host and in three network namespaces."""

import os
import signal

import launches
import namespaces
import outliving
import pytest
from cluster import Cluster
from processes import results

EPOCHS = 30
pytestmark = pytest.mark.slow
needs_namespaces = pytest.mark.skipif(not namespaces.available(), reason="needs root and iproute2")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    results(1, lambda: outliving.train("plain", folder, EPOCHS) and None)
    return outliving.record(folder)


def steps_lost(cluster):
    return [row["steps_lost"] for row in outliving.losses_in(cluster.folder / "run")]


def test_the_launcher_lets_the_others_go_on_and_restarts_when_too_few_are_left(
    undisturbed, tmp_path
):
    with Cluster(tmp_path, "plain", [3], EPOCHS, least=2) as cluster:
        for step in 4, 12:
            cluster.until_step(step)
            os.kill(next(iter(cluster.processes())), signal.SIGKILL)
        cluster.until(lambda: "resuming from" in cluster.output)
        assert cluster.finish() == [0], cluster.output
        assert steps_lost(cluster) == [None, None]
    assert outliving.record(tmp_path / "run") == undisturbed


@needs_namespaces
@pytest.mark.parametrize(
    ("lose", "bring_back", "host"),
    [("kill_host", "start", 0), ("cut_host", "plug_host", 0), ("freeze_host", "wake_host", 1)],
)
def test_a_host_is_lost_and_comes_back(undisturbed, tmp_path, lose, bring_back, host):
    with Cluster(tmp_path, "plain", [1, 2, 1], EPOCHS, pause_s=0.1) as cluster:
        cluster.until_step(4)
        getattr(cluster, lose)(host)
        cluster.until(lambda: "took over" in cluster.output)
        cluster.until_step(cluster.steps + 3)
        getattr(cluster, bring_back)(host)
        cluster.until(lambda: "resuming from" in cluster.output and len(cluster.processes()) == 4)
        assert cluster.finish() == [0, 0, 0], cluster.output
        assert steps_lost(cluster) == [None], cluster.output
    assert outliving.record(tmp_path / "run") == undisturbed


@needs_namespaces
def test_of_two_halves_only_one_goes_on(undisturbed, tmp_path):
    with Cluster(tmp_path, "plain", [2, 2], EPOCHS) as cluster:
        cluster.until_step(4)
        cluster.cut_host(1)
        cluster.until(lambda: cluster.output.count("the others have gone on without it") == 2)
        assert cluster.finish(of_all=False) == [0] and cluster.output.count("took over") == 1
    assert outliving.record(tmp_path / "run") == undisturbed


@pytest.mark.parametrize(
    ("flags", "words"), [(["-n", 2], "more than the 2 that"), (["--ranks", 4], "needs lanes")]
)
def test_flags_that_cannot_work_are_refused(tmp_path, flags, words):
    (script := tmp_path / "train.py").touch()
    command = "samestep", "run", *flags, "--min-processes", 3, script
    ended = launches.Launch(*command, fresh=False).wait()
    assert ended.status and words in ended.output
