"""The process group of `--ranks`: its results, and what runs beside what."""

from pathlib import Path

import torch
from launches import on_hosts, run, script, torchrun

GENERATED = Path(__file__).with_name("generated_calls.py")
CASES = 300


def test_generated_calls_follow_the_tree_and_agree_with_gloo(tmp_path):
    for name in ("gloo", "one", "hosts"):
        (tmp_path / name).mkdir()
    torchrun(5, GENERATED, tmp_path / "gloo", CASES, "gloo")
    digest = run(5, GENERATED, tmp_path / "one", CASES).digest
    assert [each.digest for each in on_hosts(2, 5, GENERATED, tmp_path / "hosts", CASES)] == [
        digest
    ] * 2
    for rank in range(5):
        ours, gloo = (torch.load(tmp_path / name / f"{rank}.pt") for name in ("one", "gloo"))
        assert ours.keys() == gloo.keys() and len(ours) > CASES / 4
        for case, outputs in gloo.items():
            for found, expected in zip(ours[case], outputs, strict=True):
                # The order of a sum's terms is all that may differ.
                room = 16 * torch.finfo(found.dtype).eps if found.is_floating_point() else 0
                torch.testing.assert_close(found, expected, rtol=room, atol=room, msg=case)


def test_calls_go_on_while_the_script_does_something_else(tmp_path):
    path = script(
        tmp_path,
        """
        from torch.nn.parallel import DistributedDataParallel
        dist.init_process_group("nccl")
        assert dist.get_backend() == "nccl"

        def until(happened):
            deadline = time.monotonic() + 30
            while not happened():
                assert time.monotonic() < deadline
                time.sleep(0.01)

        # Nothing here calls the group, and the second call needs the result of the first.
        x = torch.ones(1_000_000)
        works = [dist.all_reduce(x, async_op=True) for _ in range(2)]
        until(lambda: bool((x == 9).all()))

        # The last layer's bucket is summed while backward is still at the first layer.
        layers = torch.nn.Sequential(*(torch.nn.Linear(600, 600, bias=False) for _ in range(3)))
        model = DistributedDataParallel(layers, bucket_cap_mb=1, gradient_as_bucket_view=True)
        x = torch.full((1, 600), float(rank))
        for _ in range(2):
            model.zero_grad(set_to_none=False)
            model(x).sum().backward()
        summed = layers[2].weight.grad.clone()
        model.zero_grad(set_to_none=False)
        seen = []

        def look(_):
            until(lambda: torch.equal(layers[2].weight.grad, summed))
            seen.append(True)

        layers[0].weight.register_hook(look)
        model(x).sum().backward()
        assert seen

        # A future's callback, and a call that nobody waits for before the exit.
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        assert future.then(lambda done: done.value()[0] + 1).wait() == 4
        futures = [dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2)]
        assert [each[0] for each in torch.futures.wait_all(futures)] == [3, 3]
        work = dist.all_reduce(x := torch.ones(1_000_000), async_op=True)
        if rank == 2:
            work.wait()
            assert x.eq(3).all()
        """,
    )
    assert run(3, "-n", 1, path, fresh=True).digest  # for the real exit


def test_what_a_group_takes_and_refuses(tmp_path):
    path = script(
        tmp_path,
        """
        import datetime, pytest, samestep
        dist.init_process_group()

        dist.all_reduce(x := torch.ones(1) if rank else torch.tensor(1.0))
        assert x == 2
        with torch.inference_mode():
            dist.all_reduce(x := torch.ones(3, 2).T)
        assert x.eq(2).all()
        dist.all_reduce(x := torch.ones(2, requires_grad=True))
        assert x._version == 0 and x.eq(2).all()
        dist.all_reduce(x := torch.tensor([7 * rank]), dist.ReduceOp.AVG)
        assert x == 3
        x = torch.tensor([1e-40])
        torch.set_flush_denormal(True)
        dist.all_reduce(x)
        torch.set_flush_denormal(False)
        assert x == 0

        for text, call in {
            "BAND doesn't take torch.float32": lambda: dist.all_reduce(x, dist.ReduceOp.BAND),
            "one tensor of torch.float32 for each": lambda: dist.all_gather([x], x),
            "so many times float32": lambda: dist.all_gather_single(torch.ones(3), x),
            "can't cut 3 rows": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
            "needs a dense tensor": lambda: dist.broadcast(x.to_sparse(), 0),
            "samestep run -n N --lanes 2": samestep.Run,
            "samestep.all_reduce is for lanes": lambda: samestep.all_reduce(x),
        }.items():
            with pytest.raises(samestep.SamestepError, match=text):
                call()

        dist.destroy_process_group()
        with pytest.raises(samestep.SamestepError, match=f"rank 0 of 5, but this is rank {rank}"):
            dist.init_process_group("gloo", rank=0, world_size=5)
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
        dist.all_reduce(x := torch.ones(1))
        assert x == 2
        dist.monitored_barrier()
        short = dist.new_group(timeout=datetime.timedelta(seconds=1))
        if rank:
            with pytest.raises(RuntimeError, match="1 s for rank 0, which is the script's"):
                dist.barrier(short)
            Path("over").touch()
        while not Path("over").exists():
            time.sleep(0.05)
        dist.all_reduce(x)
        assert x == 4
        """,
    )
    assert run(2, "-n", 2, path, cwd=tmp_path).digest
