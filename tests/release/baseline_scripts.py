"""The released scripts, and more for what the interface has gained up to the baseline."""

import os
from functools import partial
from types import SimpleNamespace

import released_scripts as released
import torch
import torch.nn.functional as F
from released_scripts import fit, hooked, language_model, wide
from torch import nn, optim
from torch.utils.data import TensorDataset

import samestep

SCRIPTS = dict(released.SCRIPTS)
script = partial(released.script, scripts=SCRIPTS)


def play_all(folder, names, stop_at=None):
    """With digests in place of weights. Only the main process is sure to have read every row."""
    found = {name: released.play(name, folder / name, stop_at, SCRIPTS) for name in names}
    for outcome in filter(None, found.values()):
        outcome["weights"] = samestep.digest(outcome["weights"])
        outcome["rows"] = outcome["rows"].splitlines() if os.environ["RANK"] == "0" else None
    return found


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(12), nn.Linear(12, 37), nn.Linear(37, 12)

    def forward(self, x):
        return x + F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.1, self.training)


def blocks():
    return nn.Sequential(nn.Linear(6, 12), nn.Sequential(Block(), Block()), nn.Linear(12, 3))


def adamw(model):
    return [optim.AdamW(model.parameters(), 0.01)]


def three_optimizers(model):
    first, middle, last = (each.parameters() for each in model)
    return [optim.SGD(first, 0.1, 0.9), optim.AdamW(middle, 0.01), optim.RMSprop(last, 0.01)]


def muon(model):
    matrices = [each for each in model.parameters() if each.dim() == 2]
    others = [each for each in model.parameters() if each.dim() != 2]
    return [optim.Muon(matrices, 0.02), optim.Adam(others, 0.01)]


def hooks_that_edit(model):
    optimizer = optim.AdamW(model.parameters(), 0.01)

    def center_gradients(*_):
        for each in model.parameters():
            each.grad -= each.grad.mean()

    def clamp_weights(*_):
        for each in model.parameters():
            each.detach().clamp_(-0.3, 0.3)

    optimizer.register_step_pre_hook(center_gradients)
    optimizer.register_step_post_hook(clamp_weights)
    return [optimizer]


def set_up(run, optimize=adamw, shard=False):
    """An epoch's last batch has 4 samples, so with more lanes than that some are empty."""
    model = run.shard(blocks(), Block) if shard else blocks()
    optimizers = optimize(model)
    train = run.loader(TensorDataset(torch.randn(52, 6), torch.randint(3, (52,))), 16, shuffle=True)
    test = run.loader(TensorDataset(torch.randn(19, 6), torch.randint(3, (19,))), 8)
    run.track(model=model, train=train, **{f"optimizer{i}": e for i, e in enumerate(optimizers)})
    return model, optimizers, train, test


def scores(model, x, y):
    logits = model(x).float()
    return {
        "loss": F.cross_entropy(logits, y),
        "right": logits.argmax(1) == y,
        "samples": samestep.Sum(len(y)),
        "largest": samestep.Max(logits.detach().max()),
    }


def stepping(run, log, **options):
    model, optimizers, train, test = set_up(run, **options)
    for _ in run.epochs(2):
        for batch in train:
            result = run.step(lambda part: scores(model, *part), batch, optimizers, clip=0.5)
            run.log({"norm": result.grad_norm, **result.metrics}, show=False)
            log(result)
        run.log(run.evaluate(lambda part: scores(model, *part), test), show=False)
    return model


def by_backward(run, log, **options):
    """It accumulates two batches, so a stop after step 5 has to save gradients."""
    model, [optimizer], train, _ = set_up(run, **options)

    def loss(part):
        return samestep.Sum(F.cross_entropy(model(part[0]), part[1], reduction="none"))

    for _ in run.epochs(2):
        for batch in train:
            log(run.backward(loss, batch))
            if run.steps % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    return model


def in_parts(run, log, is_scaled=False):
    """The figures of an epoch are pending when it stops. The scaler's first scale is too large."""
    model, [optimizer], train, test = set_up(run)
    scaler = torch.amp.GradScaler("cpu", 2.0**19, growth_interval=3, enabled=is_scaled)
    run.track(scaler=scaler)
    for _ in run.epochs(2):
        model.train()
        for batch in train:
            for x, y in run.parts(batch):
                with torch.autocast("cpu", torch.half, enabled=is_scaled):
                    figures = scores(model, x, y)
                scaler.scale(figures.pop("loss")).backward()
                run.record(figures)
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.log({"scale": scaler.get_scale()}, show=False)
            log(SimpleNamespace(loss=norm.item()))
        run.log(run.figures(), show=False)
        model.eval()
        with torch.no_grad():
            for batch in test:
                for x, y in run.parts(batch):
                    run.record(scores(model, x, y))
        run.log(run.figures(), show=False)
    return model


script("five lanes", lanes=5)(stepping)
script("seven lanes on many buckets", lanes=7)(partial(fit, model=wide, clip=0.1))
script("a stream on three lanes", lanes=3)(partial(language_model, tokens=116))
script("three optimizers", lanes=7)(partial(stepping, optimize=three_optimizers))
script("Muon", lanes=5)(partial(stepping, optimize=muon))
script("hooks that edit", lanes=3)(partial(stepping, optimize=hooks_that_edit))
script("a clipped step hook", lanes=5)(partial(fit, optimizer=hooked, clip=0.1))
script("backward of a Sum", lanes=7)(by_backward)
script("backward in fp16", lanes=3, precision="fp16")(by_backward)
script("parts")(in_parts)
script("parts on five lanes", lanes=5)(in_parts)
script("parts with a GradScaler", lanes=3)(partial(in_parts, is_scaled=True))
script("sharded AdamW")(partial(stepping, shard=True))
script("sharded AdamW on seven lanes", lanes=7)(partial(stepping, shard=True))
script("sharded Muon", lanes=5)(partial(stepping, optimize=muon, shard=True))
script("sharded in bf16", lanes=3, precision="bf16")(partial(stepping, shard=True))
script("sharded in fp16", precision="fp16")(partial(stepping, shard=True))
script("compressed", compress="bf16")(stepping)
script("compressed on seven lanes", lanes=7, compress="bf16")(stepping)
script("compressed backward", lanes=3, compress="bf16")(by_backward)
script("compressed and sharded", lanes=5, compress="bf16")(partial(stepping, shard=True))
