"""What must hold on any device. `make gpu` runs it on a GPU, and CI on the simulation."""

import copy
import os
import re
import signal
import time
from functools import partial

import accelerator
import launches
import pytest
import sharded_models
import torch
import torch.distributed as dist
import torch.nn.functional as F
from processes import Job, results
from torch import nn
from torch.utils.data import TensorDataset

import samestep
from samestep.trace import hashes

pytestmark = accelerator.usable


def train(folder=None, stop_at=None, precision="fp32", where=None, dies_at=None):
    run = accelerator.start(folder, lanes=4, precision=precision, log_every=5, **where or {})
    layers = [nn.Conv2d(3, 8, 3), samestep.nn.SyncBatchNorm(8), nn.Dropout(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(288, 16), nn.BatchNorm1d(16), nn.Linear(16, 5))
    model.to(run.device)
    optimizer = torch.optim.AdamW(model.parameters())
    data = TensorDataset(torch.randn(43, 3, 8, 8), torch.randint(5, (43,)))
    loader = run.loader(data, 16, shuffle=True)
    run.track(model=model, optimizer=optimizer, train=loader)
    run.ignore("rank", "environment", "log")  # of processes.py

    def loss(part):
        if dies_at == (os.environ["LOCAL_RANK"], run.steps):
            os.kill(os.getpid(), signal.SIGKILL)
        logits = model(part[0])
        return {"loss": F.cross_entropy(logits, part[1]), "right": logits.argmax(1) == part[1]}

    for _ in run.epochs(2):
        for batch in loader:
            run.step(loss, batch, optimizer, clip=1)
            if run.steps == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
    return run.device.type, samestep.digest(model), run.evaluate(loss, loader)


@pytest.fixture(scope="module")
def alone():
    [found] = results(1, train)
    assert found[0] == accelerator.KIND
    return found


@pytest.mark.parametrize(("count", "per_host"), [(2, 2), (3, 2), (4, 2), (4, 4)])
def test_one_digest_on_processes_with_a_device_each(alone, count, per_host):
    assert results(count, train, None, None, "fp32", {"per_host": per_host}) == [alone] * count


@pytest.mark.parametrize("count", [2, 3])
def test_processes_share_a_device_with_one_notice_and_the_same_digest(alone, count):
    outcomes = Job(count, train, None, None, "fp32", {"shared": True}).wait()
    assert [each.value for each in outcomes] == [alone] * count, outcomes
    assert "".join(each.output for each in outcomes).count("more processes than GPUs") == 1


@pytest.mark.parametrize(("rank", "shared"), [("1", False), ("0", False), ("2", True)])
def test_after_a_loss_the_device_s_groups_are_aborted_and_made_anew(alone, tmp_path, rank, shared):
    def script():
        accelerator.queue_transfers()
        return train(tmp_path, None, "fp32", {"shared": shared, "per_host": 2}, (rank, 3))

    variables = {"SAMESTEP_MIN_PROCESSES": "2", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
    outcomes = Job(3, script, environment=variables).wait()
    assert outcomes.pop(int(rank)).status == -signal.SIGKILL
    assert [each.value for each in outcomes] == [alone] * 2, outcomes


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resume_on_another_process_count_is_exact(precision, tmp_path):
    [expected] = results(1, train, tmp_path / "unbroken", None, precision)
    assert [each.status for each in Job(3, train, tmp_path / "run", 3, precision).wait()] == [
        75
    ] * 3
    assert (
        results(2, train, tmp_path / "run", None, precision, {"audit_every": 1}) == [expected] * 2
    )
    traces = [(tmp_path / name / "trace.jsonl").read_text() for name in ("unbroken", "run")]
    assert traces[0] == traces[1] and '"verified"' in (tmp_path / "run/timeline.jsonl").read_text()
    rows = [(tmp_path / name / "metrics.jsonl").read_text() for name in ("unbroken", "run")]
    assert rows[0] == rows[1] != ""


def test_a_tensor_has_one_hash_on_the_device_and_on_the_cpu():
    def program():
        run, x = accelerator.start(), torch.randn(5, 3001)
        for each in x, x[1:], x.T, x[0, :3] > 0, x.bfloat16():
            assert hashes.of_nest(each.to(run.device)).wait() == hashes.of_nest(each).wait()

    results(1, program)


def test_sharding_changes_no_bit():
    def program(shard):
        found = {}
        for name in "own ways", "bf16 adapters", "fp16", "Muon":
            build, optimize, precision = sharded_models.PROGRAMS[name]
            with accelerator.start(lanes=4, precision=precision) as run:
                found[name] = sharded_models.train(run, build, optimize, shard, epochs=1)
        return found

    assert results(3, program, True) == results(1, program, False) * 3


def test_a_sharded_step_makes_the_host_wait_for_nothing():
    def program():
        run = accelerator.start(lanes=4)
        with torch.device("meta"):
            model = sharded_models.Language()
        optimizer = torch.optim.AdamW(run.shard(model).parameters())
        run.track(model=model, optimizer=optimizer)
        tokens = torch.randint(sharded_models.WORDS, (2, 8, 5), device="cpu")
        for _ in range(4):
            with accelerator.reads() as found:
                run.step(sharded_models.loss_of(model), run.split([*tokens]), optimizer, clip=1)
        return found

    assert results(2, program) == [[], []]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "Adafactor"])
def test_steps_and_figures_equal_plain_pytorch(count, name):
    def compare():
        run = accelerator.start(lanes=4)
        model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3)).double().to(run.device)
        plain = copy.deepcopy(model)
        more = {"momentum": 0.9} if name == "SGD" else {}
        ours, theirs = (
            getattr(torch.optim, name)(m.parameters(), 0.01, **more) for m in (model, plain)
        )
        run.track(model=model, optimizer=ours)

        def loss(part, model=model):
            x, y = part
            # A lane whose targets are all masked gives 0 / 0, also in its gradient.
            total = F.cross_entropy(model(x), y, reduction="sum")
            mean = samestep.Mean(total / (y >= 0).sum(), (y >= 0).sum())
            return {"loss": mean, "again": mean, "largest": samestep.Max(x)}

        for _ in range(3):
            x, y = torch.randn(10, 6).double(), torch.tensor([1, -100, 2, *[-100] * 3, 0, 1, 2, 2])
            result = run.step(loss, run.split((x, y)), ours, clip=0.1)
            theirs.zero_grad()
            value = loss((x.to(run.device), y.to(run.device)), plain)["loss"].value
            value.backward()
            norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            theirs.step()
            found = (
                result.loss,
                result.metrics["again"],
                result.grad_norm,
                result.metrics["largest"],
            )
            assert found == pytest.approx([value.item(), value.item(), norm.item(), x.max().item()])
        for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(found.cpu(), expected.cpu(), rtol=0, atol=1e-7)

    results(count, compare)


class WrittenForRanks(nn.Module):
    """Its tensors are too large to be copied with the small buffers."""

    def __init__(self, norm):
        super().__init__()
        self.fast, self.norm = nn.Linear(80, 80), norm(80)
        self.slow = copy.deepcopy(self.fast).requires_grad_(False)
        self.register_buffer("constant", torch.randn(80, 80))
        self.register_buffer("seen", torch.zeros(80, 80))

    def forward(self, x):
        self.slow.weight.data.mul_(0.5).add_(self.fast.weight.data, alpha=0.5)
        moments = x.T @ x
        dist.all_reduce(moments)
        self.seen.data += moments
        return (
            (self.norm(self.fast(x @ self.constant)) - self.slow(x @ self.seen) / 99).sin().mean()
        )


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_a_lane_is_a_rank(norm):
    if norm is nn.SyncBatchNorm and accelerator.KIND != "cuda":
        pytest.skip("torch has its kernels for CUDA only")

    def digest():
        run = accelerator.start(lanes=4)
        model = WrittenForRanks(norm).to(run.device)
        optimizer = torch.optim.SGD(model.fast.parameters(), lr=0.1)
        run.track(model=model, optimizer=optimizer)
        slow, batches = model.slow.weight.cpu().clone(), torch.randn(3, 12, 80)
        for batch in batches:
            slow = (slow + model.fast.weight.detach().cpu()) / 2
            run.step(model, run.split(batch), optimizer)
        torch.testing.assert_close(model.slow.weight.cpu(), slow)
        rows = batches.flatten(0, 1)
        torch.testing.assert_close(model.seen.cpu(), rows.T @ rows, atol=1e-3, rtol=1e-3)
        return samestep.digest(model)

    assert results(3, digest) == results(1, digest) * 3


def test_a_split_batch_that_differs_on_the_device_is_named():
    def fail():
        run = accelerator.start(lanes=2)
        _, optimizer, loss = small(run)
        for step in range(3):
            batch = torch.randn(8, 6) + (step == 1) * run.rank
            run.step(loss, run.split(batch.to(run.device)), optimizer)

    outcomes = Job(2, fail).wait(60)
    assert "run.split differs between the processes in step 2" in outcomes[0].output


def small(run):
    model = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7)).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters())
    run.track(model=model, optimizer=optimizer)
    return model, optimizer, lambda x: model(x).pow(3).mean()


def poisoned(row=5):
    return torch.randn(8, 6).index_fill(0, torch.tensor(row), torch.nan)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_host_reads_nothing_in_a_step(count, precision, tmp_path):
    def waits():
        run = accelerator.start(tmp_path, lanes=4, precision=precision, skip_nonfinite=True)
        model, optimizer, _ = small(run)

        def loss(x):
            if run.steps % 2:
                return {"loss": samestep.all_reduce(model(x)).pow(3).mean().half()}
            return {"loss": samestep.Mean(model(x).pow(3).mean(), (x > 0).sum()), "positive": x > 0}

        def step(_):
            with torch.no_grad():
                model[0].weight.clamp_(-0.3, 0.3)
            return run.step(loss, run.split(torch.randn(16, 6)), optimizer, clip=1)

        numbers = run.range(6)
        step(next(numbers)), step(next(numbers)), next(numbers)
        with accelerator.reads() as in_steps:
            steps = [step(2), step(next(numbers)), step(next(numbers))]
        with accelerator.reads() as in_a_read:
            model[0].bias.sum().item()
        assert 0.3 < steps[-1].metrics["positive"] < 0.7
        return in_steps, len(in_a_read)

    assert results(count, waits) == [([], 1)] * count


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("then", ["step", "evaluate", "save"])
def test_a_nonfinite_step_changes_nothing_and_raises_at_the_next_call(count, then, tmp_path):
    def fail():
        run = accelerator.start(tmp_path, lanes=4)
        model, optimizer, loss = small(run)
        batch = run.split(torch.randn(8, 6))
        run.step(loss, batch, optimizer)
        before = samestep.digest(model)
        assert run.step(loss, run.split(poisoned()), optimizer).skipped
        following = {
            "step": lambda: run.step(loss, batch, optimizer),
            "evaluate": lambda: run.evaluate(lambda x: {}, batch),
            "save": run.save,
        }
        with pytest.raises(samestep.SamestepError, match=r"in step 2, in lane 2\. .* \[4, 5\]"):
            following[then]()
        assert samestep.digest(model) == before
        assert {each["step"].item() for each in optimizer.state_dict()["state"].values()} == {1}
        assert not run.step(loss, batch, optimizer).skipped

    results(count, fail)


def test_a_nonfinite_gradient_in_the_last_step_fails_the_script():
    def fail():
        run = accelerator.start(lanes=2)
        model, optimizer, _ = small(run)
        run.step(lambda x: (model(x) * 0).sqrt().mean(), run.split(torch.randn(8, 6)), optimizer)

    outcomes = Job(2, fail).wait()
    assert all(each.status for each in outcomes)
    assert "The gradient of model.0.weight is NaN or infinite in step 1" in outcomes[0].output


def test_skipped_steps_are_counted_and_leave_no_trace():
    def digest(skips):
        run = accelerator.start(lanes=4, skip_nonfinite=True)
        model, optimizer, loss = small(run)
        batches = torch.randn(3, 8, 6)
        for batch in batches:
            run.step(loss, run.split(batch), optimizer)
            for _ in range(skips):
                run.step(loss, run.split(poisoned()), optimizer)
                if run.is_main:
                    assert run.state["skipped_steps"] == run.steps // 2
        return samestep.digest(model), run.state.get("skipped_steps")

    [(expected, _)] = results(1, digest, 0)
    assert results(3, digest, 1) == [(expected, 3)] * 3


@pytest.mark.parametrize("everywhere", [False, True])
def test_an_edit_that_differs_between_processes_is_named(everywhere):
    def edit():
        run = accelerator.start(lanes=2)
        model, optimizer, loss = small(run)
        for step in range(4):
            run.step(loss, run.split(torch.randn(8, 6)), optimizer)
            if step == 1 and (everywhere or run.rank):
                with torch.no_grad():
                    model[0].bias.add_(run.rank)

    outcomes = Job(2, edit).wait()
    assert "model.0.bias differs between processes 0 and 1 after step 2" in outcomes[0].output


@pytest.mark.parametrize("block", [False, True], ids=["at exit", "in a with block"])
def test_an_exception_on_one_process_is_reported_and_nothing_waits(block):
    def steps(run):
        _, optimizer, loss = small(run)

        def faulty(x):
            return loss(x) * (1 / 0 if run.steps == 1 and run.rank == 1 else 1)

        for _ in range(3):
            run.step(faulty, run.split(torch.randn(8, 6)), optimizer)

    def fail():
        run = accelerator.start(lanes=2)
        if not block:
            return steps(run)
        with run:
            return steps(run)

    outcomes = Job(2, fail).wait(60)
    assert all(each.status for each in outcomes)
    assert "process 1 (lane 1) failed in step 2" in outcomes[0].output
    assert "ZeroDivisionError" in outcomes[0].output


def test_a_killed_process_is_reported():
    def die():
        run = accelerator.start(lanes=2)
        _, optimizer, loss = small(run)
        for step in range(3):
            if step == 2 and run.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            run.step(loss, run.split(torch.randn(8, 6)), optimizer)

    outcomes = Job(2, die).wait(60)
    assert outcomes[0].status and "process 1 on" in outcomes[0].output
    assert "had done 2 step(s)" in outcomes[0].output


@pytest.mark.parametrize("count", [1, 2])
def test_a_stuck_kernel_ends_the_run(count):
    def hang():
        run = accelerator.start(lanes=2, timeout_s=5 if count > 1 else 2)
        _, optimizer, loss = small(run)
        for step in range(5):
            if step == 2 and run.rank == count - 1:
                accelerator.stall()
            run.step(loss, run.split(torch.randn(8, 6)), optimizer)

    outcomes = Job(count, hang).wait(90)
    assert all(each.status for each in outcomes)
    assert "kernel" in outcomes[0].output and "is stuck" in outcomes[0].output


def test_a_slow_process_is_not_taken_for_a_stuck_one():
    def dawdle():
        run = accelerator.start(lanes=2, timeout_s=3)
        _, optimizer, loss = small(run)
        for step in range(2):
            time.sleep(6 * step * run.rank)
            run.step(loss, run.split(torch.randn(8, 6)), optimizer)

    results(2, dawdle)


def test_deterministic_mode_is_on_and_fills_no_memory():
    def modes():
        accelerator.start()
        fills = vars(torch.utils)["deterministic"].fill_uninitialized_memory
        return torch.are_deterministic_algorithms_enabled(), fills

    assert results(1, modes) == [(True, False)]


def test_flash_attention_is_told_to_be_deterministic_for_the_run_s_life():
    def variable():
        os.environ.pop(name := "FLASH_ATTENTION_DETERMINISTIC", None)
        with accelerator.start():
            inside = os.environ.get(name)
        return inside, os.environ.get(name)

    assert results(1, variable) == [("1", None)]


def dense_loss(x, reduction="mean", weighted=False):
    """Every fourth target is ignored."""
    places = torch.arange(x[:, 0].numel(), device=x.device).view_as(x[:, 0])
    target = (places % 3).masked_fill(places % 4 == 0, -100)
    weight = torch.arange(1, 4, dtype=x.dtype, device=x.device) if weighted else None
    return F.cross_entropy(x, target, weight, reduction=reduction)


WITH_ATOMICS = [
    dense_loss,
    partial(dense_loss, reduction="sum", weighted=True),
    partial(dense_loss, reduction="none", weighted=True),
    lambda x: dense_loss(x.flatten(2).mT.contiguous().mT, weighted=True),
    nn.AdaptiveAvgPool2d((3, 4)),
    nn.AdaptiveAvgPool2d((16, 10)),
    lambda x: F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 2),
    lambda x: F.adaptive_avg_pool1d(x[0], 4),
    nn.AdaptiveAvgPool3d((2, 3, 4)),
    nn.AdaptiveMaxPool2d((3, 13)),
    lambda x: F.adaptive_max_pool2d(x.contiguous(memory_format=torch.channels_last), 4),
    nn.AdaptiveMaxPool3d((2, 3, 4)),
]


def test_dense_cross_entropy_and_adaptive_pooling_give_the_cpu_s_values_without_a_wait():
    def with_gradient(operation, x):
        y = operation(x := x.detach().requires_grad_())
        return y.detach(), *torch.autograd.grad(y.sin().sum(), x)

    def compare():
        with accelerator.start() as run:
            for dtype, tolerance in (torch.double, 1e-12), (torch.bfloat16, 0.05):
                x = torch.randn(2, 3, 7, 9).to(run.device, dtype)
                for operation in WITH_ATOMICS:
                    with accelerator.reads() as waits:
                        found = with_gradient(operation, x)
                    assert not waits, (operation, waits)
                    assert {each.dtype for each in found} == {dtype}
                    # In 16 bits, the sine of a large sum is far from the exact one's.
                    count = 1 + (dtype is torch.double or found[0].dim() > 0)
                    torch.testing.assert_close(
                        [each.cpu().double() for each in found[:count]],
                        with_gradient(operation, x.cpu().double())[:count],
                        rtol=tolerance,
                        atol=2 * tolerance,
                    )
        torch.use_deterministic_algorithms(True)
        with pytest.raises(RuntimeError, match="deterministic"):  # torch's own kernel is back
            dense_loss(x)

    results(1, compare)


def test_a_segmentation_model_has_one_digest():
    def digest():
        run = accelerator.start(lanes=3, precision="bf16")
        layers = nn.Conv2d(3, 8, 3), nn.AdaptiveMaxPool2d(41), nn.AdaptiveAvgPool2d(29)
        model = nn.Sequential(*layers, nn.Conv2d(8, 3, 1)).to(run.device)
        optimizer = torch.optim.AdamW(model.parameters())
        run.track(model=model, optimizer=optimizer)
        batches = [run.split(each) for each in torch.randn(3, 6, 3, 64, 64)]
        steps = [run.step(lambda x: dense_loss(model(x)), each, optimizer) for each in batches]
        return samestep.digest(model), [each.loss for each in steps]

    assert results(2, digest) == results(1, digest) * 2


def test_an_operation_without_a_deterministic_kernel_names_the_way_out():
    def sample(deterministic):
        run = accelerator.start(deterministic=deterministic)
        run.track(model=(model := nn.Conv2d(1, 1, 1).to(run.device)))
        grid = torch.rand(2, 3, 3, 2).to(run.device)
        batch = run.split(torch.ones(2, 1, 5, 5))
        run.backward(lambda x: F.grid_sample(model(x), grid, align_corners=False).mean(), batch)
        return torch.are_deterministic_algorithms_enabled()

    [refused], [warned] = (Job(1, sample, each).wait() for each in (True, "warn"))
    assert re.search("grid_sampler_2d_backward.* deterministic='warn'", refused.error)
    assert warned.value and "does not have a deterministic implementation" in warned.output


def test_a_wait_for_the_whole_device_in_backward_is_no_deadlock():
    """The process with one lane fills a bucket some rounds before the one with two."""

    def digest():
        accelerator.queue_transfers()
        run = accelerator.start(lanes=3, timeout_s=20)
        blocks = [(nn.Linear(512, 512), samestep.nn.SyncBatchNorm(512)) for _ in range(12)]
        model = nn.Sequential(*(layer for block in blocks for layer in block)).to(run.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer)
        for _, norm in blocks:
            # As a kernel's first launch does, or the allocator when it runs short.
            norm.bias.register_hook(lambda _: torch.get_device_module(run.device).synchronize())
        for batch in torch.randn(2, 6, 512):
            run.step(lambda x: model(x).sin().mean(), run.split(batch), optimizer)
        return samestep.digest(model)

    assert results(2, digest) == results(1, digest) * 2


def test_a_write_through_data_is_found_in_every_step():
    def writes():
        run = accelerator.start(lanes=4)
        model, optimizer, loss = small(run)
        model.register_buffer("seen", torch.zeros(100, 100, device=run.device))

        def writing(x):
            model.seen.data.add_(1)
            return loss(x)

        for batch in torch.randn(6, 8, 6):
            run.step(writing, run.split(batch), optimizer)
        return model.seen[0, 0].item()

    assert results(1, writes) == [6]


@pytest.mark.skipif(accelerator.KIND != "cuda", reason="gloo takes no simulated tensor")
@pytest.mark.parametrize("backend", [None, "nccl"], ids=["samestep's", "the script's"])
def test_the_default_group_works_between_processes_that_share_a_gpu(backend):
    def total():
        accelerator.prepare(shared=True)
        if backend:
            dist.init_process_group(backend)
        with accelerator.start(lanes=2, shared=True) as run:
            dist.all_reduce(ones := torch.ones(1, device=run.device))
            dist.barrier()
        return ones.item()

    assert results(2, total) == [2, 2]


def test_a_model_on_several_devices_gets_the_bits_of_one():
    def digest(last):
        os.environ["SIMULATED_DEVICES"] = "2"
        run = accelerator.start(lanes=3)
        first, second = nn.Linear(6, 70).to(run.device), nn.Linear(70, 33).to(run.devices[last])
        model = nn.Sequential(first, second)
        optimizer = torch.optim.AdamW(model.parameters())
        run.track(model=model)
        for _ in range(3):
            batch = run.split(torch.randn(7, 6).to(run.device))
            run.step(
                lambda x: second(first(x).to(run.devices[last])).square().mean(),
                batch,
                optimizer,
                clip=0.1,
            )
        return len(run.devices), samestep.digest(model)

    [(devices, expected)] = results(1, digest, 0)
    if devices < 2:
        pytest.skip("it needs two GPUs")
    assert results(1, digest, 1) == [(devices, expected)]


def test_a_plain_loop_body_has_the_bits_of_run_backward():
    def fit(in_loop):
        run = accelerator.start(lanes=4)
        model = nn.Sequential(nn.Linear(6, 7), nn.Dropout(), nn.Linear(7, 3)).to(run.device)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        run.track(model=model, optimizer=optimizer)

        def loss(x, y):
            return samestep.Mean(F.cross_entropy(model(x), y, ignore_index=0), (y != 0).sum())

        for size in (10, 3, 8):
            batch = run.split((torch.randn(size, 6), torch.arange(size) % 3))
            for part in run.parts(batch) if in_loop else ():
                loss(*part).backward()
            losses.append(
                run.figures()["loss"] if in_loop else run.backward(lambda p: loss(*p), batch).loss
            )
            optimizer.step()
            optimizer.zero_grad()
        return samestep.digest(model), losses

    [(digest, losses)] = results(1, fit, False)
    assert results(3, fit, True) == [(digest, pytest.approx(losses))] * 3


ON_RANKS = f"""
    kind, local_rank = "{accelerator.KIND}", int(os.environ["LOCAL_RANK"])
    module, device = torch.get_device_module(kind), torch.device(kind, local_rank)
    module.set_device(device)
    torch.backends.cudnn.benchmark = True
    dist.init_process_group("nccl", device_id=device)
"""


def test_ranks_that_share_devices_are_nodes_and_have_the_same_bits(tmp_path):
    body = """
    import copy
    from torch import nn
    per_node = min(module.device_count(), int(sys.argv[1]))
    assert (int(os.environ["GROUP_RANK"]), local_rank) == divmod(rank, per_node)
    assert int(os.environ["LOCAL_WORLD_SIZE"]) == per_node
    assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark

    # As on NCCL, a call may need the result of one that nobody has waited for.
    x = torch.full((3, 50_000), rank + 1.0, device=device).T
    dist.all_reduce(x, async_op=True)
    dist.all_gather_into_tensor(gathered := x.new_empty(4 * len(x), 3), x)
    assert gathered.eq(10).all()
    dist.all_gather_object(names := [None] * 4, rank)
    assert names == [0, 1, 2, 3]

    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 5)).to(device)
    model = nn.parallel.DistributedDataParallel(layers)
    plain, optimizer = copy.deepcopy(layers), torch.optim.AdamW(layers.parameters())
    for step in range(3):
        generator = torch.Generator().manual_seed(step)
        x = torch.randn(4, 2, 3, 8, 8, generator=generator).to(device)
        plain.load_state_dict(layers.state_dict())
        expected = torch.autograd.grad(plain(x.flatten(0, 1)).square().mean(), plain.parameters())
        optimizer.zero_grad()
        model(x[rank]).square().mean().backward()
        found = [each.grad.cpu() for each in layers.parameters()]
        torch.testing.assert_close(found, [each.cpu() for each in expected], rtol=0, atol=2e-3)
        optimizer.step()
    dist.all_reduce(torch.rand(9, device=device))
    images = torch.rand(2, 3, 7, 7, device=device, requires_grad=True)
    dist.all_reduce(*torch.autograd.grad(nn.AdaptiveAvgPool2d(3)(images).square().sum(), images))
    """
    path = launches.script(tmp_path, ON_RANKS + body)
    digests = {
        launches.run(4, *flags, path, at_once, **accelerator.variables(devices)).digest
        for devices, at_once, flags in [(1, 1, ()), (2, 2, ()), (2, 4, ("-n", 4))]
    }
    assert len(digests) == 1


def test_a_rank_that_runs_out_of_memory_is_told_of_lanes(tmp_path):
    body = """
    if kind == "sim":
        raise torch.OutOfMemoryError(f"Out of memory. Process {os.getpid()} has 1 GiB in use.")
    torch.empty(1 << 42, device=device)
    """
    ended = launches.run(2, launches.script(tmp_path, ON_RANKS + body), **accelerator.variables(1))
    assert ended.status == 1 and ended.output.count("OutOfMemoryError:") == 1, ended.output
    assert "each rank holds a model" in ended.output and "lanes" in ended.output


def test_a_rank_s_stuck_kernel_ends_the_run(tmp_path):
    body = f"""
    sys.path.append("{os.path.dirname(accelerator.__file__)}")
    import accelerator
    x = torch.ones(1, device=device)
    if rank:
        accelerator.stall()
    dist.all_reduce(x)
    """
    path = launches.script(tmp_path, ON_RANKS + body)
    job = launches.start(2, "--timeout", 2, path, **accelerator.variables(1))
    job.until("a kernel of rank 1 has been stuck")
    assert job.wait().status == 1
