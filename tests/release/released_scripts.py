"""A spread of scripts in the released interface. Each trains 8 steps and returns its model."""

import os
import signal
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import samestep

# By name: the script, Run's arguments, and why its rounding has changed since the release.
SCRIPTS = {}


def script(name=None, rounding=None, scripts=SCRIPTS, **options):
    def register(function):
        scripts[name or function.__name__] = function, {"lanes": 4, **options}, rounding
        return function

    return register


def play(name, folder, stop_at=None, scripts=SCRIPTS):
    """What the script gave, or None if it saved and stopped after `stop_at`."""
    function, options, _ = scripts[name]
    steps = []
    try:
        with samestep.Run(folder, threads=1, progress=False, **options) as run:

            def log(result):
                steps.append(run.steps)
                run.log({"loss": result.loss}, show=False)
                if run.steps + 1 == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)

            weights = dict(function(run, log).state_dict())
    except SystemExit as stop:
        assert stop.code == 75
        return None
    rows = (folder / "metrics.jsonl").read_text()
    return {"weights": weights, "rows": rows, "steps": steps, "transport": run.transport}


def mlp(width=33):
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, 3))


def fit(run, log, model=mlp, optimizer=optim.AdamW, forward=None, clip=None, samples=64):
    model = model()
    optimizer = optimizer(model.parameters(), lr=0.01)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    data = TensorDataset(torch.randn(samples, 6), torch.randint(3, (samples,)))
    loader = run.loader(data, 16, shuffle=True)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler, train=loader)

    def loss(part):
        x = part[0].to(next(model.parameters()).dtype)
        return F.cross_entropy((forward(model, x) if forward else model(x)).float(), part[1])

    for _ in run.epochs(2):
        for batch in loader:
            log(run.step(loss, batch, optimizer, clip=clip))
        scheduler.step()
        run.log(run.evaluate(lambda part: {"test": loss(part)}, loader), show=False)
    return model


def wide():
    return nn.Sequential(nn.Linear(6, 700), nn.Tanh(), nn.Linear(700, 900), nn.Linear(900, 3))


def normalised(norm):
    return nn.Sequential(nn.Linear(6, 9), norm(9), nn.ReLU(), nn.Linear(9, 3))


def experts():
    return nn.ModuleList(mlp() for _ in range(3))


def routed(model, x):
    return model[samestep.lane().index % 2](x)


def recomputed(model, x):
    return checkpoint(model[1:], model[0](x), use_reentrant=True)


def shared():
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 3))


def recomputed_twice(model, x):
    x = model[0](x)
    for _ in range(2):
        x = checkpoint(model[0], x.tanh(), use_reentrant=True)
    return model[1](x)


def hooked(parameters, lr):
    optimizer = optim.AdamW(parameters, lr)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


class Subclass(optim.SGD):
    pass


script("AdamW with dropout")(fit)
script("clipped, on many buckets")(partial(fit, model=wide, clip=0.1))
script("SGD with momentum", lanes=8)(partial(fit, optimizer=partial(optim.SGD, momentum=0.9)))
script("RMSprop, which isn't fused")(partial(fit, model=wide, optimizer=optim.RMSprop))
script("Adafactor, which isn't sharded")(partial(fit, optimizer=optim.Adafactor))
script("a short last batch")(partial(fit, samples=58))
script("float64")(partial(fit, model=lambda: mlp().double(), clip=0.1))
script("batch norm")(partial(fit, model=partial(normalised, nn.BatchNorm1d)))
script("SyncBatchNorm")(partial(fit, model=partial(normalised, samestep.nn.SyncBatchNorm)))
script("unused parameters")(partial(fit, model=experts, forward=routed))
script("a reentrant checkpoint")(partial(fit, forward=recomputed))
script("bf16 autocast", precision="bf16")(fit)
script("one lane", lanes=1)(fit)
script("fp16 autocast", precision="fp16")(fit)
script("three lanes", "the seed", lanes=3)(fit)
script("a clipped subclass", "one norm")(partial(fit, model=wide, optimizer=Subclass, clip=0.1))
script("a step hook", "one kernel")(partial(fit, optimizer=hooked))
script("bf16 weights", "wide sums")(
    partial(fit, model=lambda: mlp().bfloat16(), optimizer=optim.SGD)
)
script("shared in checkpoints", "repeats")(partial(fit, model=shared, forward=recomputed_twice))


@script()
def accumulation(run, log):
    model = mlp()
    optimizer = optim.Adam(model.parameters())
    run.track(model=model, optimizer=optimizer)
    for step in run.range(8):
        log(run.backward(lambda x: model(x).square().mean(), run.split(torch.randn(12, 6))))
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model


@script()
def sparse_gradients(run, log):
    model = nn.Embedding(20, 3, sparse=True)
    optimizer = optim.SparseAdam(model.parameters())
    run.track(model=model, optimizer=optimizer)
    for _ in run.range(8):
        batch = run.split(torch.randint(20, (8, 2)))
        log(run.step(lambda x: model(x).square().mean(), batch, optimizer))
    return model


def language_model(run, log, tokens):
    model = nn.ModuleList([nn.Embedding(9, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 9)])
    optimizer = optim.AdamW(model.parameters())
    text, hidden = run.stream(torch.randint(9, (tokens,)), rows=8, block=4), run.carry()
    run.track(model=model, optimizer=optimizer, text=text)

    def loss(part):
        states, hidden.value = model[1](model[0](part[0]), hidden.value)
        value = F.cross_entropy(model[2](states).flatten(0, 1), part[1].flatten())
        return samestep.Mean(value, (part[1] >= 0).sum())

    for _ in run.epochs(2):
        for batch in text:
            log(run.step(loss, batch, optimizer, clip=1.0))
    return model


script("a stream with carried state")(partial(language_model, tokens=129))
script("uneven token counts", "the seed")(partial(language_model, tokens=116))
