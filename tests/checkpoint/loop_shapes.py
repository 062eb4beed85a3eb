"""Training scripts of many shapes. Each takes a `Script`, and must resume exactly from anywhere."""

import copy
import itertools
import json
import os
import random
import signal
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from tqdm import tqdm

import samestep

SHAPES = {}


def shape(steps, saves):
    """Registers a script with its number of steps, and how many of those it can be saved after."""

    def register(function):
        SHAPES[function.__name__] = function, steps, saves
        return function

    return register


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size):
        generator = torch.Generator().manual_seed(size)
        self.inputs = torch.randn(size, 6, generator=generator)
        self.labels = torch.randint(3, (size,), generator=generator)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index] + 0.1 * torch.randn(6), self.labels[index]


class Script:
    """What most of the scripts have in common. `stop` is asked before each call that trains."""

    def __init__(self, run, stop=None):
        self.run, self.stop, self.calls = run, stop, 0
        self.model = nn.Sequential(
            nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.models = [self.model]

    def track(self, **others):
        self.run.track(**{"model": self.model, "optimizer": self.optimizer, **others})

    def loader(self, batches, **options):
        options = options or {"shuffle": True}
        return self.run.loader(Noisy(9 * batches - 1), 9, **options)

    def scheduler(self):
        return lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def loss(self, part):
        return F.cross_entropy(self.model(part[0]), part[1])

    def random_batch(self):
        return self.run.split((torch.randn(9, 6), torch.randint(3, (9,))))

    def step(self, batch, fn=None, optimizer=None):
        return self._train(self.run.step, fn, batch, optimizer or self.optimizer)

    def backward(self, batch, fn=None):
        return self._train(self.run.backward, fn, batch)

    def _train(self, call, fn, *arguments):
        self.calls += 1
        if self.stop:
            self.stop(self.run)
        # The numbers that the script draws between steps must come back as well.
        before = random.random()
        result = call(fn or self.loss, *arguments)
        self.log(loss=result.loss, before=before, after=torch.rand(()))
        return result

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def evaluate(self):
        batch = self.run.split((Noisy(12).inputs, Noisy(12).labels))
        scores = self.run.evaluate(lambda part: {"score": self.loss(part)}, [batch])
        self.log(**scores)
        return scores["score"]

    def log(self, **values):
        self.run.log(values, show=False)


def play(function, folder, stop=None, arguments=(), **options):
    """Runs a script to its end, and returns all that must not depend on stops."""
    with samestep.Run(folder, **{"lanes": 3, "threads": 1, **options}) as run:
        script = Script(run, stop)
        function(script, *arguments)
    digests = [samestep.digest(model) for model in script.models]
    return {"digests": digests, "steps": run.steps, "rows": rows(folder) if run.is_main else None}


def rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def names(folder):
    return sorted(path.name for path in Path(folder).glob("checkpoints/*"))


def signal_at(step, number=signal.SIGTERM, rank=0):
    """A `stop` that signals one process during the step that follows `step` earlier ones."""

    def stop(run):
        if run.steps == step and run.rank == rank:
            os.kill(os.getpid(), number)

    return stop


@shape(steps=9, saves=9)
def epochs(s, count=3):
    train, scheduler = s.loader(3), s.scheduler()
    s.track(train=train, scheduler=scheduler)
    s.log(started=True)
    if s.run.is_main:
        next(iter(train)).whole()
    for _ in s.run.epochs(count):
        s.log(lr=scheduler.get_last_lr()[0], noise=torch.rand(()))
        for batch in train:
            s.step(batch)
        scheduler.step()
        s.log(noise=random.random())
        s.evaluate()
    s.model.eval()
    s.log(ended=torch.rand(()))


@shape(steps=6, saves=6)
def effects_above_the_batch_loop(s):
    train, scheduler = s.loader(3), s.scheduler()
    s.track(scheduler=scheduler)
    nn.init.orthogonal_(s.model[0].weight)
    s.optimizer._opt_called = True
    losses = s.run.state.setdefault("losses", [])
    for _ in s.run.epochs(2):
        scheduler.step()
        losses.clear()
        for preview in train:
            s.model(preview.whole()[0] * 2)
            break
        s.log(above=True)
        for batch in train:
            losses.append(s.step(batch).loss)
        s.log(mean=sum(losses) / len(losses))


@shape(steps=6, saves=6)
def previews_on_one_process(s):
    train, other = s.loader(3), s.loader(2)
    s.track()
    held = iter(train)
    next(held)
    for _ in s.run.epochs(2):
        next(iter(train))
        for batch in train:
            s.step(batch)
            if s.run.is_main:
                next(iter(other)).whole()
            s.model[0].bias.data += 0.01 * torch.randn(8)


def _zipped(s, *lengths):
    first, second = map(s.loader, lengths)
    s.track(first=first, second=second)
    for _ in s.run.epochs(2):
        for a, b in zip(first, second, strict=False):
            s.backward(a)
            s.backward(b)
            s.update()
        s.log(noise=random.random())


@shape(steps=12, saves=6)
def zipped_longer_first(s):
    _zipped(s, 4, 3)


@shape(steps=12, saves=6)
def zipped_shorter_first(s):
    _zipped(s, 3, 4)


@shape(steps=10, saves=8)
def loaders_in_turn(s):
    first, second, scheduler = s.loader(2), s.loader(3), s.scheduler()
    s.track(first=first, second=second, scheduler=scheduler)
    for _ in s.run.epochs(2):
        next(iter(first))
        for batch in first:
            s.step(batch)
        scheduler.step()
        weight = random.random()
        s.evaluate()
        for batch in second:
            s.step(batch)
            s.log(weight=weight)


@shape(steps=12, saves=10)
def one_loader_twice_an_epoch(s):
    train = s.loader(3)
    s.track(train=train)
    for _ in s.run.epochs(2):
        for _ in range(2):
            weight = random.random()
            for batch in train:
                s.step(batch)
                s.log(weight=weight)


@shape(steps=12, saves=6)
def alternating_tasks(s):
    train, other = s.loader(3), s.loader(2).forever()
    s.track()
    for _ in s.run.epochs(2):
        for batch in train:
            s.step(batch)
            s.step(next(other))


@shape(steps=16, saves=8)
def alternating_with_an_iterator_that_is_renewed(s):
    train, other = s.loader(4), s.loader(1)
    s.track()
    for _ in s.run.epochs(2):
        others = iter(other)
        for batch in train:
            try:
                second = next(others)
            except StopIteration:
                others = iter(other)
                second = next(others)
            s.step(second)
            s.step(batch)


@shape(steps=18, saves=6)
def a_loader_inside_a_loader(s):
    outer, inner = s.loader(3), s.loader(2)
    s.track()
    for _ in s.run.epochs(2):
        for batch in outer:
            s.step(batch)
            for each in inner:
                s.step(each)


@shape(steps=12, saves=6)
def a_fresh_pass_in_each_step(s):
    train, other = s.loader(3), s.loader(2)
    s.track()
    for _ in s.run.epochs(2):
        for batch in train:
            s.step(next(iter(other)))
            s.step(batch)


@shape(steps=10, saves=10)
def phases(s):
    train = s.loader(2)
    s.track(train=train)
    for _ in s.run.epochs(2, name="warm-up"):
        for batch in train:
            s.step(batch)
    s.model[4].weight.data *= 0.5
    s.model[0].requires_grad_(False)
    s.run.state["phases"] = s.run.state.get("phases", 0) + 1
    s.evaluate()
    s.run.save()
    s.optimizer = torch.optim.SGD(s.model.parameters(), lr=0.1, momentum=0.9)
    s.run.track(optimizer=s.optimizer)
    for _ in s.run.epochs(2, name="fine-tune"):
        for batch in train:
            s.step(batch)
            s.log(phases=s.run.state["phases"])
    s.model.append(nn.Linear(3, 3))
    s.optimizer.add_param_group({"params": s.model[5].parameters()})
    for _ in s.run.range(2):
        s.step(s.random_batch())


@shape(steps=6, saves=6)
def phases_with_their_own_forever(s):
    train = s.loader(4)
    s.track(train=train)
    for name in ("first", "second"):
        for _, batch in zip(s.run.range(3, name=name), train.forever(), strict=False):
            s.step(batch)


@shape(steps=7, saves=6)
def phases_left_by_break(s):
    train = s.loader(2)
    s.track(train=train)
    bar = tqdm(s.run.epochs(9, name="first"), disable=True)
    for epoch in bar:
        for batch in train:
            s.step(batch)
        if epoch == 1:
            break
    weight = random.random()
    batches = train.forever()
    for _ in s.run.range(3):
        s.step(next(batches))
        s.log(weight=weight)


@shape(steps=5, saves=5)
def range_with_split(s, count=5):
    scheduler = s.scheduler()
    s.track(scheduler=scheduler)
    for _ in s.run.range(count):
        s.step(s.random_batch())
        scheduler.step()
    s.model.eval()
    s.run.state["score"] = s.evaluate()


@shape(steps=7, saves=7)
def range_with_forever(s, count=7):
    train = s.loader(3)
    s.track(train=train)
    batches = train.forever()
    for _ in s.run.range(count):
        s.step(next(batches))


def cycle(loader):
    while True:
        yield from loader


def _accumulating(s, batches):
    s.track()
    for _ in s.run.range(5):
        for _ in range(2):
            s.backward(next(batches))
        s.update()


@shape(steps=10, saves=5)
def range_with_several_batches_a_step(s):
    _accumulating(s, s.loader(3).forever())


@shape(steps=10, saves=5)
def range_with_a_generator_that_cycles(s):
    _accumulating(s, cycle(s.loader(3)))


@shape(steps=8, saves=8)
def range_with_an_iterator_and_its_own_saves(s):
    train = s.loader(3)
    batches = iter(train)
    s.track(train=train)
    for _ in s.run.range(8):
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(train)
            batch = next(batches)
        s.step(batch)
        s.run.save()


@shape(steps=9, saves=3)
def epochs_of_a_fixed_number_of_steps(s):
    batches = s.loader(2).forever()
    s.track()
    for _ in s.run.epochs(3):
        for batch in itertools.islice(batches, 3):
            s.step(batch)


@shape(steps=8, saves=8)
def nested_loops(s):
    s.track()
    for number in s.run.range(2, name="rounds"):
        train = s.loader(2)
        s.optimizer = torch.optim.Adam(s.model.parameters(), lr=0.05 / (number + 1))
        s.run.track(optimizer=s.optimizer)
        s.model[0].weight.data *= 0.9
        for _ in s.run.epochs(2):
            for batch in train:
                s.step(batch)
        s.model[4].weight.data *= 0.9
        s.evaluate()


@shape(steps=9, saves=9)
def truncated_epochs(s):
    train = s.loader(5)
    s.track(train=train)
    for epoch in s.run.epochs(3):
        for batch in train:
            if epoch == 1 and batch.index == 3:
                break
            s.step(batch)
            if epoch != 1 and batch.index == 2:
                break
        s.log(noise=random.random())


@shape(steps=6, saves=6)
def wrappers(s):
    train = s.loader(3)
    s.track(train=train)
    with open(os.devnull, "w") as nowhere:
        for _ in tqdm(s.run.epochs(2), file=nowhere):
            bar = tqdm(train, file=nowhere)
            for _, batch in enumerate(bar):
                s.step(batch)


def _plain(s, train, fn=None):
    s.track(train=train)
    for _ in s.run.epochs(2):
        for batch in train:
            s.step(batch, fn)


@shape(steps=4, saves=4)
def loader_workers(s):
    _plain(s, s.loader(2, shuffle=True, num_workers=1, persistent_workers=True))


@shape(steps=6, saves=6)
def weighted_sampler(s):
    sampler = torch.utils.data.WeightedRandomSampler(torch.arange(26.0) ** 4, 27)
    _plain(s, s.loader(3, sampler=sampler))


@shape(steps=8, saves=8)
def gradients_pending_at_the_save(s):
    train = s.loader(4)
    s.track(train=train)
    for _ in s.run.epochs(2):
        for batch in train:
            s.backward(batch)
            if s.run.steps % 3 == 0:
                s.update()


@shape(steps=6, saves=6)
def saves_of_its_own(s):
    train = s.loader(3)
    s.track(train=train)
    s.run.save()
    for _ in s.run.epochs(2):
        s.model[0].weight.data *= 0.9
        s.log(above=True)
        s.run.save()
        for batch in train:
            s.step(batch)
            s.run.save()
        s.log(noise=random.random())
        s.model[4].weight.data *= 0.9
        s.run.save()
    s.model[4].weight.data *= 0.9
    s.log(ended=True)
    s.run.save()


@shape(steps=8, saves=8)
def early_stopping(s):
    train = s.loader(2)
    plateau = lr_scheduler.ReduceLROnPlateau(s.optimizer, patience=1, threshold=0.9)
    s.track(train=train, plateau=plateau)
    for _ in s.run.epochs(20):
        for batch in train:
            s.step(batch)
        plateau.step(s.evaluate())
        s.log(lr=s.optimizer.param_groups[0]["lr"])
        s.run.state["bad"] = s.run.state.get("bad", -1) + 1
        if s.run.state["bad"] == 3:
            break
    s.log(ended=True)


@shape(steps=5, saves=5)
def early_stopping_in_mid_epoch(s):
    train = s.loader(3)
    s.track(train=train)
    for _ in s.run.epochs(20):
        for batch in train:
            s.step(batch)
            s.evaluate()
            if s.run.steps == 5:
                return


def _unfreezing(s, unfreeze):
    train = s.loader(2)
    average = swa_utils.AveragedModel(s.model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7))
    s.models.append(average)
    s.track(train=train, average=average)
    s.model[0].requires_grad_(False)
    for epoch in s.run.epochs(3):
        if epoch == 1:
            s.model[0].requires_grad_(True)
            unfreeze()
        for batch in train:
            s.step(batch)
            average.update_parameters(s.model)


@shape(steps=6, saves=6)
def unfreezing_by_requires_grad(s):
    _unfreezing(s, lambda: None)


@shape(steps=6, saves=6)
def unfreezing_by_add_param_group(s):
    s.optimizer = torch.optim.AdamW(s.model[1:].parameters(), lr=0.05)
    group = {"params": list(s.model[0].parameters()), "lr": 0.01}
    _unfreezing(s, lambda: s.optimizer.add_param_group(group))


@shape(steps=6, saves=6)
def gan(s):
    generator = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 6))
    second = torch.optim.RMSprop(generator.parameters(), lr=0.01, momentum=0.5)
    s.models.append(generator)
    train = s.loader(3)
    s.track(generator=generator, second=second, train=train)

    def fake(part):
        return s.model(generator(torch.randn(len(part[0]), 4)))

    def critic(part):
        return F.softplus(-s.model(part[0])).mean() + F.softplus(fake(part)).mean()

    for _ in s.run.epochs(2):
        for batch in train:
            s.step(batch, critic)
            s.step(batch, lambda part: F.softplus(-fake(part)).mean(), second)


@shape(steps=6, saves=6)
def sparse_embeddings(s):
    tables = nn.ModuleList(nn.Embedding(5, 3, sparse=True) for _ in range(2))
    s.models.append(tables)
    adam = torch.optim.SparseAdam(tables[0].parameters(), lr=0.1)
    sgd = torch.optim.SGD(tables[1].parameters(), lr=0.1, momentum=0.9)
    train = s.loader(3)
    s.run.track(tables=tables, adam=adam, sgd=sgd, train=train)

    def loss(part):
        words = (part[0].abs() * 3).long() % 5
        return F.cross_entropy(sum(table(words).mean(1) for table in tables), part[1])

    for _ in s.run.epochs(2):
        for batch in train:
            s.backward(batch, loss)
            for optimizer in (adam, sgd) if batch.index else ():
                optimizer.step()
                optimizer.zero_grad()


def _channels_last(s, **options):
    s.model = s.models[0] = nn.Sequential(
        nn.Conv2d(6, 37, 3, padding=1), nn.Conv2d(37, 3, 2), nn.Flatten()
    ).to(memory_format=torch.channels_last)
    s.optimizer = torch.optim.AdamW(s.model.parameters(), lr=0.01, **options)

    def loss(part):
        images = part[0][:, :, None, None] * torch.randn(6, 2, 2)
        return F.cross_entropy(s.model(images), part[1])

    return loss


@shape(steps=4, saves=4)
def channels_last(s):
    _plain(s, s.loader(2), _channels_last(s))


@shape(steps=4, saves=4)
def channels_last_with_a_fused_step_of_its_own(s):
    loss, train = _channels_last(s, fused=True), s.loader(4)
    s.track(train=train)
    for batch in train if s.run.steps < 4 else ():
        s.backward(batch, loss)
        s.update()


@shape(steps=4, saves=4)
def folds_with_a_model_each(s):
    template = copy.deepcopy(s.model)
    train = s.loader(2)
    for _ in s.run.epochs(2, name="folds"):
        s.model = copy.deepcopy(template)
        s.optimizer = torch.optim.SGD(s.model.parameters(), lr=0.1, momentum=0.9)
        s.track()
        for batch in train:
            s.step(batch)
        s.log(digest=samestep.digest(s.model))


@shape(steps=7, saves=7)
def no_loop_of_the_run(s, count=7):
    train = s.loader(3)
    s.track(train=train)
    s.log(started=True)
    while s.run.steps < count:
        for batch in train:
            s.step(batch)
            if s.run.steps == count:
                break
    s.log(ended=True)


@shape(steps=4, saves=4)
def only_splits(s, count=4):
    data = Noisy(40)
    s.track()
    while s.run.steps < count:
        rows = slice(s.run.steps, s.run.steps + 9)
        batch = s.run.split((data.inputs[rows], data.labels[rows]))
        s.calls += 1
        if s.stop:
            s.stop(s.run)
        s.log(loss=s.run.step(s.loss, batch, s.optimizer).loss)


@shape(steps=7, saves=7)
def a_limit_on_steps(s, count=7):
    train, scheduler = s.loader(3), s.scheduler()
    s.track(train=train, scheduler=scheduler)

    def loop():
        for _ in s.run.epochs(10):
            for batch in train:
                if s.run.steps >= count:
                    return
                s.step(batch)
            scheduler.step()
            s.evaluate()

    loop()
    s.model.eval()
    s.log(ended=True)
