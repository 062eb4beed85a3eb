"""Signals, and the restarts of `samestep run` and torchrun."""

import signal

import pytest
from launches import Launch
from loop_shapes import epochs, names, play, rows, signal_at
from processes import Job, free_port, results

import samestep
from samestep.checkpoint import contents, folder

# Each attempt acts on the first of its orders that hasn't been carried out, in step 5.
SCRIPT = """
import os, signal, sys
from pathlib import Path
from loop_shapes import epochs, play

run_folder, *orders = sys.argv[1:]
# Chosen before the processes meet, or one could see the other's mark and go on to the next order.
left = [n for n in range(len(orders)) if not Path(run_folder, f"order {n}").exists()]

def stop(run):
    if left and run.steps == 4 and run.rank == left[0] % 2:
        number = left[0]
        left.clear()
        Path(run_folder, f"order {number}").touch()
        if orders[number] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if orders[number] == "raise":
            raise ValueError("planted")
        arrived, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        os.kill(os.getppid(), signal.SIGUSR1)
        os.read(arrived, 1)

play(epochs, run_folder, stop if orders else None, save_every=2)
"""


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return results(1, play, epochs, tmp_path_factory.mktemp("expected"))[0]


@pytest.mark.parametrize(
    ("number", "rank"), [(signal.SIGTERM, 2), (signal.SIGUSR1, 0), (signal.SIGINT, 1)]
)
def test_a_signal_to_one_process_stops_all_after_the_same_step(number, rank, expected, tmp_path):
    outcomes = Job(3, play, epochs, tmp_path, signal_at(4, number, rank)).wait()
    assert [each.status for each in outcomes] == [75] * 3
    assert f"stopped by {number.name} after step 5" in outcomes[0].output
    assert "Run the same command" in outcomes[0].output
    assert names(tmp_path)[-1] == "step-000000005"
    assert results(2, play, epochs, tmp_path)[0] == expected


def test_a_second_ctrl_c_quits_without_a_save(tmp_path):
    def twice(run):
        for _ in range(2):
            signal_at(4, signal.SIGINT)(run)

    [outcome] = Job(1, play, epochs, tmp_path, twice).wait()
    assert "KeyboardInterrupt" in outcome.error
    assert names(tmp_path) == ["step-000000003"]


def test_an_error_saves_nothing_more(expected, tmp_path):
    [outcome] = Job(1, play, epochs, tmp_path, lambda run: 1 / (run.steps - 4)).wait()
    assert "ZeroDivisionError" in outcome.error
    assert names(tmp_path) == ["step-000000003"]
    assert results(1, play, epochs, tmp_path) == [expected]


def launch(tmp_path, launcher, *orders):
    """A fork has this folder on its path, as the script needs."""
    (tmp_path / "script.py").write_text(SCRIPT)
    return Launch(*launcher, tmp_path / "script.py", tmp_path / "run", *orders, fresh=False).wait()


def test_a_signal_to_the_launcher_saves_and_is_no_reason_to_restart(expected, tmp_path):
    launcher = ["samestep", "run", "-n", "2", "--max-restarts", "1"]
    status, output = launch(tmp_path, launcher, "signal the launcher")
    assert status == 75, output
    assert names(tmp_path / "run")[-1] == "step-000000005"
    assert results(3, play, epochs, tmp_path / "run")[0] == expected


@pytest.mark.parametrize(
    ("launcher", "orders"),
    [
        ("samestep run -n 2 --max-restarts 2", ["kill", "raise"]),
        ("samestep run -n 2 --max-restarts 1 --master-port PORT", ["kill"]),
        (
            "torch.distributed.run --nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 "
            "--master-port PORT",
            ["kill"],
        ),
    ],
    ids=["a free port", "a fixed port", "torchrun"],
)
def test_a_run_comes_back_by_itself(launcher, orders, expected, tmp_path):
    status, output = launch(tmp_path, launcher.replace("PORT", str(free_port())).split(), *orders)
    assert status == 0, output
    assert len(list((tmp_path / "run").glob("order *"))) == len(orders)
    assert output.count("resuming from") >= len(orders)
    assert rows(tmp_path / "run") == expected["rows"]
    last = contents.Checkpoint(folder.listed(tmp_path / "run")[-1])
    assert [samestep.digest(last.weights("model"))] == expected["digests"]
