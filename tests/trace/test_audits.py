"""`Run(audit_every=N)`. Every layer of tests/lanes/rank_layers.py is audited in real_ddp.py."""

import json
import socket
from types import SimpleNamespace

import pytest
import torch
from planted_runs import train
from processes import Job, results
from torch import nn

import samestep


def awkward(folder, way, faulty=None, **options):
    """Its lanes carry state, edit their parts, and get them with uncommon strides."""
    run = samestep.Run(folder, lanes=4, progress=False, **options)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), samestep.nn.SyncBatchNorm(8), nn.Dropout(0.1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.track(model=model, optimizer=optimizer)
    carry = run.carry()
    if run.rank == faulty:
        model[0].weight.register_hook(lambda gradient: gradient * (1 + 1e-6))

    def loss(x):
        y = model(x.mul_(2)).square().mean() * (1 if carry.value is None else carry.value)
        carry.value = x.mean().exp()
        return y

    for _ in run.range(5):
        batch = run.split(torch.randn(7, 3, 6, 6).to(memory_format=torch.channels_last))
        if way == "step":
            run.step(loss, batch, optimizer)
            continue
        model[1] = nn.Identity()  # a loop's body can't wait for other lanes
        for part in run.parts(batch):
            loss(part).backward()
        optimizer.step()
        optimizer.zero_grad()
    return samestep.digest(model)


@pytest.mark.parametrize("way", ["step", "parts"])
def test_audits_change_no_bit_and_go_round_the_lanes(way, tmp_path):
    [digest] = results(1, awkward, plain := tmp_path / "plain", way)
    assert results(3, lambda: awkward(tmp_path, way, audit_every=1)) == [digest] * 3
    assert (tmp_path / "trace.jsonl").read_bytes() == (plain / "trace.jsonl").read_bytes()
    rows = map(json.loads, (tmp_path / "timeline.jsonl").read_text().splitlines())
    assert [row["lanes"][0] for row in rows if row["event"] == "audit"] == [0, 1, 2, 3, 0]


def test_a_sharded_model_is_audited():
    options = {"save_every": None, "shards": True}
    audited = results(2, lambda: train(None, audit_every=2, **options))
    assert audited == results(1, lambda: train(None, **options)) * 2


@pytest.mark.parametrize(("way", "faulty"), [("step", 0), ("step", 2), ("parts", 1)])
def test_a_process_that_is_off_by_a_millionth_is_named(way, faulty):
    def script():
        with pytest.raises(samestep.SamestepError) as caught:
            awkward(None, way, faulty, audit_every=1)
        return str(caught.value)

    (text,) = set(results(3, script))
    assert f"so process {faulty} (host {socket.gethostname()}, cpu) computes wrongly" in text


def test_of_two_processes_both_are_named_and_nothing_is_committed(tmp_path):
    first, _ = Job(2, lambda: awkward(tmp_path, "step", 1, audit_every=2)).wait()
    assert (
        "An audit failed in step 2: process 0 (" in first.error and "One of the two" in first.error
    )
    assert b'"call":1,' in (trace := (tmp_path / "trace.jsonl").read_bytes())
    assert b'"call":2,' not in trace


def test_a_part_s_objects_and_shared_memory_are_copied():
    def collate(rows):
        x = torch.stack(rows)
        return SimpleNamespace(x=x, left=x[:, :2], ones=torch.ones(1).expand(len(x), 2))

    def script(audit_every):
        run = samestep.Run(lanes=4, audit_every=audit_every)
        run.track(model=(model := nn.Linear(2, 1)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def loss(part):
            part.x.mul_(2)
            part.left = nn.functional.dropout(part.left, 0.2)
            return model(part.left + part.ones).square().mean()

        for batch in run.loader(list(torch.randn(32, 5)), 8, collate_fn=collate):
            run.step(loss, batch, optimizer)
        return samestep.digest(model)

    assert results(2, script, 1) == results(1, script, None) * 2
