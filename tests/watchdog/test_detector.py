"""The hub's decisions, with the time under the test's control."""

import pytest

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
    assert detector.verdict(1.7) == ("guilty", 1)


@pytest.mark.parametrize(("number", "name"), [(9, "SIGKILL"), (40, "signal 40")])
def test_a_death_is_reported_also_if_python_has_no_name_for_the_signal(number, name):
    detector = FailureDetector(["a", "a"], timeout_s=60)
    detector.hear(1, {"kind": "gone", "status": -number}, 1.0)
    assert f"process 1 on a was killed by {name}." in detector.verdict(2.0).report


def verdicts(waiting, progress):
    detector = FailureDetector(["a", "b"], timeout_s=20)
    for now, _, verdict in pulses(detector, [0, 1], 0, 40):
        for rank in (0, 1):
            status = {"waiting": waiting[rank], "progress": progress(now), "stalled": False}
            detector.hear(rank, {"kind": "status", "site": "train.py:7", **status}, now)
        if verdict:
            return now, verdict.report
    return None


def test_a_run_is_stuck_only_if_all_wait_and_none_gets_further():
    now, verdict = verdicts([True, True], lambda now: min(now, 5))
    assert now == 25 and "processes 0 and 1: waiting, after step 0, at train.py:7" in verdict
    assert verdicts([True, False], lambda now: 0) is None
    assert verdicts([True, True], lambda now: now // 15) is None


def play(seconds, statuses, timeout_s=20):
    """`statuses(now)` gives each process's status, or None where it is stopped."""
    count = len(statuses(0))
    detector, notices = FailureDetector(["a"] * count, timeout_s), {}
    for now in range(seconds):
        for rank, status in enumerate(statuses(now)):
            detector.hear(rank, {"kind": "pulse", "stopped": status is None}, now)
            if status is not None:
                detector.hear(rank, {**BUSY, "site": f"train.py:{rank}", **status}, now)
        if text := detector.notice(now):
            notices[now] = text
        if verdict := detector.verdict(now):
            return notices, (now, verdict)
    return notices, None


BUSY = {"kind": "status", "waiting": False, "stalled": False, "progress": 0}
WAITING, IN_ALL_REDUCE = {"waiting": True}, {"waiting": True, "call": "all_reduce"}


def test_when_nobody_gets_further_each_line_is_shown_once_and_the_run_goes_on():
    notices, verdict = play(200, lambda now: [{"progress": min(now, 5) + now // 100}] * 2)
    assert verdict is None
    assert notices == {
        25: "no step or other call to samestep for 20 s; the run goes on.\n"
        "  process 0: busy, after step 0, at train.py:0\n"
        "  process 1: busy, after step 0, at train.py:1"
    }
    assert play(200, lambda now: [{"progress": now // 19}] * 2) == ({}, None)


def test_a_process_that_has_finished_has_got_further():
    detector = FailureDetector(["a", "a"], timeout_s=20)
    for now, _, _ in pulses(detector, [0, 1], 0, 30):
        detector.hear(0, {**BUSY, "site": "train.py:7", "progress": min(now, 2)}, now)
        detector.hear(1, {**BUSY, "site": "train.py:9"}, now)
    detector.hear(0, {"kind": "done"}, 30.1)
    assert detector.notice(30.2) is None


def test_a_wait_for_several_shows_each_line_by_the_timeout():
    notices, verdict = play(60, lambda now: [WAITING, {}, {}], timeout_s=4)
    assert verdict is None and list(notices) == [4]
    assert all(f"process {r}: busy, after step 0, at train.py:{r}" in notices[4] for r in (1, 2))


def test_a_collective_of_the_script_s_ends_the_run_only_if_nobody_can_come():
    _, (now, (report, status)) = play(60, lambda now: [IN_ALL_REDUCE, WAITING])
    assert (now, status) == (20, 1)
    assert "process 0: waiting in torch.distributed's all_reduce" in report
    notices, verdict = play(60, lambda now: [IN_ALL_REDUCE, {}])
    assert verdict is None and "all_reduce at train.py:0; the run goes on" in notices[10]
    assert play(60, lambda now: [{**IN_ALL_REDUCE, "progress": now}] * 2) == ({}, None)


def test_a_pause_counts_as_no_wait():
    for status in (WAITING, {}):
        assert play(515, lambda now, s=status: [None if 5 < now < 500 else s] * 2) == ({}, None)


def test_a_stop_on_a_signal_ends_only_those_that_wait_for_it_and_hides_no_failure():
    def after_stop(news):
        detector = FailureDetector(["a", "a"], timeout_s=60)
        detector.hear(1, {"kind": "gone", "status": 75, "step": 4}, 0)
        for now in (0, 1, 2):
            detector.hear(0, {"site": "train.py:7", **news}, now)
        return detector.verdict(2)

    assert after_stop(BUSY) is None
    for news in ({**BUSY, **WAITING}, {"kind": "failed", "guilt": 0, "report": "lost"}):
        report, status = after_stop(news)
        assert status == 75 and report.startswith("process 1 stopped on a signal after step 4")
    assert after_stop({"kind": "failed", "guilt": 2, "report": "bug"}) == ("bug", 1)


def test_old_news_of_a_wait_means_nothing_once_the_slow_process_has_come_and_gone():
    for kind in ("done", "stopped"):
        detector = FailureDetector(["a", "a"], timeout_s=20)
        for now, _, _ in pulses(detector, [0, 1], 0, 30):
            detector.hear(0, {**BUSY, **WAITING, "site": "train.py:7"}, now)
        detector.hear(1, {"kind": kind}, 30.1)
        assert detector.verdict(32) is None
        detector.hear(0, {"kind": "pulse", "stopped": False}, 32)
        assert detector.notice(32) is None
