"""`Run(compress="bf16")`."""

import os

import pytest
import sharded_models as programs
import torch
from processes import Job, results
from test_traffic import count_sends

import samestep
from samestep.parallel import exchange

NAMES = "own ways", "reentrant checkpoints", "16-bit weights", "Muon"


def train(shard=False, per_host=None, compress="bf16"):
    if per_host:
        os.environ["GROUP_RANK"] = str(int(os.environ["RANK"]) // per_host)
    found = []
    for name in NAMES:
        build, optimize, _ = programs.PROGRAMS[name]
        with samestep.Run(lanes=programs.LANES, compress=compress) as run:
            found.append(programs.train(run, build, optimize, shard, epochs=1))
    return found


def test_one_digest_on_any_processes_hosts_and_transport():
    [alone], [exact] = results(1, train), results(1, train, False, None, None)
    assert all(ours[0] != theirs[0] for ours, theirs in zip(alone, exact, strict=True))
    for count, transport, shard, per_host in [
        (2, "network", False, None),
        (3, "shared", False, None),
        (4, "auto", False, 2),
        (3, "network", True, None),
    ]:
        assert results(count, train, shard, per_host, transport=transport) == [alone] * count


def test_the_gradient_is_the_tree_s_sum_in_bf16():
    def program():
        run = samestep.Run(lanes=5, compress="bf16")
        weight, rows = torch.nn.Parameter(torch.zeros(1000)), torch.randn(5, 1000)
        run.track(weight=weight)
        run.backward(lambda row: (weight * row).sum(), run.split(rows))
        a, b, c, d, e = rows.bfloat16()
        return torch.equal(weight.grad, ((a + b) + (c + d) + e).float() * (1 / 5))

    assert results(2, program) == [True, True]


@pytest.mark.parametrize("count", [2, 3])
def test_half_the_bytes_are_sent(count):
    def count_steps():
        exchange._MIRROR_BYTES["network"], (sent, _), totals = 0, count_sends(), []
        for compress in None, "bf16":
            run = samestep.Run(lanes=count, compress=compress)
            run.track(model=(model := torch.nn.Linear(512, 512)))
            sent.clear()
            batch, optimizer = (
                run.split(torch.randn(count, 512)),
                torch.optim.Adam(model.parameters()),
            )
            run.step(lambda x, model=model: model(x).mean(), batch, optimizer)
            totals.append(sent.total())
        return totals[1] / totals[0]

    assert (
        results(count, count_steps, transport="network") == [pytest.approx(0.5, abs=0.01)] * count
    )


def test_a_resume_says_when_it_has_changed(tmp_path):
    def program(compress, steps):
        run = samestep.Run(tmp_path, lanes=2, compress=compress)
        run.track(model=(model := torch.nn.Linear(2, 2)))
        for _ in run.range(steps):
            run.backward(lambda x: model(x).mean(), run.split(torch.ones(2, 2)))

    results(1, program, None, 1)
    [outcome] = Job(1, program, "bf16", 2).wait()
    assert "compress was None and is now bf16" in outcome.output
    with pytest.raises(samestep.SamestepError, match="compress must be 'bf16' or None"):
        samestep.Run(compress="fp16")
