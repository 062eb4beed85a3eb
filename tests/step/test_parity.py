"""Losses and models give what a plain loop gives, and the same bits on 1, 2 and 3 processes."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from plain_loop import Comparison, Plain, classify, fit, mlp, samples
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import samestep


def adamw(model):
    return optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)


def sgd(model):
    return optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def simple(run, **options):
    model = mlp()
    return fit(run, model, sgd(model), **options)


def tokens(run, masked=slice(0), tied=False):
    model = nn.Sequential(nn.Embedding(9, 5), nn.Tanh(), nn.Linear(5, 9)).double()
    if tied:
        model[2].weight = model[0].weight
    inputs, targets = torch.randint(9, (2, 24, 7))
    targets[torch.rand(24, 7) < torch.rand(24, 1)] = -100
    targets[masked] = -100

    def loss(part):
        value = F.cross_entropy(model(part[0]).flatten(0, 1), part[1].flatten())
        return samestep.Mean(value, (part[1] != -100).sum())

    return fit(run, model, sgd(model), loss, TensorDataset(inputs, targets), 12, clip=0.3)


def class_weights(run):
    model, weights = mlp(), torch.tensor([0.1, 1.0, 7.0], dtype=torch.float64)

    def loss(part):
        value = F.cross_entropy(model(part[0]), part[1], weights)
        return samestep.Mean(value, weights[part[1]].sum())

    return fit(run, model, sgd(model), loss)


def a_part_left_out(run):
    model = mlp()

    def loss(part):
        if isinstance(run, Plain):
            return classify(model)([each[3:] for each in part])
        return classify(model)(part) if samestep.lane().index else None

    return fit(run, model, sgd(model), loss, samples(24), 12)


def groups(run):
    model = mlp()
    biases = {"params": [model[2].bias, model[0].bias], "lr": 0.1, "weight_decay": 0.0}
    weights = {"params": [model[0].weight, model[2].weight], "betas": (0.5, 0.9)}
    return fit(run, model, optim.AdamW([biases, weights], lr=0.01), clip=0.2)


def scheduled(run, make):
    model = mlp()
    optimizer = make(model)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
    return fit(run, model, optimizer, after=scheduler.step)


def scheduled_and_masked_at_first(run):
    model = mlp()
    optimizer = sgd(model)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    data = samples()
    run.track(model=model)
    if not isinstance(run, Plain):
        assert run.step(lambda part: None, run.split(data.tensors), optimizer).skipped
        scheduler.step()
    else:
        optimizer.param_groups[0]["lr"] *= 0.7
    return fit(run, model, optimizer, data=data)


def frozen_and_thawed(run):
    model = mlp()
    model[0].requires_grad_(False)
    steps = iter(range(6))

    def after():
        step = next(steps)
        model[0].requires_grad_(step >= 1)
        model[2].bias.requires_grad_(step != 3)

    return fit(run, model, adamw(model), after=after)


def a_group_added(run):
    model = mlp()
    optimizer = adamw(model[2])
    data = samples()
    fit(run, model, optimizer, data=data)
    model.zero_grad()
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.05})
    return fit(run, model, optimizer, data=data)


def unused(run, make):
    """Expert 0 serves all lanes, 1 a single lane of one batch, 2 none and 3 the last batch."""
    model = nn.ModuleList(mlp() for _ in range(4))
    routes = torch.zeros(29, dtype=torch.long)
    routes[15], routes[22:] = 1, 3

    def loss(part):
        logits = torch.stack([model[e](x) for x, e in zip(part[0], part[2], strict=True)])
        return F.cross_entropy(logits, part[1])

    return fit(run, model, make(model), loss, TensorDataset(*samples().tensors, routes))


def odd_parameters(run):
    model = mlp()
    model[0].scale = nn.Parameter(torch.tensor(1.5, dtype=torch.float64))
    model[0].empty = nn.Parameter(torch.zeros(0, 3, dtype=torch.float64))
    model[0].weight = nn.Parameter(model[0].weight.detach().T.contiguous().T)

    def loss(part):
        return classify(model)(part) * model[0].scale + model[0].empty.sum()

    return fit(run, model, adamw(model), loss)


def strided_parameter(run):
    model = mlp()
    model[0].weight = nn.Parameter(torch.randn(37, 12, dtype=torch.float64)[:, ::2])
    return fit(run, model, adamw(model))


def shared_memory_between_parameters(run):
    model = nn.Sequential(nn.Linear(6, 37), nn.Tanh(), nn.Linear(37, 6)).double()
    model[2].weight.data = model[0].weight.data.T
    return fit(run, model, adamw(model))


def scripted(run):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated, and still about.
        model = torch.jit.script(mlp())
    found = fit(run, model, adamw(model))
    if not isinstance(run, Plain):
        mode = run.evaluate(lambda part: {"training": model.training}, run.loader(samples(), 9))
        assert (mode, model.training) == ({"training": 0}, True)
    return found


def one_number(run):
    model = nn.Linear(1, 1, bias=False).double()
    return fit(run, model, adamw(model), lambda part: (model(part[0][:, :1]) - 1).square().mean())


def complex_weights(run):
    model = nn.Linear(6, 3, dtype=torch.complex128)

    def loss(part):
        return F.cross_entropy(model(part[0] * (1 + 2j)).abs(), part[1])

    return fit(run, model, adamw(model), loss, clip=0.1)


def channels_last(run):
    model = nn.Sequential(nn.Conv2d(3, 7, 3), nn.Tanh(), nn.Conv2d(7, 3, 2), nn.Flatten()).double()
    model.to(memory_format=torch.channels_last)
    data = TensorDataset(torch.randn(29, 3, 4, 4, dtype=torch.float64), torch.randint(3, (29,)))
    optimizer = adamw(model)
    fit(run, model, optimizer, data=data)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    model.to(memory_format=torch.contiguous_format)
    return fit(run, model, optimizer, data=data)


def several_segments_a_lane(run):
    model = nn.Sequential(nn.Linear(6, 601), nn.Tanh(), nn.Linear(601, 503)).double()
    return fit(run, model, sgd(model), clip=0.5)


def edited_between_steps(run):
    model = mlp()

    def after():
        model[0].weight.detach().clamp_(-0.2, 0.2)
        model[2].weight.data = model[2].weight.data * 0.9

    return fit(run, model, adamw(model), after=after)


def recomputed(run, reentrant):
    model = mlp()

    def loss(part):
        logits = checkpoint(model[1:], model[0](part[0]), use_reentrant=reentrant)
        return F.cross_entropy(logits, part[1])

    return fit(run, model, sgd(model), loss)


def accumulated(run):
    model = mlp()
    optimizer, loader = adamw(model), run.loader(samples(50), 9)
    run.track(model=model, optimizer=optimizer)
    for number, batch in enumerate(loader):
        run.backward(classify(model), batch)
        if number in (1, 3):
            model[0].weight.grad.mul_(3)
            optimizer.step()
            optimizer.zero_grad(set_to_none=number == 1)
    return {name: [each.detach(), each.grad] for name, each in model.named_parameters()}


def two_optimizers_on_one_batch(run):
    model = mlp()
    first, second = sgd(model[0]), adamw(model[2])
    run.track(model=model)
    for batch in run.loader(samples(), 11):
        run.step(classify(model), batch, first)
        run.step(lambda part: model(part[0]).square().mean(), batch, second)
    return dict(model.state_dict())


def split_batches(run):
    model = mlp()
    optimizer = sgd(model)
    run.track(model=model, optimizer=optimizer)
    for inputs, labels in [samples(size).tensors for size in (10, 1, 6)]:
        batch = run.split({"x": inputs, "y": labels})
        run.step(lambda part: classify(model)([part["x"], part["y"]]), batch, optimizer)
    return dict(model.state_dict())


CASES = {
    "a short last batch": simple,
    "batches smaller than the lane count": partial(simple, batch_size=2),
    "clipping": partial(simple, clip=0.05),
    "clipping that never bites": partial(simple, clip=1e3),
    "token weights": tokens,
    "a fully masked lane": partial(tokens, masked=slice(3, 6)),
    "tied weights": partial(tokens, tied=True),
    "class weights": class_weights,
    "a part left out": a_part_left_out,
    "parameter groups": groups,
    "scheduled SGD": partial(scheduled, make=sgd),
    "scheduled AdamW": partial(scheduled, make=adamw),
    "a scheduler after a skipped first step": scheduled_and_masked_at_first,
    "frozen and thawed": frozen_and_thawed,
    "a group added": a_group_added,
    "unused under SGD": partial(unused, make=sgd),
    "unused under AdamW": partial(unused, make=adamw),
    "scalar, empty and transposed parameters": odd_parameters,
    "a strided parameter": strided_parameter,
    "parameters that share memory": shared_memory_between_parameters,
    "fewer weights than processes": one_number,
    "complex weights": complex_weights,
    "channels_last": channels_last,
    "several segments a lane": several_segments_a_lane,
    "edited between steps": edited_between_steps,
    "checkpointed, reentrant": partial(recomputed, reentrant=True),
    "checkpointed": partial(recomputed, reentrant=False),
    "backward accumulates": accumulated,
    "two optimizers on one batch": two_optimizers_on_one_batch,
    "split batches": split_batches,
}


@pytest.fixture(scope="module")
def comparison():
    return Comparison(CASES)


@pytest.mark.parametrize("name", CASES)
def test_equals_a_plain_loop(comparison, name):
    comparison.check(name)


@pytest.mark.parametrize(("lanes", "counts"), [(1, [1]), (5, [1, 2, 3, 4, 5]), (11, [1, 3])])
def test_any_process_count_up_to_the_lanes(lanes, counts):
    cases = {name: CASES[name] for name in ("unused under AdamW", "a fully masked lane")}
    comparison = Comparison(cases, [(count, "auto") for count in counts], lanes=lanes)
    for name in cases:
        comparison.check(name)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has dropped TorchScript")
def test_a_torchscript_model():
    Comparison({"scripted": scripted}, [(1, "alone"), (2, "shared")]).check("scripted")
