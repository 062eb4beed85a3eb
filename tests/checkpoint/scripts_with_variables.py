"""Scripts that give no thought to resuming. Each returns its variables at the end."""

import collections
import copy
import dataclasses
import datetime
import enum
import functools
import io
import itertools
import logging
import random
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from tqdm import tqdm

import samestep

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def batches(s, count=3):
    train = s.loader(count)
    s.track()
    return train


class Meter:
    def __init__(self):
        self.total, self.count, self.recent = 0.0, 0, collections.deque(maxlen=2)

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1
        self.recent.append(value)


@script
def sums_and_a_best_score(s):
    train, best, history, seen = batches(s), float("inf"), [], 0
    for epoch in s.run.epochs(3):
        total, seen = 0.0, seen + 100
        for batch in train:
            total += s.step(batch).loss
            seen += batch.size
        score = s.evaluate()
        if score < best:
            best, best_epoch = score, epoch
        history.append({"loss": total / len(train), "pair": (epoch, score)})
    return best, best_epoch, history, seen, total


@script
def an_epoch_in_a_function(s):
    train, figures = batches(s), collections.defaultdict(list)

    def one_epoch(is_main, rank):
        meters = collections.defaultdict(Meter)
        for batch in train:
            meters["loss"].add(s.step(batch).loss)
            assert (is_main, rank) == (s.run.is_main, s.run.rank)
        return meters["loss"]

    for _ in s.run.epochs(2):
        meter = one_epoch(s.run.is_main, s.run.rank)
        figures["loss"].append((meter.total / meter.count, [*meter.recent]))
    return dict(figures)


@script
def closures_and_classes(s):
    class Counts:
        steps = 0

    def counter():
        count = 0

        def more():
            nonlocal count
            count += 1
            return count

        return more

    more, train, weight = counter(), batches(s), 1.0
    loss = lambda part: weight * s.loss(part)  # noqa: E731
    for _ in s.run.epochs(2):
        for batch in train:
            s.step(batch, loss)
            weight, Counts.steps = 1 / more(), Counts.steps + 1
    return weight, Counts.steps, more()


@script
def generators_of_its_own(s):
    s.track()
    first, second, third = torch.Generator(), np.random.default_rng(1), random.Random(2)
    order, counts = np.arange(9), np.zeros(3)
    for step in s.run.range(6):
        second.shuffle(order)
        inputs = torch.randn(9, 6, generator=first)[order] * third.random()
        s.step(s.run.split((inputs, torch.arange(9) % 3)))
        counts[step % 3] += 1
    return order.tolist(), counts.tolist()


class Shadows:
    def __init__(self, model):
        self.shadows = [each.detach().clone() for each in model.parameters()]

    def update(self, model):
        for shadow, parameter in zip(self.shadows, model.parameters(), strict=True):
            shadow.data.lerp_(parameter.data, 0.1)


@script
def nobody_tracked_these(s):
    train, average, shadows = s.loader(3), swa_utils.AveragedModel(s.model), Shadows(s.model)
    bank = torch.zeros(100, 100)
    s.optimizer = optimizer = torch.optim.AdamW(s.model.parameters(), lr=0.05)
    warm_up = lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 3)
    decay = lr_scheduler.CosineAnnealingLR(optimizer, 9)
    scheduler = lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [2])
    s.run.track(model=s.model)
    for _ in s.run.epochs(2):
        for batch in train:
            bank.data[s.run.steps * 7, 3] = s.step(batch).loss
            scheduler.step()
            average.update_parameters(s.model)
            shadows.update(s.model)
    return samestep.digest(average), shadows.shadows[0].tolist(), bank.sum().item()


@script
def copies_of_the_best(s):
    train, best_model, best_weights, view = batches(s, 2), None, None, None
    for epoch in s.run.epochs(3, name="first"):
        for batch in train:
            s.step(batch)
        if epoch == 0:
            best_model = copy.deepcopy(s.model).eval()
            best_weights, view = copy.deepcopy(s.model.state_dict()), s.model.state_dict()
    s.model.load_state_dict(best_weights)
    reference, before = copy.deepcopy(s.model).eval(), s.run.steps
    for _ in s.run.epochs(2, name="second"):
        for batch in train:
            s.step(
                batch, lambda part: s.loss(part) + (s.model(part[0]) * reference(part[0])).mean()
            )
    outputs = best_model(torch.ones(2, 6)).tolist()
    return outputs, samestep.digest(best_weights), samestep.digest(view), before


class Phase(enum.Enum):
    WARM, HOT = 1, 2


@dataclasses.dataclass(slots=True)
class Settings:
    phase: Phase = Phase.WARM
    tags: frozenset = frozenset()


@script
def choices_made_on_the_way(s):
    train, settings, bend = batches(s, 2), Settings(), F.relu
    plain, smooth = nn.CrossEntropyLoss(), nn.CrossEntropyLoss(label_smoothing=0.2)
    criterion, scale, s.model.bend = plain, None, F.relu
    for epoch in s.run.epochs(3):
        if epoch == 1:
            criterion, bend, s.model.bend = smooth, functools.partial(F.elu, alpha=2), torch.tanh
            settings.phase, settings.tags, scale = Phase.HOT, frozenset("ab"), lambda x: 2 * x

        def loss(part):
            logits = s.model.bend(bend(s.model(part[0])))  # noqa: B023
            return criterion(scale(logits) if scale else logits, part[1])  # noqa: B023

        for batch in train:
            s.step(batch, loss)
    return settings.phase.name, sorted(settings.tags), criterion is smooth, plain.label_smoothing


@script
def files_bars_loggers_and_clocks(s):
    train, stamps, logger = batches(s), [], logging.getLogger("a script")
    began = last = time.perf_counter()
    with io.StringIO() as file:
        for _ in s.run.epochs(2):
            bar = tqdm(train, file=file)
            for batch in bar:
                s.step(batch)
                assert began <= last <= time.perf_counter()
                last = time.perf_counter()
                logger.debug("a step")
                stamps.append(datetime.datetime.now())
    return [type(each).__name__ for each in stamps]


class Stopper:
    def __init__(self):
        self.bad = 0

    def __call__(self, _):
        self.bad += 1
        return self.bad == 3


@script
def early_stopping_by_a_helper(s):
    train, stopper, scores = batches(s, 2), Stopper(), []
    for _ in s.run.epochs(9):
        for batch in train:
            s.step(batch)
        scores.append(s.evaluate())
        if stopper(scores[-1]):
            break
    scores.append("the end")
    return scores, stopper.bad


@script
def a_count_of_its_own_ends_both_loops(s):
    train, step, losses = batches(s), 0, []
    for _ in s.run.epochs(9):
        for batch in train:
            losses.append(s.step(batch).loss)
            step += 1
            if step == 5:
                break
        if step == 5:
            break
    return step, losses


@script
def a_count_of_its_own_ends_a_range(s):
    feed, step = batches(s).forever(), 0
    for _ in s.run.range(99):
        s.step(next(feed))
        step += 1
        if step == 6:
            break
    return step


@script
def a_count_of_its_own_without_a_loop_of_the_run(s):
    train, step, losses = batches(s), 0, []
    while step < 7:
        for batch in train:
            losses.append(s.step(batch).loss)
            step += 1
            if step == 7:
                break
    return step, losses


@script
def epochs_of_its_own(s):
    train, epoch, losses = batches(s), 0, []
    while epoch < 2:
        for batch in train:
            losses.append(s.step(batch).loss)
        epoch += 1
    return epoch, losses


@script
def a_preview_and_a_split_above_epochs_of_its_own(s):
    train, valid = batches(s), [s.random_batch()]
    next(iter(train))
    epoch, scores = 0, []
    while epoch < 3:
        epoch += 1
        for batch in train:
            s.step(batch)
        scores.append(s.run.evaluate(lambda part: {"loss": s.loss(part)}, valid)["loss"])
    return epoch, scores


@script
def two_passes_and_no_loop(s):
    first, second, scheduler, losses = s.loader(3), s.loader(2), s.scheduler(), []
    s.track(scheduler=scheduler)
    for batch in first:
        losses.append(s.step(batch).loss)
    scheduler.step()
    for batch in second:
        losses.append(s.step(batch).loss)
    scheduler.step()
    return losses, scheduler.last_epoch


@script
def counting_iterators(s):
    train, seen = batches(s, 4), []
    for _ in s.run.epochs(2):
        bar = tqdm(enumerate(train), disable=True)
        for number, batch in bar:
            seen.append((number, s.step(batch).loss))
        for weight, batch in zip([1.0, 0.5], train, strict=False):
            seen.append((weight, s.step(batch).loss))
        for batch in itertools.islice(train, 2):
            s.step(batch)
    return seen


@script
def a_count_of_steps_around_next(s):
    train, seen = batches(s), []

    def one_epoch():
        source = iter(train)
        for number in range(5):
            if (batch := next(source, None)) is None:
                batch = next(source := iter(train))
            seen.append((number, s.step(batch).loss))

    for _ in s.run.epochs(2):
        one_epoch()
    return seen


@script
def a_closure_under_a_library_s_decorator(s):
    def counter():
        count = 0

        @torch.no_grad()
        def bump():
            nonlocal count
            count += 1
            return count

        return bump

    train, in_all, seen = batches(s), counter(), []
    for _ in s.run.epochs(2):
        in_this_epoch = counter()
        for batch in train:
            s.step(batch)
            seen.append((in_all(), in_this_epoch()))
    return seen


@script
def a_split_batch_is_made_ahead(s):
    s.track()
    batch = s.random_batch()
    for _ in s.run.range(6):
        s.step(batch)
        batch = s.random_batch()


@script
def the_top_of_an_epoch_builds_on_the_last(s):
    train, history, waiting = batches(s), [1.0], []
    for _ in s.run.epochs(3):
        weight, first_step = history[-1], s.run.steps
        waiting.append("a batch")
        for batch in train:
            last = s.step(batch, lambda part, weight=weight: weight * s.loss(part))
            waiting.clear()
        history.append(last.loss + first_step)
    return history, waiting
