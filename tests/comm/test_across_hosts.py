"""Several hosts, as network namespaces."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import namespaces
import pytest
import test_same_bits
import torch
from launches import Launch
from processes import Job, results

import samestep

pytestmark = pytest.mark.skipif(
    not namespaces.available(), reason="network namespaces need root and iproute2"
)

SCRIPT = """
import pathlib, sys, time, torch, samestep
folder = pathlib.Path(sys.argv[1])
run = samestep.Run(folder / "run", lanes=5, threads=1, save_every=5, timeout_s=20, progress=False)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters())
run.track(model=model, optimizer=optimizer)
for step in run.range(int(sys.argv[2])):
    run.step(lambda x: model(x).square().mean(), run.split(torch.randn(20, 8)), optimizer)
    if step % 5 == 4 and run.is_main:
        (folder / f"saw {run.world_size}").touch()
    if (folder / "slowly").exists():
        time.sleep(0.25)
run.print("digest", samestep.digest(model), run.transport)
"""


def on_hosts(names, counts, function, *arguments):
    namespaces.enter(names, counts)
    return function(*arguments)


@pytest.mark.parametrize("counts", [(1, 1), (2, 1), (1, 3, 2), (3, 4)], ids=str)
def test_one_digest_on_hosts_with_unequal_process_counts(counts):
    expected = results(1, test_same_bits.train, 7)[0]
    with namespaces.hosts(len(counts)) as names:
        found = results(sum(counts), on_hosts, names, counts, test_same_bits.train, 7)
    assert found == [expected] * sum(counts)


@pytest.mark.parametrize(("transport", "name"), [("auto", "shared+network"), ("network",) * 2])
def test_each_of_two_hosts_puts_one_gradient_a_step_on_the_wire(transport, name):
    def sent_bytes():
        [line] = [
            each
            for each in Path("/proc/thread-self/net/dev").read_text().splitlines()
            if "wire" in each
        ]
        counters = Path("/proc/thread-self/net/snmp").read_text().splitlines()
        tcp = dict(
            zip(*(each.split() for each in counters if each.startswith("Tcp:")), strict=True)
        )
        # On a busy machine TCP sends some segments again.
        return int(line.split()[9]) - 1448 * int(tcp["RetransSegs"])

    def gradients_a_step():
        run = samestep.Run(lanes=4, transport=transport)
        model = torch.nn.Linear(1500, 1500)
        optimizer = torch.optim.AdamW(model.parameters())
        run.track(model=model)
        run.reduce(0)
        before = sent_bytes() if run.world_size > 1 else 0
        for _ in range(3):
            run.step(lambda x: model(x).square().mean(), run.split(torch.randn(4, 1500)), optimizer)
        run.reduce(0)
        sent = sent_bytes() - before if run.world_size > 1 else 0
        return run.transport, sent / 3 / model.weight.nbytes, samestep.digest(model)

    with namespaces.hosts(2) as names:
        found = results(4, on_hosts, names, (2, 2), gradients_a_step)
    [(_, _, digest)] = results(1, gradients_a_step)
    # Half the gradient and half the weights, counted by the host's interface.
    assert found == [(name, pytest.approx(1.0, abs=0.03), digest)] * 4


def test_hosts_without_a_shared_folder_are_refused_at_the_start(tmp_path):
    def start():
        samestep.Run(tmp_path / os.environ["RANK"], lanes=2)

    with namespaces.hosts(2) as names:
        outcomes = Job(2, on_hosts, names, (1, 1), start).wait()
    assert all(each.status for each in outcomes)
    assert "Process 1 can't see process 0's folder" in outcomes[0].output


def test_a_host_that_is_cut_off_is_named_and_the_run_ends():
    def train(names):
        run = samestep.Run(lanes=2, threads=1, timeout_s=4)
        run.reduce(1)
        if run.rank == 1:
            time.sleep(1)
            namespaces.unplug(names[1])
        run.reduce(1)

    with namespaces.hosts(2) as names:
        outcomes = Job(2, on_hosts, names, (1, 1), train, names).wait(40)
    assert all(each.status for each in outcomes)
    assert "process 1 on" in outcomes[0].output and "cut off" in outcomes[0].output
    assert "process 0 on" in outcomes[1].output and "silent" in outcomes[1].output


class Launchers:
    def __init__(self, folder, names):
        self.folder, self.names, self.started = folder, names, []
        (folder / "train.py").write_text(SCRIPT)

    def start(self, host, *flags, steps, fresh=False):
        command = "samestep", "run", *flags, self.folder / "train.py", self.folder, steps
        self.started.append(Launch(*command, namespace=self.names[host], fresh=fresh))
        return self.started[-1]

    def await_processes(self, count):
        mark, deadline = self.folder / f"saw {count}", time.monotonic() + 90
        mark.unlink(missing_ok=True)
        while not mark.exists():
            assert self.started[0].process.poll() is None, self.started[0].output
            assert time.monotonic() < deadline
            time.sleep(0.1)


@pytest.fixture
def launchers(tmp_path):
    with namespaces.hosts(2) as names:
        made = Launchers(tmp_path, names)
        yield made
        for launcher in made.started:
            launcher.process.kill()
            launcher.process.wait(60)


def undisturbed(folder, steps):
    def run():
        folder.mkdir()
        sys.argv = ["train.py", str(folder), str(steps)]
        exec(SCRIPT, {})

    (outcome,) = Job(1, run).wait()
    return re.search(r"^digest \w{16}", outcome.output, re.MULTILINE)[0]


def test_samestep_run_on_two_hosts(launchers, tmp_path):
    where = ["--master_addr", namespaces.address(0), "--nnodes", "2"]
    how = {"steps": 40, "fresh": True}  # torch reads the launcher's log level as it is imported
    second = launchers.start(1, *where, "--node_rank", "1", "--nproc_per_node", "1", **how)
    first = launchers.start(0, *where, "--node-rank", "0", "--nproc-per-node", "2", **how)
    status, output = first.wait(120)
    assert status == 0, output
    result, last = output.splitlines()
    assert result == f"{undisturbed(tmp_path / 'alone', 40)} shared+network"
    assert last.startswith("samestep: 40 steps in ")
    assert second.wait(60) == (0, "")


def test_a_host_joins_and_dies_and_the_bits_stay(launchers, tmp_path):
    flags = ["--nnodes", "1:2", "--rdzv-endpoint", namespaces.address(0), "--rdzv-id", "x"]
    flags += ["--rdzv-backend", "c10d", "--rdzv-conf", "last_call_timeout=1"]
    (launchers.folder / "slowly").touch()
    first = launchers.start(0, *flags, steps=600)
    launchers.await_processes(1)
    second = launchers.start(1, *flags, steps=600)
    launchers.await_processes(2)
    second.process.send_signal(signal.SIGKILL)
    launchers.await_processes(1)
    (launchers.folder / "slowly").unlink()
    status, output = first.wait(120)
    assert status == 0, output
    assert f"{undisturbed(tmp_path / 'alone', 600)} alone" in output
