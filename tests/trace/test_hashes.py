"""The hashes themselves, the fingerprint of the arithmetic, and a reader that no seed governs."""

import os
import random
import sys
import time
from collections.abc import MutableMapping

import accelerator
import pytest
import torch
from launches import Launch
from processes import Job, results
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import samestep
from samestep.trace import hashes, rows

CPU = torch.device("cpu")


def of(nest):
    return hashes.of_nest(nest).wait()


@pytest.mark.parametrize("dtype", [torch.double, torch.float, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("side", [3, 32, 512])
def test_a_hash_tells_near_tensors_apart(dtype, side):
    x = (torch.randn(side, side, generator=torch.Generator().manual_seed(0)) * 1000).to(dtype)
    near = [
        x,
        -x,
        x.T,
        x.flip(0),
        x.flip(1),
        x.roll(1, 0),
        x.view(-1),
        [x[1:], x[:1]],
        [x[:1], x[1:]],
    ]
    draws = random.Random(0)
    for bit in draws.sample(range(x.nbytes * 8), 50):
        (flipped := x.clone()).view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        assert of(flipped) != of(x)
    for other in (1, 2, 8):
        near.append(x.clone())
        near[-1].view(-1)[[0, other]] = x.view(-1)[[other, 0]]
    assert len(set(map(of, near))) == len(near)
    assert of(x.T) == of(x.T.contiguous()) and of(x[1:]) == of(x[1:].clone())
    whole, negated = (hashes.of_bits([hashes.bits_of(e, 0, x.numel())], CPU).total for e in (x, -x))
    assert whole != negated or not dtype.is_floating_point


@pytest.mark.parametrize("lanes", [1, 8, 64, 1000])
def test_a_row_is_short_and_names_the_lane(lanes):
    def row(values):
        return rows.Row(10**6, 10**6, "0" * 8, "0" * 8, *[rows.of_lanes(values)] * 2, "0" * 8)

    first, second = row([*range(lanes)]), row([*range(lanes - 1), -1])
    assert len(first.line()) < 420 and rows.parse(first.line()) == first
    assert str(lanes - 1) in rows.Comparison().add(first, second).what


def test_hashing_copies_no_weight(tmp_path):
    def script():
        run, model = samestep.Run(tmp_path, lanes=2), nn.Linear(100, 100)
        run.track(model=model)
        addresses = set()
        for _ in run.range(3):
            run.backward(lambda x: model(x).mean(), run.split(torch.ones(2, 100)))
            addresses.add(model.weight.data_ptr())
        return len(addresses)

    assert results(1, script) == [1]


@accelerator.needs_simulation
def test_a_device_leaves_a_trace_without_a_wait(tmp_path):
    def script(folder, steps, shift=0, **options):
        import simulation

        run = accelerator.start(folder, kind="sim", lanes=2, log_every=None, **options)
        model = nn.Sequential(nn.Linear(3001, 8), nn.Linear(8, 1)).to(run.device)
        optimizer = torch.optim.AdamW(model.parameters())
        loader = run.loader(torch.randn(60, 3001) + shift, 6)
        run.track(model=model, optimizer=optimizer, loader=loader)
        run.ignore("simulation", "counts")
        for batch in loader:
            with simulation.counting() as counts:
                run.step(lambda x: model(x).square().mean(), batch, optimizer)
            if run.steps == steps:
                os._exit(0)
        return counts.waits, len(counts.launches)

    (waits, launches), (_, without) = (results(1, script, e, 0)[0] for e in (tmp_path / "a", None))
    assert waits == ["Event.synchronize"] and launches - without <= 20
    results(1, lambda: script(tmp_path / "b", 8, save_every=4, keep="all"))
    results(2, lambda: script(tmp_path / "b", 0, audit_every=3))
    assert len({(tmp_path / each / "trace.jsonl").read_bytes() for each in "ab"}) == 1


SCRIPT = """
import os, sys
if os.environ.get("RANK", "0") in sys.argv[1]:
    os.environ["ATEN_CPU_CAPABILITY"] = "default"
import torch, samestep
run = samestep.Run("run", lanes=2)
run.track(model=(model := torch.nn.Linear(2, 1)))
for _ in run.range(int(sys.argv[2])):
    run.backward(lambda x: model(x).mean(), run.split(torch.ones(2, 2)))
    model.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="x86")
def test_other_arithmetic_is_refused_with_the_setting_that_mends_it(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    mixed = Launch("samestep", "run", "-n", 2, "train.py", "1", 1, cwd=tmp_path).wait()
    assert (
        mixed.status == 1 and "Start every process with ATEN_CPU_CAPABILITY=default" in mixed.output
    )
    assert Launch("train", "0", 1, cwd=tmp_path).wait().status == 0

    def resume(steps):
        os.chdir(tmp_path)
        sys.argv = ["train.py", "none", steps]
        exec(SCRIPT, {})

    results(1, resume, "1")  # to look at a finished run is no change
    error = Job(1, resume, "2").wait()[0].error
    assert "from step 2 on: this machine rounds differently" in error
    assert "start with ATEN_CPU_CAPABILITY=default" in error


@pytest.mark.parametrize(
    "seed", [time.time_ns, lambda: random.getrandbits(32)], ids=["clock", "run"]
)
def test_a_reader_that_shuffles_by_the_clock_is_refused(seed):
    class Shuffled(torch.utils.data.IterableDataset):
        def __iter__(self):
            own = list(range(samestep.lane().index, 400, 2))
            random.Random(seed()).shuffle(own)
            return ((each, time.time()) for each in own)

    def script():
        run = samestep.Run(lanes=2)
        return run.evaluate(
            lambda x: {"n": samestep.Sum(x[0])}, run.loader(Shuffled(), 8, split="lanes")
        )

    for outcome in Job(2, script).wait():
        if seed is time.time_ns:
            assert "Shuffled gave other samples when it was read twice" in outcome.error
        else:
            assert outcome.value == {"n": sum(range(400))}


class Bag(MutableMapping):
    def __init__(self, **items):
        self.inner = items

    __getitem__ = lambda self, key: self.inner[key]  # noqa: E731
    __setitem__ = lambda self, key, value: self.inner.update({key: value})  # noqa: E731
    __delitem__ = lambda self, key: self.inner.pop(key)  # noqa: E731
    __iter__ = lambda self: iter(self.inner)  # noqa: E731
    __len__ = lambda self: len(self.inner)  # noqa: E731


@pytest.mark.parametrize(
    "wrap", [lambda x: pack_sequence([x]), lambda x: (x, x.shape), lambda x: Bag(x=x)]
)
def test_any_container_is_hashed_and_left_as_it_is(wrap):
    part = wrap(torch.ones(3, 2))
    assert of(part) == of(part) == of(wrap(torch.ones(3, 2))) != of(wrap(torch.zeros(3, 2)))
