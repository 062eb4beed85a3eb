"""Deadlocks, lone collectives, killed daemons, and how processes leave.

These jobs mostly sleep, so those of one test run side by side.
"""

import atexit
import ctypes
import os
import signal
import sys
import threading
import time

import processes
import pytest
import torch
import torch.distributed as dist

import samestep


@pytest.fixture
def start():
    """`Job`, whose processes don't outlive a test that fails."""
    jobs = []
    yield lambda *given, **options: jobs.append(processes.Job(*given, **options)) or jobs[-1]
    for job in jobs:
        job.send()


def line(name):
    with open(__file__) as file:
        number = next(i for i, text in enumerate(file, 1) if text.endswith(f"# {name}\n"))
    return f"{__file__}:{number}"


def ended(job):
    outcomes = job.wait(30)
    return [each.status for each in outcomes], "".join(each.output for each in outcomes)


def deadlock():
    run, lock = samestep.Run(lanes=2, timeout_s=2), threading.Lock()
    lock.acquire()
    signal.signal(signal.SIGUSR2, lambda *_: lock.release())
    if run.is_main:
        lock.acquire()  # first
    else:
        lock.acquire()  # second
    run.reduce(1)


def test_a_deadlock_shows_each_line_and_is_no_error(start):
    jobs = {count: start(count, deadlock) for count in (1, 2)}
    deadline = time.monotonic() + 20
    for job in jobs.values():
        while "goes on" not in job.output(0) and time.monotonic() < deadline:
            time.sleep(0.05)
        job.send(signal.SIGUSR2)
    for count, job in jobs.items():
        statuses, text = ended(job)
        assert statuses == [0] * count and text.count("samestep: no step") == 1
        assert line("first") in text and (line("second") in text) == (count == 2)


def lone_collective(name):
    atexit.register(print, "flushed")
    run = samestep.Run(lanes=2, timeout_s=2)
    group = dist.new_group([0, 1])
    if run.is_main and name == "all_gather_object":
        dist.all_gather_object([None, None], 1)  # all_gather_object
    elif run.is_main:
        dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()  # Work.wait
    run.reduce(1)  # reduce


def test_a_collective_that_one_process_calls_is_named_and_exit_handlers_run(start):
    cases = {"all_gather_object": "shared", "Work.wait": "network"}
    jobs = {
        name: start(2, lone_collective, name, transport=transport)
        for name, transport in cases.items()
    }
    for name, job in jobs.items():
        statuses, text = ended(job)
        assert statuses == [1, 1] and text.count("flushed") == 2
        assert text.count("samestep: the processes wait in different calls") == 1
        assert f"0: waiting in torch.distributed's {name}, after step 0, at {line(name)}" in text
        assert f"process 1: waiting, after step 0, at {line('reduce')}" in text


def test_a_slow_process_and_a_long_loop_of_the_script_s_collectives_are_no_errors(start):
    def slow():
        run = samestep.Run(lanes=2, timeout_s=2)
        time.sleep(4 * run.rank)
        dist.barrier()

    def loop():
        run, work = samestep.Run(lanes=2, timeout_s=2), dist.Work.wait
        for _ in range(40):
            # Each call takes long on both processes, as a large one would.
            future = torch.futures.Future()
            threading.Timer(0.1, future.set_result, [[]]).start()
            work(torch._C._distributed_c10d._create_work_from_future(future))
        run.reduce(1)

    for job in [start(2, slow), start(2, loop)]:
        statuses, text = ended(job)
        assert statuses == [0, 0], text


def test_a_killed_daemon_is_replaced_and_still_watches(start):
    def script(whose, freezes):
        run = samestep.Run(lanes=2, timeout_s=3)
        if run.rank == whose:
            run._watchdog._daemon.kill()
            while not os.fstat(sys.stderr.fileno()).st_size:  # until it has said so
                time.sleep(0.01)
        run.reduce(1)
        if freezes and run.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(1)
        return run.reduce(1)

    jobs = {
        case: start(2, script, *case) for case in [(0, True), (1, True), (0, False), (1, False)]
    }
    for (whose, freezes), job in jobs.items():
        statuses, text = ended(job)
        assert f"daemon of process {whose} was killed by signal 9. Another takes its place" in text
        assert text.count("samestep: ") == 1 + freezes and "died" not in text
        assert ("frozen (stopped by a signal) for 3 s" in text) == freezes
        assert statuses == ([1, -9] if freezes else [0, 0])


def test_a_process_that_dies_with_its_daemon_is_reported(start):
    def script(whose):
        run = samestep.Run(lanes=2)
        run.reduce(1)
        if run.rank == whose:
            # On this lock the process can't start another daemon.
            run._watchdog._sending.acquire()
            run._watchdog._daemon.kill()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)

    for whose, job in enumerate([start(2, script, 0), start(2, script, 1)]):
        statuses, text = ended(job)
        assert statuses[1 - whose] == 1
        assert text.count("samestep: ") == 1 and f"process {whose} on" in text and "died" in text


def test_after_a_report_slow_exit_handlers_finish_wherever_python_can_still_run(start):
    def script():
        atexit.register(lambda: (time.sleep(3.5), print("flushed")))
        run = samestep.Run(lanes=4)
        run.reduce(1)
        if run.rank == 0:
            raise ValueError("planted")
        if run.rank == 1:
            threading.Event().wait()
        if run.rank == 2:
            run.reduce(1)
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.CDLL(None).pthread_mutex_lock(mutex)

    outcomes = start(4, script, transport="network").wait(30)
    assert [each.status for each in outcomes] == [1] * 4
    assert "ValueError: planted" in outcomes[0].output
    assert outcomes[0].output.endswith("\nflushed\n")
    assert [each.output for each in outcomes[1:]] == ["flushed\n", "flushed\n", ""]


def test_status_75_is_a_stop_and_the_others_follow_with_one_line(start):
    def script(leave, whose):
        with samestep.Run(lanes=2) as run:
            run.reduce(1)
            if whose in (run.rank, None):
                leave(75)
            run.reduce(1)

    cases = [(os._exit, 1, "shared"), (sys.exit, 0, "network"), (os._exit, None, "shared")]
    jobs = [
        start(2, script, leave, whose, transport=transport) for leave, whose, transport in cases
    ]
    for (_, whose, _), job in zip(cases, jobs, strict=True):
        expected = (
            f"samestep: process {whose} stopped on a signal after step 0, so the others stop too. "
            "Run the same command to go on.\n"
        )
        assert ended(job) == ([75, 75], "" if whose is None else expected)
