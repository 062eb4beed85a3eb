"""Every torch optimizer works, in every precision, and stays the user's."""

import copy
import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from plain_loop import Comparison, classify, fit, mlp, samples
from processes import results
from torch import nn, optim
from torch.utils.data import TensorDataset

import samestep

CLASSES = {
    name: each
    for name, each in inspect.getmembers(optim, inspect.isclass)
    if issubclass(each, optim.Optimizer) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}


class SignSGD(optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.copy_(parameter.grad.sign() * parameter.grad.abs().mean())
        super().step()


MAKERS = {
    **{name: partial(each, lr=0.02) for name, each in CLASSES.items()},
    "Nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened SGD": partial(optim.SGD, lr=0.01, momentum=0.9, dampening=0.3, maximize=True),
    "unfused SGD": partial(optim.SGD, lr=0.1, momentum=0.9, fused=False),
    "AMSGrad": partial(optim.Adam, lr=0.02, betas=(0.8, 0.5), amsgrad=True, weight_decay=0.1),
    "fused AdamW": partial(optim.AdamW, lr=0.02, fused=True, maximize=True),
    "a tensor for a rate": partial(optim.AdamW, lr=torch.tensor(0.02, dtype=torch.float64)),
    "decaying Adagrad": partial(
        optim.Adagrad, lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.5
    ),
    "centred RMSprop": partial(optim.RMSprop, centered=True, momentum=0.5, foreach=True),
    "averaging ASGD": partial(optim.ASGD, t0=1),
    "a subclass": partial(SignSGD, lr=0.1, momentum=0.5),
}


def tensors_of(optimizer):
    return copy.deepcopy(optimizer.state_dict()["state"])


def both_ways(run, make):
    """Alternates run.step with the user's own step, so the state is cut and joined twice."""
    model, data = mlp(bias=False), samples()
    optimizer = make(model.parameters())
    for _ in range(2):
        found = fit(run, model, optimizer, data=data, clip=0.4)
        run.backward(classify(model), run.split(data.tensors))
        optimizer.step()
        optimizer.zero_grad()
    return found, tensors_of(optimizer)


def sparse(run, make):
    model = nn.Embedding(40, 3, sparse=True).double()
    data = TensorDataset(torch.randint(40, (29, 2)), torch.randint(3, (29,)))

    def loss(part):
        return F.cross_entropy(model(part[0]).sum(1), part[1])

    return fit(run, model, make(model.parameters(), lr=0.1), loss, data)


def rewound(run):
    model, data = mlp(), samples()
    optimizer = optim.Adam(model.parameters(), lr=0.02)
    run.track(model=model, optimizer=optimizer)
    run.backward(classify(model), run.split(data.tensors))
    optimizer.step()
    optimizer.zero_grad()
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    optimizer.param_groups[0]["lr"] = 0.3
    first = copy.deepcopy(fit(run, model, optimizer, data=data))
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    second = copy.deepcopy(fit(run, model, optimizer, data=data))
    optimizer.state.clear()
    return first, second, fit(run, model, optimizer, data=data)


def annotated(run):
    """Scripts and libraries keep values of their own in the optimizer's state."""
    model, data = mlp(), samples()
    optimizer = optim.Adagrad(model.parameters())
    optimizer.state[model[0].weight].update(restarts=2, scale=torch.ones(6))
    fit(run, model, optimizer, data=data)
    run.backward(classify(model), run.split(data.tensors))
    optimizer.step()
    return tensors_of(optimizer)


def hooked(run):
    model, seen = mlp(), []
    optimizer, data = optim.Adam(model.parameters(), lr=0.02), samples()
    fit(run, model, optimizer, data=data)
    with optimizer.register_step_pre_hook(lambda *_: seen.append(model[0].bias.grad.clone())):
        fit(run, model, optimizer, data=data)
    with optimizer.register_step_post_hook(lambda *_: seen.append(model[0].bias.grad.clone())):
        fit(run, model, optimizer, data=data)
    return seen, fit(run, model, optimizer, data=data)


def closure(run):
    model, data = mlp(), samples()
    optimizer = optim.LBFGS(model.parameters(), max_iter=3)
    run.track(model=model, optimizer=optimizer)

    def evaluate():
        optimizer.zero_grad()
        return run.backward(classify(model), run.split(data.tensors)).loss

    optimizer.step(evaluate)
    return dict(model.state_dict())


def in_precision(run, first, second, make):
    model = mlp()
    model[0].to(first)
    model[2].to(second)

    def loss(part):
        hidden = model[0](part[0].to(first)).tanh()
        return F.cross_entropy(model[2](hidden.to(second)).float(), part[1])

    return fit(run, model, make(model.parameters(), lr=0.01), loss, clip=0.5)


def under_autocast(run):
    model = mlp().float()

    def loss(part):
        with torch.autocast("cpu"):
            return F.cross_entropy(model(part[0].float()), part[1])

    return fit(run, model, optim.SGD(model.parameters(), lr=0.1), loss)


MOMENTUM = partial(optim.SGD, momentum=0.9)
EXACT = {
    **{name: partial(both_ways, make=make) for name, make in MAKERS.items()},
    "SparseAdam": partial(sparse, make=optim.SparseAdam),
    "sparse SGD": partial(sparse, make=optim.SGD),
    "sparse Adagrad": partial(sparse, make=optim.Adagrad),
    "load_state_dict and clear in mid-run": rewound,
    "state with further keys": annotated,
    "step hooks": hooked,
    "LBFGS through run.backward": closure,
}
# Each with the tolerance that its precision allows.
ROUNDED = {
    "float32": (
        partial(in_precision, first=torch.float, second=torch.float, make=optim.Adam),
        1e-5,
    ),
    "mixed": (partial(in_precision, first=torch.float, second=torch.double, make=optim.Adam), 1e-5),
    "bf16": (
        partial(in_precision, first=torch.bfloat16, second=torch.bfloat16, make=MOMENTUM),
        0.01,
    ),
    "bf16 AdamW": (
        partial(in_precision, first=torch.bfloat16, second=torch.float, make=optim.AdamW),
        0.02,
    ),
    "float16": (partial(in_precision, first=torch.half, second=torch.float, make=MOMENTUM), 2e-3),
    "autocast": (under_autocast, 0.01),
}


@pytest.fixture(scope="module")
def comparison():
    return Comparison(EXACT | {name: case for name, (case, _) in ROUNDED.items()})


@pytest.mark.parametrize("name", EXACT)
def test_weights_and_state_equal_a_plain_loops(comparison, name):
    comparison.check(name)


@pytest.mark.parametrize("name", ROUNDED)
def test_lower_precisions(comparison, name):
    comparison.check(name, tolerance=ROUNDED[name][1])


def test_autocast_around_a_step_leaves_the_norm_and_the_update_in_float32():
    def script(outside):
        run, model = samestep.Run(lanes=2), mlp().float()

        def loss(part):
            with torch.autocast("cpu"):
                return F.cross_entropy(model(part[0].float()), part[1])

        with torch.autocast("cpu", enabled=outside):
            found = fit(run, model, optim.AdamW(model.parameters()), loss, clip=0.1)
        return found["figures"], samestep.digest(model)

    assert results(2, script, True)[0] == results(1, script, False)[0]


def wide(run):
    model = nn.Sequential(nn.Linear(6, 701), nn.Tanh(), nn.Linear(701, 403)).double()
    return fit(
        run, model, optim.AdamW(model.parameters(), eps=1e-4), clip=0.5
    ), torch.get_num_threads()


def test_two_threads_give_one_result_on_any_process_count():
    found, threads = Comparison({"wide": wide}, threads=2).same_bits("wide")
    single, one = Comparison({"wide": wide}, [(1, "alone")]).same_bits("wide")
    assert (threads, one) == (2, 1)
    torch.testing.assert_close(found, single, rtol=0, atol=1e-10)


def read_state(name):
    with samestep.Run(lanes=3) as run:
        model = mlp(bias=False)
        optimizer = CLASSES[name](model.parameters(), lr=0.01)
        data = samples()
        fit(run, model, optimizer, data=data)
        try:
            alone = tensors_of(optimizer) if run.is_main else None
        except samestep.SamestepError as error:
            alone = str(error)
        fit(run, model, optimizer, data=data)
    return alone, tensors_of(optimizer)


def test_sharded_state_is_refused_to_one_process_and_whole_after_the_run():
    [(alone, whole)] = results(1, read_state, "AdamW")
    assert alone[0]["step"] == 6
    assert alone[1]["exp_avg"].shape == (3, 37)
    several = results(3, read_state, "AdamW")
    assert "`state = optimizer.state_dict()` above the `if`" in several[0][0]
    for _, state in several:
        torch.testing.assert_close(state, whole, rtol=0, atol=0)


def test_the_line_that_the_error_names_gives_a_checkpoint_for_plain_pytorch(tmp_path):
    def script():
        run, model = samestep.Run(lanes=3), mlp()
        optimizer = optim.AdamW(model.parameters())
        for _ in range(2):
            fit(run, model, optimizer)
            state = optimizer.state_dict()
            if run.is_main:
                torch.save(state, tmp_path / f"{run.world_size}.pt")

    for count in (1, 3):
        results(count, script)
    alone, several = (torch.load(tmp_path / f"{count}.pt") for count in (1, 3))
    torch.testing.assert_close(several["state"], alone["state"], rtol=0, atol=0)
    optim.AdamW((model := mlp()).parameters()).load_state_dict(several)
    assert several["state"][0]["exp_avg"].shape == model[0].weight.shape


def test_state_that_is_not_sharded_can_be_read_by_one_process():
    expected = results(1, read_state, "Adafactor")[0]
    torch.testing.assert_close(results(2, read_state, "Adafactor")[0], expected, rtol=0, atol=0)


def test_a_kept_reference_to_the_state_is_never_stale():
    def script():
        run, model = samestep.Run(lanes=2), mlp()
        optimizer = optim.Adam(model.parameters())
        fit(run, model, optimizer)
        state = optimizer.state
        first = int(state[model[0].bias]["step"])
        fit(run, model, optimizer)
        return first, int(state[model[0].bias]["step"])

    assert results(1, script) == [(6, 12)]


def test_each_process_keeps_a_share_of_the_state():
    def script():
        run, model = samestep.Run(lanes=4), nn.Linear(6, 4096).double()
        optimizer = optim.Adam(model.parameters())
        fit(run, model, optimizer)
        return sum(s["exp_avg"].untyped_storage().nbytes() for s in optimizer.state.states.values())

    assert results(4, script) == [7 * 4096 * 8 // 4] * 4


def test_adagrad_that_was_built_before_a_cast_equals_a_plain_one():
    def train():
        run, x = samestep.Run(lanes=3), torch.randn(6, 4).double()
        plain = copy.deepcopy(model := nn.Linear(4, 40))
        ours, theirs = (optim.Adagrad(each.parameters()) for each in (model, plain))
        run.track(model=model.double(), optimizer=ours)
        run.step(lambda part: model(part).sin().mean(), run.split(x), ours)
        plain.double()(x).sin().mean().backward()
        theirs.step()
        torch.testing.assert_close(model.state_dict(), plain.state_dict())

    results(3, train)
