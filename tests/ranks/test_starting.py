"""What a script finds when `--ranks` starts it, and how ranks take turns."""

import json
import os
import signal
from itertools import accumulate

import pytest
import torch
from launches import host_flags, run, script, start, torchrun
from processes import free_port

from samestep import cli

PLACE = """
    import json, random, numpy
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK "
    names += "ROLE_NAME ROLE_WORLD_SIZE TORCHELASTIC_RESTART_COUNT OMP_NUM_THREADS"
    found = {
        "variables": {name: os.environ[name] for name in names.split()},
        "python": [__name__, sys.argv[1:], sys.path[0], os.path.abspath(__file__)],
        "draws": [torch.rand(1).item(), numpy.random.rand(), random.random(), hash("a")],
    }

    # The file is never closed, and the class is pickled after the last line.
    import atexit, dataclasses, pickle
    @dataclasses.dataclass
    class Settings:
        rank: int
    file = open(f"{rank}.json", "w")
    atexit.register(lambda: pickle.dumps(Settings(rank)) and json.dump(found, file))
    """


def places(folder, launch):
    ended = launch()
    assert ended.status == 0, ended.output
    found = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return [each.pop("draws") for each in found], found


def test_a_script_a_module_and_a_command_start_as_under_torchrun_and_seeded(tmp_path):
    (tmp_path / "bin").mkdir()
    path, words = script(tmp_path / "bin", PLACE), ["--lr", "a b", "--", "$HOME"]
    path.chmod(0o755)
    (tmp_path / "sympy.py").write_text("raise SystemExit('not what torch imports')")
    found_by = f"{path.parent}{os.pathsep}{os.environ['PATH']}"
    here = {"cwd": tmp_path, "fresh": True, "PATH": found_by}
    _, expected = places(tmp_path, lambda: torchrun(2, path, *words, **here))
    draws, found = places(tmp_path, lambda: run(2, path, *words, **here))
    assert found == expected
    assert [a != b for a, b in zip(*draws, strict=True)] == [True, True, True, False]
    command = places(tmp_path, lambda: run(2, "-n", 1, "--no-python", path.name, *words, **here))
    assert command == (draws, expected)

    other, found = places(tmp_path, lambda: run(2, "--seed", 1, "-m", "bin.train", *words, **here))
    assert found[0]["python"] == ["__main__", words, str(tmp_path), str(path)]
    assert other[0][:3] != draws[0][:3]


@pytest.mark.parametrize("value", [0, 1])
def test_the_last_line_says_if_only_zeros_were_summed(value, tmp_path):
    (path := tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"
        f"dist.all_reduce(torch.full((8,), {value}.0))\n"
    )
    ended = run(2, path)
    assert ended.digest and ("all of them zero" in ended.output) == (value == 0)


def test_variables_that_a_script_sets_above_its_imports_reach_torch(tmp_path):
    path = tmp_path / "train.py"
    path.write_text(
        "import os\nos.environ.update(OMP_NUM_THREADS=str(2), TORCH_LOGS='dynamo')\n"
        "os.environ.setdefault('TORCH_COMPILE_DISABLE', '1')\nimport torch._dynamo\n"
        "os.environ['MKL_NUM_THREADS'] = '1'\n"
        "assert torch.get_num_threads() == 2 and torch._dynamo.config.disable\n"
    )
    assert run(1, path, fresh=True) == (
        0,
        "samestep: torch was imported before the script set TORCH_LOGS. For that to count, export "
        "it before you start samestep.\n"
        "samestep: 1 rank summed nothing in samestep's process group, so there is no digest.\n",
    )


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("run --ranks 2 --lanes 2", "and not both"),
        ("run --ranks 2 --nnodes 1:3", "can't fill 3 hosts"),
        ("run --seed 1", "--seed needs --ranks"),
        ("run --ranks 2 --no-python true", "is no Python script"),
        ("check --ranks 2 --steps 3", "its own flags for a short run"),
    ],
)
def test_flags_that_make_no_sense_are_refused(words, text, capsys):
    assert cli.main([*words.split(), __file__]) == 1
    assert text in capsys.readouterr().err


@pytest.mark.parametrize("count", [1, 2])
def test_so_many_ranks_compute_at_a_time(tmp_path, count):
    path = script(
        tmp_path,
        """
        dist.init_process_group("gloo")
        model, spans = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)), []
        for _ in range(6):
            model(torch.ones(2)).sum().backward()
            began = time.monotonic()
            while time.monotonic() < began + 0.05:
                pass
            spans.append([began, time.monotonic()])
        Path(f"{rank}.json").write_text(str(spans))
        """,
    )
    assert run(4, "-n", count, path, cwd=tmp_path).digest
    spans = [s for rank in range(4) for s in json.loads((tmp_path / f"{rank}.json").read_text())]
    changes = sorted(each for began, ended in spans for each in [(began, 1), (ended, -1)])
    assert max(accumulate(change for _, change in changes)) == count


def test_a_rank_that_waits_outside_a_collective_starves_no_other(tmp_path):
    path = script(
        tmp_path,
        """
        import fcntl
        dist.init_process_group("gloo")
        store = dist.distributed_c10d._get_default_store()

        def sleeping(name):
            while not Path(name).exists():
                time.sleep(0.001)

        def spinning(name):
            while not Path(name).exists():
                pass

        # Each waits for the other, so whichever has the one turn must lose it.
        for wait in (sleeping, spinning):
            Path(f"{wait.__name__}{rank}").touch()
            wait(f"{wait.__name__}{1 - rank}")
            dist.barrier()
        store.set(str(rank), "here")
        store.get(str(1 - rank))
        with open(f"lock{rank}", "w") as own, open(f"lock{1 - rank}", "w") as other:
            fcntl.flock(own, fcntl.LOCK_EX)
            dist.barrier()
            fcntl.flock(own, fcntl.LOCK_UN)
            fcntl.flock(other, fcntl.LOCK_EX)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        while not work.is_completed():
            pass
        loader = torch.utils.data.DataLoader(range(4), num_workers=1)
        dist.all_reduce(sum(loader))
        """,
    )
    ended = run(2, "-n", 1, path, cwd=tmp_path)
    assert ended.digest and len(ended.reports) == 1


def test_the_world_stays_as_hosts_come_and_go(tmp_path):
    path = script(
        tmp_path,
        """
        dist.init_process_group("gloo")
        asked = torch.zeros(1)
        signal.signal(signal.SIGTERM, lambda *_: asked.fill_(1))
        saved = Path(sys.argv[1])
        step, weight = torch.load(saved) if saved.exists() else (0, torch.zeros(9))
        hosts = os.environ["GROUP_WORLD_SIZE"]
        print(f"rank {rank} of {dist.get_world_size()} on {hosts} host(s) from step {step > 0}")
        while step < 600:
            step += 1
            gradient = torch.randn(9, generator=torch.Generator().manual_seed(5 * step + rank))
            dist.all_reduce(gradient)
            weight += gradient
            time.sleep(0.2 * Path("slow").exists())
            dist.all_reduce(stop := asked.clone(), dist.ReduceOp.MAX)
            if rank == 0 and (stop or step % 5 == 0):
                torch.save((step, weight), "new")
                os.replace("new", saved)
            if stop:
                break
        """,
    )
    (slow := tmp_path / "slow").touch()
    port, flags = free_port(), ("--rdzv-conf", "last_call_timeout=0", "--max-restarts", 1)

    def host(index):
        return start(3, *host_flags("1:2", index, port), *flags, path, "moved", cwd=tmp_path)

    first = host(0)
    first.until("of 3 on 1 host(s) from step False", 3)
    second = host(1)
    first.until("of 3 on 2 host(s) from step True", 2)
    second.until("rank 2 of 3 on 2 host(s) from step True")
    second.process.send_signal(signal.SIGTERM)
    assert second.wait().status == 0
    first.until("of 3 on 1 host(s) from step True", 3)
    third = host(1)
    third.until("rank 2 of 3 on 2 host(s) from step True")
    third.process.kill()
    first.until("of 3 on 1 host(s) from step True", 6)
    slow.unlink()
    assert "since the last restart" in (ended := first.wait()).output and ended.digest
    assert run(3, path, "unbroken", cwd=tmp_path).digest
    torch.testing.assert_close(
        *(torch.load(tmp_path / e) for e in ("moved", "unbroken")), rtol=0, atol=0
    )
