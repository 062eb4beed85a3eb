"""Seeded scripts that keep state in each rank, for either front and for its stock form on ranks.

The suite runs a few. To run more: `GENERATED=40 pytest tests/fronts -k generated`.
"""

import os
import random
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from rank_layers import LAYERS, Stack
from torch import nn

import samestep

LANES, SIZE = 3, 2
ROWS = torch.randn(4 * LANES * SIZE, 4, generator=torch.Generator().manual_seed(0)).double()
last_mean = 0.0

# A habit gets the object whose method computes the loss. It gives a term of that loss.


def a_counter(owner):
    owner.calls = 0

    def term(self, x):
        self.calls += 1
        return x.mean() * min(1, self.calls / 5)

    return term


def a_running_mean(owner):
    owner.mean = None

    def term(self, x):
        mean = x.detach().mean(0)
        self.mean = mean if self.mean is None else 0.5 * self.mean + 0.5 * mean
        return (x * self.mean).mean()

    return term


def cached_targets(owner):
    owner.targets = {}

    def term(self, x):
        if "cpu" not in self.targets:
            targets = torch.arange(SIZE) + SIZE * dist.get_rank()
            self.targets["cpu"] = targets
        return (x.mean(1) * self.targets["cpu"]).mean()

    return term


def made_on_first_use(_):
    def term(self, x):
        if not hasattr(self, "first"):
            self.first = x.detach().clone()
        return (x * self.first).mean()

    return term


def a_window(owner):
    owner.window = deque(maxlen=3)

    def term(self, x):
        self.window.append(x.mean().item())
        return x.mean() * sum(self.window)

    return term


def a_history(owner):
    owner.history = []

    def term(self, x):
        self.history.append(x.mean().item())
        return x.mean() * sum(self.history[-2:])

    return term


def a_helper(owner):
    owner.helper = SimpleNamespace(best=-1.0, tensor=torch.zeros(4).double())

    def term(self, x):
        self.helper.best = max(self.helper.best, x.max().item())
        self.helper.tensor.lerp_(x.detach()[0], 0.5)
        return (x * self.helper.tensor).mean() * self.helper.best

    return term


class Centre(nn.Module):
    centre, calls = 0.0, 0

    def forward(self, x):
        self.centre, self.calls = 0.5 * self.centre + x.detach().mean(0), self.calls + 1
        return (x - self.centre).square().mean() / self.calls


def a_loss_module(owner):
    owner.criterion = Centre()
    return lambda self, x: self.criterion(x)


def a_loss_module_in_a_closure(_):
    criterion = Centre()
    return lambda _, x: criterion(x)


def a_generator_in_a_closure(_):
    generator = np.random.default_rng(0)
    return lambda _, x: x.mean() * generator.random(1 + dist.get_rank()).sum()


def a_generator(owner):
    owner.generator = torch.Generator().manual_seed(1)
    return lambda self, x: x.mean() * torch.rand(1 + dist.get_rank(), generator=self.generator)[-1]


def a_baseline_in_a_closure(_):
    baseline = 0.0

    def term(_, x):
        nonlocal baseline
        baseline = 0.5 * baseline + x.mean().item()
        return x.mean() * baseline

    return term


def a_global(_):
    global last_mean
    last_mean = 0.0

    def term(_, x):
        global last_mean
        value, last_mean = x.mean() * last_mean, x.mean().item()
        return value

    return term


def a_sum_of_samples(owner):
    owner.positive = 0

    def term(self, x):
        self.positive += int((x > 0).sum())
        return x.mean() / (1 + self.positive)

    return term


HABITS = [a_counter, a_running_mean, cached_targets, made_on_first_use, a_window, a_history]
HABITS += [a_helper, a_loss_module, a_loss_module_in_a_closure, a_generator_in_a_closure]
HABITS += [a_generator, a_baseline_in_a_closure, a_global, a_sum_of_samples]


@dataclass(frozen=True)
class Program:
    layers: tuple[str, ...]
    habits: tuple[str, ...]
    accumulation: int
    resumes_at: int

    def terms(self, owner):
        return [globals()[each](owner) for each in self.habits]


# Each of these has shown a fault.
KEPT = [
    Program(("ReplacedBuffers", "Differentiable"), ("cached_targets", "made_on_first_use"), 2, 1),
    Program(("RegisteredInForward", "Resized"), ("a_global", "a_generator_in_a_closure"), 1, 3),
    Program(("OwnStatistics", "ResetsThatLaneZeroHides"), ("a_window", "a_loss_module"), 1, 2),
]


def programs():
    found = KEPT[:]
    for seed in range(int(os.environ.get("GENERATED", 0))):
        draw = random.Random(seed)
        layers = draw.choices(list(LAYERS), k=draw.randint(1, 3))
        habits = [each.__name__ for each in draw.sample(HABITS, draw.randint(1, 3))]
        found.append(Program((*layers,), (*habits,), draw.choice([1, 1, 2]), draw.randint(1, 3)))
    return found


def check(number, alone, several):
    if isinstance(ours := alone["generated", number], str):
        assert "GENERATED" in os.environ and "--ranks" in ours, ours
        pytest.skip(ours)
    torch.testing.assert_close(ours, several[2]["on ranks", number], rtol=0, atol=1e-10)
    others = [each["generated", number] for each in several]
    others += [each["generated, resumed", number] for each in several[:2]]
    assert {samestep.digest(each) for each in others} == {samestep.digest(ours)}


def with_trainer(program, folder, is_stock, resumes):
    import transformers as hf

    import samestep.hf

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = Stack(program.layers).build()

        def forward(self, x):
            return self.stack(x)

    class Own(hf.Trainer if is_stock else samestep.hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            y = model(inputs["x"])
            return (y - inputs["x"].flip(1)).square().mean() + sum(e(self, y) for e in terms)

    class Between(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            Stack.between(model.stack, state.global_step - 1)
            control.should_save = state.global_step == program.resumes_at and not is_stock

    arguments = {"per_device_train_batch_size": SIZE, "num_train_epochs": 2, "use_cpu": True}
    arguments |= {"gradient_accumulation_steps": program.accumulation, "disable_tqdm": True}
    arguments |= {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0}
    arguments |= {"ddp_find_unused_parameters": False}
    args = hf.TrainingArguments(str(folder), save_strategy="no", **arguments)
    hf.set_seed(0)
    options = {"train_dataset": [{"x": x} for x in ROWS], "callbacks": [Between]}
    trainer = Own(_built(Net), args, **options, **{} if is_stock else {"lanes": LANES})
    terms = program.terms(trainer)
    trainer.train(str(folder / f"checkpoint-{program.resumes_at}") if resumes else None)
    return trainer.model


def _built(kind):
    """Some layers ask for the world's size when they are made."""
    with mock.patch.object(dist, "get_world_size", lambda: LANES):
        return kind()


def with_lightning(program, folder, is_stock, resumes):
    import lightning as L
    from lightning_data import trainer_with

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.stack = Stack(program.layers).build()

        def training_step(self, x):
            y = self.stack(x)
            return (y - x.flip(1)).square().mean() + sum(each(self, y) for each in terms)

        def on_train_batch_end(self, *_):
            Stack.between(self.stack, self.global_step - 1)

        def configure_optimizers(self):
            return torch.optim.SGD([e for e in self.parameters() if e.requires_grad], 0.05, 0.9)

    every = {"every_n_train_steps": program.resumes_at, "save_top_k": -1}
    savers = [L.pytorch.callbacks.ModelCheckpoint(folder, "{step}", **every)]
    options = {"strategy": "ddp", "devices": LANES} if is_stock else {}
    savers *= not (is_stock or resumes)
    trainer = trainer_with(*savers, accumulate_grad_batches=program.accumulation, **options)
    terms = program.terms(module := _built(Module))
    path = folder / f"step={program.resumes_at}.ckpt" if resumes else None
    trainer.fit(module, torch.utils.data.DataLoader(ROWS, SIZE), ckpt_path=path)
    return module


def outcomes(front, folder, count=1):
    """On `count` processes. Two also resume, and three are also the stock form's ranks."""

    def outcome(number, program, is_stock=False, resumes=False):
        own = folder / f"generated {number} on {1 if resumes else count}{' ranks' * is_stock}"
        try:
            with mock.patch.dict(os.environ):  # stock Lightning takes the world's size out
                model = front(program, own, is_stock, resumes)
        except samestep.SamestepError as error:
            return str(error)
        tensors = *model.named_parameters(), *model.named_buffers()
        return {name: each.detach().clone() for name, each in tensors}

    for number, program in enumerate(programs() if count == LANES else ()):
        yield ("on ranks", number), outcome(number, program, is_stock=True)
    for number, program in enumerate(programs()):
        yield ("generated", number), outcome(number, program)
        if count == 2:
            yield ("generated, resumed", number), outcome(number, program, resumes=True)
