"""bf16, fp16 with its loss scale, and torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from loop_checks import classifier, fork_jobs_from_here, one_result, points, stop
from processes import failure, results
from torch import nn

import samestep
from samestep.engine.precision import Precision


def mixed(out, precision):
    run = samestep.Run(out, lanes=4, precision=precision)
    loader = run.loader(points(), 10, shuffle=True)
    run.track(loader=loader)
    model, optimizer, loss = classifier(run)

    def checked(part):
        assert model(part[0]).dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        # Only the last lane's gradient is too large for the first scales.
        return {"loss": loss(part) * (64 if samestep.lane().index == 3 else 1)}

    for _ in run.epochs(3):
        for batch in loader:
            before = samestep.digest(model)
            skipped = run.step(checked, batch, optimizer).skipped
            assert skipped == (samestep.digest(model) == before)
            run.state.setdefault("skipped", []).append(skipped)
    assert model[0].weight.dtype == torch.float32
    assert run.gather(run.state["skipped"]) == [run.state["skipped"]] * run.world_size
    return samestep.digest(model), run.state["skipped"], run.evaluate(checked, loader)


def test_bf16_has_one_digest_and_skips_nothing(tmp_path):
    assert not any(one_result(tmp_path, mixed, "bf16", stops=[5])[1])


def test_fp16_skips_the_same_steps_everywhere_and_keeps_its_scale_across_a_stop(tmp_path):
    skipped = one_result(tmp_path, mixed, "fp16", stops=[2, 5])[1]
    assert all(skipped[:3]) and skipped.count(False) >= 4


def gradient(precision, lanes, factor):
    """That of the first step which isn't skipped, for a loss that autocast leaves in 16 bits."""
    run = samestep.Run(lanes=lanes, precision=precision)
    model = nn.Linear(6, 1)
    run.track(model=model)
    batch = run.split(points().tensors[0] + 1)
    while run.backward(lambda part: model(part).mean() * factor, batch).skipped:
        assert model.weight.grad is None
    return model.weight.grad / factor


@pytest.mark.parametrize(
    ("precision", "lanes", "factor"), [("fp16", 1, 1.0), ("fp16", 3, 1e-7), ("bf16", 3, 1.0)]
)
def test_the_gradient_is_unscaled_and_a_tiny_one_survives(precision, lanes, factor):
    (found,) = results(1, gradient, precision, lanes, factor)
    torch.testing.assert_close(found[0], points().tensors[0].mean(0) + 1, rtol=0.02, atol=0)


def test_the_scale_grows_after_2000_good_steps_and_is_not_blamed_for_ever():
    precision = Precision("fp16", torch.device("cpu"))

    def update(applies, overflowed):
        absorbed, scale = precision.after(applies, overflowed)
        precision.adopt(scale)
        return absorbed

    assert not any(update(True, False) for _ in range(1999))
    assert precision.scale == 2**16
    update(True, False)
    assert precision.scale == 2**17
    assert [update(True, True) for _ in range(34)] == [True] * 33 + [False]


def test_an_unknown_precision_is_refused():
    assert "'bf16' or 'fp16', not 'half'" in failure(1, lambda: samestep.Run(precision="half"))


def changed(out, precision):
    run = samestep.Run(out, lanes=2, precision=precision, on_change="continue")
    _, optimizer, loss = classifier(run)
    for _ in run.range(4):
        run.step(loss, run.split(points().tensors), optimizer)
    return run.steps


def test_a_run_can_go_on_in_another_precision(tmp_path):
    stop(1, 1, changed, tmp_path, "fp32")
    stop(1, 1, changed, tmp_path, "fp16")
    assert results(1, changed, tmp_path, "bf16") == [4]


def backend(graph, inputs):
    """A real compiler's kernels depend on whether a shape is dynamic. This one makes that show."""
    factor = 2.0 if any(isinstance(each, torch.SymInt) for each in inputs) else 1.5
    return lambda *arguments: [factor * each for each in graph(*arguments)]


def compiled(out, sizes, gathers):
    run = samestep.Run(out, lanes=3)
    plain = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))
    model = torch.compile(plain, backend=backend)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = run.loader(points(), batch_sampler=[range(size) for size in sizes])
    run.track(model=model, optimizer=optimizer, loader=loader)

    def loss(part):
        # After a collective, the other lanes of a process run on threads of their own.
        inputs = part[0] - samestep.all_gather(part[0]).mean() if gathers else part[0]
        return F.cross_entropy(model(inputs), part[1])

    for _ in run.epochs(1):
        for batch in loader:
            run.step(loss, batch, optimizer)
    inputs = points().tensors[0]
    return samestep.digest(plain), torch.equal(model.eval()(inputs), 1.5 * plain(inputs))


def after_warming_up(folder, sizes, gathers):
    # The first compile imports much of torch.
    torch.compile(nn.Linear(2, 2), backend=backend)(torch.ones(2))
    torch.compiler.reset()
    fork_jobs_from_here()
    return one_result(folder, compiled, sizes, gathers, stops=[1])


@pytest.mark.parametrize(
    ("sizes", "gathers"),
    [([16, 8, 16], True), ([7, 13, 19, 25, 31], False)],
    ids=["on lanes' threads", "more shapes than torch compiles by default"],
)
def test_a_compiled_model_has_one_digest_whatever_shapes_came_first(tmp_path, sizes, gathers):
    assert results(1, after_warming_up, tmp_path, sizes, gathers)[0][1]
