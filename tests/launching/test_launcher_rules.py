"""Hang-ups, and hosts that leave, go stale or have no lane. All hosts are on loopback.

The scripts import no torch, which takes seconds to start. They stop as a `Run` does.
"""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from launcher_checks import wait_until
from processes import Job, free_port

import samestep
from samestep import cli
from samestep.launching.hosts import Cluster, ManyHosts

SCRIPT = """
import os, pathlib, signal, sys, time
folder, size = pathlib.Path(__file__).parent, os.environ["WORLD_SIZE"]
stop = folder / f"stop {size}"
signal.signal(signal.SIGTERM, lambda *_: stop.touch())
(folder / f"{os.environ['RANK']} of {size}").touch()
while not (folder / f"finish {size}").exists():
    if stop.exists():
        sys.exit(75)
    time.sleep(0.01)
"""


def launch(folder, *flags, on_hangup=signal.SIG_DFL):
    def command():
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        signal.signal(signal.SIGHUP, on_hangup)
        sys.exit(cli.main(["run", *flags, str(folder / "script.py")]))

    if not (folder / "script.py").exists():
        (folder / "script.py").write_text(SCRIPT)
    return Job(1, command)


def test_a_hangup_stops_a_run_as_sigterm_does(tmp_path):
    job = launch(tmp_path, "--max-restarts", "2")
    wait_until((tmp_path / "0 of 1").exists, lambda: job.output(0))
    job.send(signal.SIGHUP)
    [outcome] = job.wait(30)
    assert (outcome.status, outcome.output) == (75, "")


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="needs real-time signals")
def test_a_death_by_a_signal_without_a_name_is_reported(tmp_path):
    number = signal.SIGRTMIN + 1
    (tmp_path / "script.py").write_text(f"import os; os.kill(os.getpid(), {number})")
    [outcome] = launch(tmp_path).wait(30)
    assert outcome.status == 128 + number
    assert f"process 0 was killed by signal {number}." in outcome.output


def test_under_nohup_a_hangup_changes_nothing(tmp_path):
    job = launch(tmp_path, on_hangup=signal.SIG_IGN)
    wait_until((tmp_path / "0 of 1").exists, lambda: job.output(0))
    job.send(signal.SIGHUP)
    job.processes[0].join(0.5)
    (tmp_path / "finish 1").touch()
    assert job.wait(30)[0].status == 0
    assert not (tmp_path / "stop 1").exists()


def test_a_host_that_is_told_to_leave_costs_the_others_no_restart(tmp_path):
    flags = ["--nnodes", "1:2", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    flags += ["--max-restarts", "0", "--rdzv-conf", "last_call_timeout=0.2"]
    first = launch(tmp_path, *flags, "--node-rank", "0")
    second = launch(tmp_path, *flags, "--node-rank", "1")
    try:
        for rank in (0, 1):
            wait_until((tmp_path / f"{rank} of 2").exists, lambda: first.output(0))
        (tmp_path / "finish 1").touch()
        second.send(signal.SIGTERM)
        assert second.wait(30)[0].status == 75
        [outcome] = first.wait(30)
    finally:
        first.send()
        second.send()
    assert outcome.status == 0
    assert outcome.output.endswith("starting on 2 host(s).\nsamestep: starting on 1 host(s).\n")


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
@pytest.mark.parametrize("ending", ["its process fails", "SIGTERM"])
def test_without_the_first_host_the_other_launchers_end(tmp_path, fate, ending):
    """As a `Run` does, the process fails after its time-out, and can't stop without process 0."""
    (tmp_path / "script.py").write_text(
        "import os, pathlib, signal, sys, time\nfolder = pathlib.Path(__file__).parent\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "(folder / os.environ['RANK']).touch()\n"
        "while not (folder / 'time-out').exists(): time.sleep(0.01)\nsys.exit(1)"
    )
    flags = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    first, second = (launch(tmp_path, *flags, "--node-rank", rank) for rank in "01")
    try:
        for rank in "01":
            wait_until((tmp_path / rank).exists, lambda: first.output(0))
        first.send(fate)
        if ending == "SIGTERM":
            second.send(signal.SIGTERM)
        else:
            (tmp_path / "time-out").touch()
        assert second.wait(60)[0].status > 0
    finally:
        (tmp_path / "time-out").touch()
        first.send()
        second.send()


def test_a_slow_end_on_another_host_outlasts_the_first_launcher(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, pathlib, signal, sys, time\nrank = int(os.environ['RANK'])\n"
        "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(7 * rank), sys.exit(75)))\n"
        "(pathlib.Path(__file__).parent / str(rank)).touch()\ntime.sleep(100)"
    )
    flags = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    launchers = [launch(tmp_path, *flags, "--node-rank", rank) for rank in "01"]
    for rank in "01":
        wait_until((tmp_path / rank).exists, lambda: launchers[0].output(0))
    for launcher in launchers:
        launcher.send(signal.SIGTERM)
    assert [launcher.wait(60)[0].status for launcher in launchers] == [75, 75]


def test_the_entry_of_a_host_that_has_died_takes_no_place():
    port = free_port()
    first, late = (ManyHosts(Cluster("127.0.0.1", port, 2, 2, r, "x", 20, 0)) for r in (0, 2))
    first._store.set(f"1/{first._store.add('1/count', 1)}", json.dumps([1, "dead"]))
    first._store.add("pulse/dead", 7)
    with ThreadPoolExecutor() as pool:
        places = list(pool.map(ManyHosts.next_rendezvous, (first, late)))
    assert [(each.rank, each.world_size) for each in places] == [(0, 2), (1, 2)]
    assert "dead" not in first._members


@pytest.mark.parametrize("lanes", [2, 3])
def test_processes_of_a_host_beyond_the_lanes_leave(lanes):
    def on_two_hosts():
        host, local_rank = divmod(int(os.environ["RANK"]), 2)
        os.environ.update(GROUP_RANK=str(host), LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE="2")
        run = samestep.Run(lanes=lanes)
        return run.gather(host)

    outcomes = Job(4, on_two_hosts, environment={"SAMESTEP_AUTO": "1"}).wait()
    expected = [(0, [0, 0, 1][:lanes])] * lanes + [(0, None)] * (4 - lanes)
    assert [(each.status, each.value) for each in outcomes] == expected


def test_an_elastic_run_ends_well_with_a_host_that_had_nothing_to_do(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, time\nassert os.environ['SAMESTEP_AUTO']\n"
        "time.sleep(0 if int(os.environ['RANK']) else 1)\nprint(os.environ['WORLD_SIZE'])"
    )
    flags = ["--nnodes", "2:3", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    flags += ["--rdzv-conf", "last_call_timeout=0"]
    jobs = [launch(tmp_path, *flags, "--node-rank", rank) for rank in "01"]
    assert [(each.status, each.output) for job in jobs for each in job.wait(30)] == [
        (0, "samestep: starting on 2 host(s).\n2\n"),
        (0, "2\n"),
    ]


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def test_ctrl_z_pauses_the_processes_and_their_children_and_uses_up_no_grace(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, pathlib, sys, time\n"
        "folder, rank, child = pathlib.Path(__file__).parent, os.environ['RANK'], os.fork()\n"
        "(folder / f'{os.getpid()}.pid').touch()\n"
        "while not (folder / f'finish {rank}').exists(): time.sleep(0.01)\n"
        "if child and rank == '0': print('finished')\n"
        "sys.exit(3 * int(rank))"
    )
    job = launch(tmp_path, "-n", "2")

    def wait_for_all(stopped):
        wait_until(lambda: all(is_stopped(pid) == stopped for pid in pids), lambda: job.output(0))

    try:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 4, lambda: job.output(0))
        pids = [job.processes[0].pid, *(path.stem for path in tmp_path.glob("*.pid"))]
        job.send(signal.SIGTSTP)
        wait_for_all(stopped=True)
        job.send(signal.SIGCONT)
        wait_for_all(stopped=False)
        (tmp_path / "finish 1").touch()  # process 0 now has two seconds
        time.sleep(0.2)
        job.send(signal.SIGTSTP)
        time.sleep(2.2)
    finally:
        for rank in (0, 1):
            (tmp_path / f"finish {rank}").touch()
        job.send(signal.SIGCONT)
    [outcome] = job.wait(30)
    assert (outcome.status, outcome.output) == (3, "finished\n")


def test_after_a_report_the_launcher_waits_and_a_kill_by_the_watchdog_counts_as_1(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, pathlib, sys, time\n"
        "pathlib.Path(os.environ['SAMESTEP_ENDED'], f'ending {os.getpgid(0)}').write_text('1')\n"
        "os.kill(os.getpid(), 9) if os.environ['RANK'] == '1' else time.sleep(2.5)\n"
        "print('flushed'); sys.exit(1)"
    )
    [outcome] = launch(tmp_path, "-n", "2").wait(30)
    assert (outcome.status, outcome.output) == (1, "flushed\n")
