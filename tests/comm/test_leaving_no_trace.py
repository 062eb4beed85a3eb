"""What a run leaves in its process, and what the children of that process inherit."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

import accelerator
import pytest
import torch
import torch.distributed as dist
from processes import results

import samestep
from samestep.comm import placement


def holdings():
    children = [path.read_text().split() for path in Path("/proc/self/task").glob("*/children")]
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": sorted(each.name for each in threading.enumerate()),
        "children": [pid for some in children for pid in some],
        "variables": {k: v for k, v in os.environ.items() if k != placement.TAKEN},
        "hooks": (sys.excepthook, vars(dist.Work)["wait"], signal.getsignal(signal.SIGURG)),
    }


@pytest.mark.parametrize(("count", "transport"), [(1, "alone"), (2, "shared"), (2, "network")])
def test_runs_in_a_row_leave_nothing_behind(count, transport):
    def sweep():
        def train(fails=False, **options):
            with samestep.Run(lanes=2) as run:
                for _ in run.loader(torch.ones(2, 2), 2, **options):
                    run.reduce(1)
                if fails:
                    raise ValueError
            return run

        first, forks = holdings(), []
        train()  # the connection to the store, and one handler for forks, are made once
        before, os.register_at_fork = holdings(), lambda **hooks: forks.append(hooks)
        gc.disable()
        with pytest.raises(ValueError):
            train(fails=True)
        kept = [train(), train(num_workers=1, persistent_workers=True), train()]
        after = holdings()
        assert after == before and kept and not forks
        assert {**after, "descriptors": 0} == {**first, "descriptors": 0}

    results(count, sweep, transport=transport)


def switches():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.benchmark,
        vars(torch.utils)["deterministic"].fill_uninitialized_memory,
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    )


def run_on_a_device():
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    torch.use_deterministic_algorithms(False, warn_only=True)
    torch.backends.cudnn.benchmark = True
    with accelerator.start(kind="sim"):
        inside = switches()
    return inside, switches()


@accelerator.needs_simulation
def test_torch_s_switches_are_put_back():
    [(inside, after)] = results(1, run_on_a_device)
    assert inside == (True, False, False, False, ":4096:8")
    assert after == (False, True, True, True, None)


def test_a_child_runs_alone_during_and_after_its_parent_s_run(tmp_path):
    def child(results):
        with samestep.Run(lanes=2, timeout_s=5) as run:
            results.put((run.rank, run.world_size, run.reduce(1)))

    def ask_a_child():
        queue = multiprocessing.SimpleQueue()
        (process := multiprocessing.Process(target=child, args=[queue])).start()
        process.join(20)
        assert process.exitcode == 0
        return queue.get()

    def script():
        with samestep.Run(lanes=2) as run:
            found = [ask_a_child()]
            assert not (tmp_path / "finished").exists()
            found.append(run.reduce(1))
        found.append(ask_a_child())
        with samestep.Run(lanes=2) as run:
            return [*found, run.reduce(1)]

    environment = {"SAMESTEP_ENDED": str(tmp_path)}
    assert results(2, script, environment=environment) == [[(0, 1, 1), 2, (0, 1, 1), 2]] * 2


def test_only_a_place_that_an_ancestor_has_taken_is_ignored():
    torchrun = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_PORT": "1000"}
    srun = {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_ID": "0"}
    mpirun = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}

    def script():
        os.environ.update(torchrun | srun)
        placement.take_place()
        # What a new interpreter would inherit, had another process set it.
        taken = os.environ[placement.TAKEN].replace(f":{os.getpid()}", ":1")
        inherited = {**os.environ, placement.TAKEN: taken}
        nested = [{}, {"MASTER_PORT": "1001"}, {"SLURM_STEP_ID": "1"}, mpirun]
        return placement.detect().size, [placement.detect(inherited | each).size for each in nested]

    assert results(1, script) == [(2, [1, 2, 3, 4])]
