"""The hub's decisions, with the time under the test's control."""

from samestep.watchdog.detector import FailureDetector


def pulses(detector, ranks, start, stop, stopped=False):
    for now in range(start, stop + 1):
        for rank in ranks:
            detector.hear(rank, {"kind": "pulse", "stopped": stopped}, now)
        yield now, detector.notice(now), detector.verdict(now)


def test_a_silent_host_is_named_at_ten_seconds_and_ends_the_run_at_the_timeout():
    detector = FailureDetector(["a", "b"], timeout_s=60)
    seen = list(pulses(detector, [0], 0, 60))
    assert [now for now, notice, _ in seen if notice] == [10]
    assert "process 1 on b: silent" in seen[10][1]
    assert [now for now, _, verdict in seen if verdict] == [60]


def test_a_job_that_is_suspended_as_a_whole_is_no_failure():
    detector = FailureDetector(["a", "a"], timeout_s=20)
    seen = [*pulses(detector, [0, 1], 0, 100, stopped=True), *pulses(detector, [0, 1], 101, 130)]
    assert not any(notice or verdict for _, notice, verdict in seen)


def test_a_bystander_that_speaks_first_is_not_blamed():
    detector = FailureDetector(["a", "a"], timeout_s=60)
    detector.hear(0, {"kind": "failed", "guilt": 0, "report": "innocent"}, 1.0)
    assert detector.verdict(1.5) is None
    detector.hear(1, {"kind": "failed", "guilt": 2, "report": "guilty"}, 1.6)
    assert detector.verdict(1.7) == "guilty"


def verdicts(waiting, progress):
    detector = FailureDetector(["a", "b"], timeout_s=20)
    for now, _, verdict in pulses(detector, [0, 1], 0, 40):
        for rank in (0, 1):
            status = {"waiting": waiting[rank], "progress": progress(now), "stalled": False}
            detector.hear(rank, {"kind": "status", "site": "train.py:7", **status}, now)
        if verdict:
            return now, verdict
    return None


def test_a_run_is_stuck_only_if_all_wait_and_none_gets_further():
    now, verdict = verdicts([True, True], lambda now: min(now, 5))
    assert now == 25 and "processes 0 and 1: waiting, after step 0, at train.py:7" in verdict
    assert verdicts([True, False], lambda now: 0) is None
    assert verdicts([True, True], lambda now: now // 15) is None
