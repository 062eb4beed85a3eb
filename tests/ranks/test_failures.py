"""Under `--ranks`, each failure gets one report, with the rank and the script's line."""

import signal

import namespaces
import pytest
from launches import Launch, host_flags, line_of, on_hosts, run, script, start
from processes import free_port

JOINED = """
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
"""
FOREVER = f"""{JOINED}
    print("ready")
    while True:
        dist.all_reduce(torch.ones(1))
        time.sleep(0.01)
"""


def failing(tmp_path, body, *flags, status=1, fresh=False):
    path = script(tmp_path, JOINED + body)
    ended = run(3, *flags, path, cwd=tmp_path, fresh=fresh)
    assert ended.status == status and len(ended.reports) == 1, ended.output
    return ended.output, lambda text: line_of(path, text)


@pytest.mark.parametrize(
    ("odd", "described"),
    [
        ("dist.broadcast(torch.ones(2, 3), 1)", "broadcast of float32[2, 3] from rank 1"),
        ("dist.all_reduce(torch.ones(3, 2))", "all_reduce(sum) of float32[3, 2]"),
        ("dist.all_reduce(torch.ones(2, 3).int())", "all_reduce(sum) of int32[2, 3]"),
    ],
)
def test_calls_that_differ(tmp_path, odd, described):
    body = f"""
    if rank == 1:
        {odd}
    else:
        dist.all_reduce(x := torch.ones(2, 3))
    """
    output, line = failing(tmp_path, body)
    assert f"rank 1: {described}, at {line(odd)}\n" in output
    assert f": all_reduce(sum) of float32[2, 3], at {line('x :=')}\n" in output


def test_an_exception_is_shown_once_and_the_others_unwind(tmp_path):
    body = """
    try:
        if rank == 2:
            raise ValueError("bad label")
        dist.all_reduce(torch.ones(1))
    finally:
        Path(f"cleaned {rank}").touch()
        dist.barrier()
    """
    output, _ = failing(tmp_path, body, fresh=True)
    assert output.startswith("samestep: rank 2 failed:\nTraceback (most recent call last):\n  File")
    assert output.count("Traceback") == 1 and output.endswith("ValueError: bad label\n")
    assert len(list(tmp_path.glob("cleaned *"))) == 3


def test_a_failed_call_that_nobody_waits_for(tmp_path):
    output, _ = failing(tmp_path, "    dist.all_reduce(torch.ones(2 + rank), async_op=True)")
    assert "The ranks made different calls" in output


def test_a_save_that_fails_after_ctrl_c_is_shown(tmp_path):
    body = """
    try:
        print("ready")
        time.sleep(100)
    finally:
        if rank == 0:
            time.sleep(1)
            open("no/such/folder", "w")
    """
    job = start(2, "-n", 2, script(tmp_path, body))
    job.until("ready", 2)
    job.process.send_signal(signal.SIGINT)
    ended = job.wait()
    assert ended.status == 130 and "FileNotFoundError" in ended.output, ended.output


def test_a_script_that_trains_in_another_process_is_refused(tmp_path):
    inner = script(tmp_path, FOREVER, "inner.py")
    outer = script(tmp_path, f"import subprocess\nsubprocess.run([sys.executable, '{inner}'])")
    ended = run(2, outer)
    assert ended.status == 1 and len(ended.reports) == 1, ended.output
    assert "trains in another process" in ended.output and str(inner) in ended.output


def test_a_killed_rank(tmp_path):
    body = """
    if rank == 1:
        time.sleep(1.5); os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
    """
    output, line = failing(tmp_path, body, status=137)
    assert (
        "rank 1 on " in output and "was killed by SIGKILL" in output and line("SIGKILL") in output
    )
    assert "each rank holds a model" in output and "lanes" in output


def test_a_frozen_rank(tmp_path):
    body = """
    if rank == 1:
        time.sleep(1.5); os.kill(os.getpid(), signal.SIGSTOP)
    dist.barrier()
    """
    output, line = failing(tmp_path, body, "--timeout", 4, "-n", 1)
    assert "rank 1 on " in output and "frozen" in output and line("SIGSTOP") in output


@pytest.mark.parametrize("status", [0, 3])
def test_a_rank_that_leaves_early(tmp_path, status):
    body = f"""
    if rank == 0:
        sys.exit({status})
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    """
    output, line = failing(tmp_path, body, status=status or 1)
    assert f"rank 0 exited with status {status} after 2 collective(s), at {line('exit')}" in output
    assert "still needs it in all_gather" in output and line("Distributed") in output


def test_ranks_that_wait_for_each_other(tmp_path):
    body = """
    if rank:
        dist.barrier()
    dist.recv(torch.ones(1), 1)
    """
    output, line = failing(tmp_path, body, "--timeout", 2)
    assert "rank 0: waiting in torch.distributed's recv of float32[1] from rank 1" in output
    assert "ranks 1 and 2: waiting in torch.distributed's barrier" in output
    assert line("recv") in output and line("barrier") in output


def test_a_rank_that_is_only_late_is_named_and_waited_for(tmp_path):
    path = script(tmp_path, f"\n    time.sleep(5 * rank){JOINED}")
    ended = run(2, "--timeout", 2, path)
    assert ended.digest and len(ended.reports) == 2
    assert f"waiting for rank 1, alive and busy at {line_of(path, 'sleep')}." in ended.reports[0]


def test_a_status_is_passed_on_and_the_others_finish_their_work(tmp_path):
    body = """
    if rank == 0:
        time.sleep(4)
        Path("saved").touch()
    sys.exit(42 * (rank == 1))
    """
    output, line = failing(tmp_path, body, status=42)
    assert (tmp_path / "saved").exists() and "rank 1 exited with status 42" in output
    assert line("42") in output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_script_s_own_handler(tmp_path, number):
    handled = """
    def save(*_):
        dist.barrier()
        time.sleep(3 * (rank == 0))
        Path(f"saved {rank}").touch()
        sys.exit(9)

    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGINT, save)"""
    # While one rank computes, one waits for its turn and one is a call ahead.
    loop = """
    while True:
        began = time.monotonic()
        while time.monotonic() < began + 0.3:
            pass
        dist.all_reduce(torch.ones(1))
        print("ready")
    """
    job = start(3, "-n", 1, script(tmp_path, handled + JOINED + loop), cwd=tmp_path)
    job.until("ready", 3)
    job.process.send_signal(number)
    ended = job.wait()
    assert ended.status == 9 and len(list(tmp_path.glob("saved *"))) == 3, ended.output
    assert len(ended.reports) == 1 and "needs it" not in ended.output


@pytest.mark.parametrize(("number", "text"), [(15, "stopped by SIGTERM"), (2, "interrupted")])
def test_a_signal_without_a_handler_ends_the_run(tmp_path, number, text):
    job = start(3, script(tmp_path, FOREVER))
    job.until("ready", 3)
    job.process.send_signal(number)
    ended = job.wait()
    assert ended.status == 128 + number and len(ended.reports) == 1 and text in ended.output


def test_every_host_gets_the_report(tmp_path):
    body = """
    assert rank != 3, "bad label"
    dist.barrier()
    """
    for ended in on_hosts(2, 4, script(tmp_path, JOINED + body)):
        assert ended.status == 1 and ended.reports == ["samestep: rank 3 failed:"], ended.output


def test_hosts_that_would_compute_other_bits_are_refused(tmp_path):
    path, port = script(tmp_path, JOINED), free_port()
    jobs = [start(2, *host_flags(2, i, port), path, OMP_NUM_THREADS=str(i + 1)) for i in range(2)]
    for ended in [each.wait() for each in jobs]:
        assert ended.status == 1 and "differ in the number of threads: 1 on the" in ended.output


@pytest.mark.skipif(not namespaces.available(), reason="it needs root and iproute2")
def test_a_host_sends_its_sum_once_and_a_cut_link_is_reported(tmp_path):
    counting = """
    def sent():
        rows = [line.split() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
        return sum(int(row[9]) for row in rows)

    dist.init_process_group("gloo")
    before, x = sent(), torch.ones(4_000_000)
    dist.all_reduce(x)
    dist.barrier()
    assert 0.95 < (sent() - before) / x.nbytes < 1.1
    dist.destroy_process_group()"""
    path = script(tmp_path, counting + FOREVER)
    with namespaces.hosts(2) as names:
        jobs = [
            start(
                4,
                *host_flags(2, index, 29500, namespaces.address(0)),
                *("--timeout", 3, path),
                namespace=name,
            )
            for index, name in enumerate(names)
        ]
        jobs[1].until("ready")
        namespaces.unplug(names[1])
        first, second = (each.wait() for each in jobs)
    assert first.status == 1 and "ranks 2 and 3 on " in first.output and "silent" in first.output
    assert second.status == 1 and "has been silent" in second.output


def test_check_passes_a_script_that_repeats_and_names_the_rank_of_one_that_does_not(tmp_path):
    body = """
    dist.broadcast_object_list([time.time()])
    open(f"{rank} in run {sys.argv[1]}", "x").close()
    pair = dist.new_group([0, 2])
    for step in range(5):
        x = torch.randn(4)
        if rank == 2 and step == 3 and sys.argv[2:]:
            x += os.getpid()
        if rank != 1:
            dist.all_reduce(x, group=pair)
        dist.all_reduce(x, dist.ReduceOp.AVG)
    """
    path = script(tmp_path, JOINED + body)
    good, bad = (
        Launch("samestep", "check", "--ranks", 3, path, *words, cwd=tmp_path, fresh=False).wait()
        for words in (["a{run}"], ["b{run}", "pid"])
    )
    assert good.status == 0 and "ok: the same bits in every collective" in good.output
    assert "rank 0 sent another Python object in collective 4" in good.output
    assert bad.status == 1 and "The input of rank 2 differs" in bad.output, bad.output
    assert (
        f"collective 12, all_reduce(sum) of float32[4], at {line_of(path, '=pair')}" in bad.output
    )
