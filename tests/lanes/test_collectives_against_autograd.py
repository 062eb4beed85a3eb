"""Each collective equals plain autograd, with the same bits on every layout."""

import functools

import pytest
import torch
from collective_programs import KINDS, LANES, STYLES, Model, Program
from processes import LAYOUTS, results

import samestep

CASES = [("plain", kind, seed) for kind in KINDS for seed in range(8)]
CASES += [(style, kind, seed) for style in STYLES[1:] for kind in KINDS for seed in range(2)]


def flat(tensors):
    """The tensors' shapes and values as one vector."""
    parts = [part for each in tensors for part in (torch.tensor(each.shape), each.flatten())]
    return torch.cat(parts).double()


def gradient_of(model):
    found = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    model.zero_grad()
    return flat(found).tolist()


def one_case(run, model, program):
    def fn(_):
        vector, seen = program.in_lane(model)
        return {"loss": program.loss_in_lane(vector), "results": samestep.Cat(flat(seen))}

    batch = run.split(torch.zeros(program.size))
    result = run.backward(fn, batch)
    found = {
        "loss": [result.loss],
        "results": result.metrics["results"].tolist(),
        "gradient": gradient_of(model),
    }
    if program.style == "plain":
        scores = run.evaluate(lambda part: {"results": fn(part)["results"]}, [batch])
        assert scores["results"].tolist() == found["results"]
    return found


def all_cases():
    run = samestep.Run(lanes=LANES)
    model = Model()
    run.track(model=model)
    return model.state_dict(), {case: one_case(run, model, Program(*case)) for case in CASES}


@functools.cache
def computed(count, transport):
    return results(count, all_cases, transport=transport)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("kind", KINDS)
def test_results_and_gradients_equal_plain_autograd(style, kind):
    weights, found = computed(1, "alone")[0]
    model = Model()
    model.load_state_dict(weights)
    for case in CASES:
        if case[:2] == (style, kind):
            loss, seen = Program(*case).plain(model)
            loss.backward()
            expected = {
                "loss": [loss.item()],
                "results": torch.cat([flat(each) for each in seen]).tolist(),
                "gradient": gradient_of(model),
            }
            for name, values in expected.items():
                assert found[case][name] == pytest.approx(values, rel=0, abs=1e-10), (case, name)


@pytest.mark.parametrize(("count", "transport"), LAYOUTS[1:])
def test_every_process_of_every_layout_gets_the_same_bits(count, transport):
    _, expected = computed(1, "alone")[0]
    for _, found in computed(count, transport):
        assert [case for case in CASES if found[case] != expected[case]] == []


@pytest.mark.parametrize("kind", KINDS)
def test_the_programs_cover_the_hard_cases(kind):
    programs = [Program(*case) for case in CASES]
    stages = [
        (program, stage)
        for program in programs
        for stage in program.stages
        if stage.kind == kind and len(stage.members) > 1
    ]
    assert any(program.filled == 2 for program, _ in stages), "processes without samples"
    assert any(len(stage.members) < program.filled for program, stage in stages), "groups"
    assert any(None in program.counts for program, _ in stages), "lanes that return None"
    assert any(len(set(stage.used)) == 2 for _, stage in stages), "results that some lanes use"
    assert any(len(set(stage.constant)) == 2 for _, stage in stages), "inputs without a gradient"
