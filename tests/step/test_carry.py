"""`run.carry`."""

import copy
import dataclasses
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from loop_checks import one_result, stop
from processes import Job, failure, results
from torch import nn

import samestep
from samestep.engine.carry import _typed

TOKENS = torch.randint(9, (118,), generator=torch.Generator().manual_seed(0))


class Pair(NamedTuple):
    hidden: torch.Tensor
    cell: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Memory:
    layers: dict
    blocks: int


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 5), nn.Linear(5, 9)
        self.lstm = nn.LSTM(5, 5, batch_first=True)

    def forward(self, inputs, targets, state):
        outputs, state = self.lstm(self.embed(inputs), state)
        return F.cross_entropy(self.head(outputs).transpose(1, 2), targets), state


def beside_a_plain_loop(rows):
    run = samestep.Run(lanes=4)
    model = Recurrent().double()
    plain = copy.deepcopy(model)
    optimizer, plain_optimizer = (torch.optim.SGD(m.parameters(), 0.5) for m in (model, plain))
    blocks = run.stream(TOKENS, rows, 4)
    run.track(model=model, optimizer=optimizer)
    carry = run.carry()

    def loss(part):
        mean, carry.value = model(*part, carry.value)
        return {"loss": samestep.Mean(mean, (part[1] >= 0).sum())}

    for _ in run.epochs(2):
        state = None
        for batch in blocks:
            run.step(loss, batch, optimizer)
            if batch.index == 2:
                run.evaluate(loss, blocks)
            mean, state = plain(*batch.whole(), state)
            state = [each.detach() for each in state]
            mean.backward()
            plain_optimizer.step()
            plain_optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("rows", [2, 7])
def test_training_equals_a_plain_loop_that_detaches_and_resets_its_state(rows):
    results(3, beside_a_plain_loop, rows)


def nested(out, lanes=4):
    run = samestep.Run(out, lanes=lanes)
    model = Recurrent()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    blocks = run.stream(TOKENS, 5, 4)
    run.track(model=model, optimizer=optimizer, blocks=blocks)
    carry = run.carry()

    def loss(part):
        memory = carry.value or Memory({"lstm": [None]}, 0)
        state = memory.layers["lstm"][0]
        assert state is None or (type(state) is Pair and not state.cell.requires_grad)
        mean, state = model(*part, state)
        carry.value = Memory({"lstm": [Pair(*state)]}, memory.blocks + 1)
        return {"loss": samestep.Mean(mean, (part[1] >= 0).sum()), "seen": float(memory.blocks)}

    for _ in run.epochs(2):
        for batch in blocks:
            seen = run.step(loss, batch, optimizer).metrics["seen"]
            run.state.setdefault("seen", []).append(seen)
    return samestep.digest(model), run.state["seen"]


def test_a_nest_follows_its_lane_to_another_process(tmp_path):
    assert one_result(tmp_path, nested, stops=[2, 4, 3])[1] == [0, 1, 2, 3, 4, 5] * 2


def test_other_lanes_start_empty_and_say_so(tmp_path):
    stop(2, 2, nested, tmp_path)
    (outcome,) = Job(1, nested, tmp_path, 3, environment={"SAMESTEP_ON_CHANGE": "continue"}).wait()
    assert outcome.value[1][:6] == [0, 1, 0, 1, 2, 3]
    assert "carried state starts empty" in outcome.output


def counting():
    """What lane 1 finds in a carry that counts its calls, in several kinds of loop."""
    run = samestep.Run(lanes=2, skip_nonfinite=True)
    model = nn.Linear(1, 1)
    run.track(model=model)
    blocks, other = run.stream(range(7), 2, 1), run.stream(range(3), 2, 1)
    carry, found = run.carry(), []
    run.ignore(found)

    def idle(part):
        return model.bias.sum()

    def count(part):
        if carry.value is None:
            carry.value = {"calls": torch.zeros(1)}
        if samestep.lane().index == 1:
            found[-1].append(int(carry.value["calls"]))
        carry.value["calls"] += 1
        carry.value["with a graph"] = model.bias * model.bias + carry.value.get("with a graph", 0)
        return {"loss": carry.value["with a graph"].sum()}

    def spoilt(part):
        return count(part)["loss"] * torch.nan

    loops = {
        "two calls a batch": [[count, count]] * 3,
        "unused in the first batch": [[idle], [count], [count]],
        "a skipped step": [[count], [spoilt], [count]],
        "a skipped first step": [[spoilt], [count], [count]],
        "another loader between": [[count, other], [count], [count]],
        "evaluation between": [[count, blocks, blocks], [count], [count]],
    }
    for calls in loops.values():
        found.append([])
        for batch, fns in zip(blocks, calls, strict=True):
            for fn in fns:
                if fn is blocks:
                    run.evaluate(count, blocks)
                elif fn is other:
                    run.backward(idle, next(iter(other)))
                else:
                    run.backward(fn, batch)
    found.append([])
    for _ in range(3):
        run.backward(count, run.split(torch.zeros(2)))
    return dict(zip([*loops, "split batches"], found, strict=True))


def test_when_the_value_is_kept_and_when_it_is_reset():
    assert results(2, counting)[1] == {
        "two calls a batch": [0, 1, 2, 3, 4, 5],
        "unused in the first batch": [0, 1],
        "a skipped step": [0, 1, 1],
        "a skipped first step": [0, 0, 1],
        "another loader between": [0, 1, 2],
        "evaluation between": [0, 0, 1, 2, 0, 1, 2, 1, 2],
        "split batches": [0, 1, 2],
    }


def test_the_value_is_refused_outside_fn():
    assert "Use it inside the function" in failure(1, lambda: samestep.Run().carry().value)


def test_a_class_is_found_by_its_name_and_one_that_is_gone_is_named(tmp_path):
    def program(has_class):
        if has_class:

            class Local(NamedTuple):
                bias: torch.Tensor

        run, model, seen = samestep.Run(tmp_path), nn.Linear(1, 1), []
        run.track(model=model)
        carry = run.carry()

        def loss(part):
            seen.append(type(carry.value).__name__)
            carry.value = Local(model.bias)
            return model(part).sum()

        for _ in run.range(run.steps + 1):
            run.backward(loss, run.split(torch.ones(1, 1)))
        return seen

    assert [results(1, program, True)[0][-1] for _ in range(2)] == ["NoneType", "Local"]
    assert "Local. Define it before run.carry" in failure(1, program, False)


def test_records_as_format_1_has_them():
    pair = {"$record": [__name__, "Pair"], "hidden": 1, "cell": 2}
    memory = {"$record": [__name__, "Memory"], "layers": {0: pair}, "blocks": 3}
    (found,) = _typed([memory])
    assert found == Memory({0: Pair(1, 2)}, 3) and type(found.layers[0]) is Pair
