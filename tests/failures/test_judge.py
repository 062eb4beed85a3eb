"""The hub's decisions, with the time under the test's control."""

from samestep.watchdog.detector import FailureDetector


def pulses(judge, ranks, start, stop, stopped=False):
    for now in range(start, stop + 1):
        for rank in ranks:
            judge.hear(rank, {"kind": "pulse", "stopped": stopped}, now)
        yield now, judge.notice(now), judge.verdict(now)


def test_a_silent_host_is_named_at_ten_seconds_and_ends_the_run_at_the_timeout():
    judge = FailureDetector(["a", "b"], timeout_s=60)
    seen = list(pulses(judge, [0], 0, 60))
    assert [now for now, notice, _ in seen if notice] == [10]
    assert "process 1 on b: silent" in seen[10][1]
    assert [now for now, _, verdict in seen if verdict] == [60]


def test_a_job_that_is_suspended_as_a_whole_is_no_failure():
    judge = FailureDetector(["a", "a"], timeout_s=20)
    seen = [*pulses(judge, [0, 1], 0, 100, stopped=True), *pulses(judge, [0, 1], 101, 130)]
    assert not any(notice or verdict for _, notice, verdict in seen)


def test_a_bystander_that_speaks_first_is_not_blamed():
    judge = FailureDetector(["a", "a"], timeout_s=60)
    judge.hear(0, {"kind": "failed", "bystander": True, "report": "innocent"}, 1.0)
    assert judge.verdict(1.5) is None
    judge.hear(1, {"kind": "failed", "bystander": False, "report": "guilty"}, 1.6)
    assert judge.verdict(1.7) == "guilty"
