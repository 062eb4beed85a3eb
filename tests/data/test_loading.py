"""Which samples a lane gets, in which order, and under which seeds."""

import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from processes import results, same_everywhere
from torch import nn
from torch.utils import data

import samestep
from samestep import Cat, SamestepError

NUMBERS = torch.arange(23)


class Noisy(data.Dataset):
    """Each sample is its index, and a draw from each generator."""

    def __len__(self):
        return 23

    def __getitem__(self, index):
        draws = [torch.rand((), dtype=torch.float64), np.random.rand(), random.random()]
        return torch.tensor([index, *draws], dtype=torch.float64)


class Trainer:
    def __init__(self, **options):
        self.run, self.model = samestep.Run(**{"lanes": 4, **options}), nn.Linear(1, 1)
        self.run.track(model=self.model)

    def on(self, batch):
        """Trains on `batch`, and returns what the lanes saw."""

        def loss(part):
            return {"loss": self.model.bias.sum(), "seen": Cat(part)}

        return self.run.backward(loss, batch).metrics["seen"].tolist()

    def one_pass(self, loader):
        return [sample for batch in loader for sample in self.on(batch)]


def test_lanes_take_consecutive_runs_and_empty_ones_never_call_fn():
    def script():
        run = samestep.Run(lanes=4)

        def look(part):
            lane = samestep.lane()
            return {"lanes": Cat([repr((lane.index, lane.count, lane.offset, lane.size, part))])}

        loader = run.loader(NUMBERS, 10)
        batches = [(batch.index, batch.size, batch.whole().tolist()) for batch in loader]
        lengths = len(loader), len(run.loader(NUMBERS, 10, drop_last=True))
        return run.evaluate(look, loader)["lanes"], batches, lengths

    lanes, batches, lengths = same_everywhere(script)
    wholes = NUMBERS.split(10)
    assert lanes == [
        repr((index, 4, int(part[0] - whole[0]), len(part), part))
        for whole in wholes
        for index, part in enumerate(whole.tensor_split(4))
        if len(part)
    ]
    assert batches == [(index, len(each), each.tolist()) for index, each in enumerate(wholes)]
    assert lengths == (3, 2)


def noisy_passes(lanes=4, workers=0, seed=0):
    trainer = Trainer(lanes=lanes, seed=seed)
    first, second = (
        trainer.run.loader(
            Noisy(), 10, shuffle=True, num_workers=workers, persistent_workers=workers > 1
        )
        for _ in range(2)
    )
    whole = next(iter(first)).whole().tolist()
    passes = [trainer.one_pass(each) for each in (first, first, second)]
    assert whole == passes[0][:10]
    return passes


def test_samples_order_and_augmentation_depend_on_the_seed_alone():
    [passes] = results(1, noisy_passes)
    assert results(3, noisy_passes, 7)[1] == results(2, noisy_passes, 2, 2)[1] == passes
    passes += results(1, noisy_passes, 4, 0, 1)[0]
    orders = [tuple(row[0] for row in each) for each in passes]
    assert all(sorted(order) == list(range(23)) for order in orders)
    assert len(set(orders)) == 6
    draws = [draw for each in passes for row in each for draw in row[1:]]
    assert len(set(draws)) == len(draws)


def test_a_subset_is_unwrapped_and_two_draws_of_a_sample_differ():
    def script(indices):
        trainer = Trainer()
        dataset = Noisy()
        for each in indices:
            dataset = data.Subset(dataset, each)
        return trainer.one_pass(trainer.run.loader(dataset, 3))

    [whole] = results(1, script, [])
    [nested] = results(1, script, [range(22, 0, -2), torch.tensor([3, -1, 0, 3])])
    assert nested[:3] == [whole[16], whole[2], whole[22]]
    assert nested[3][0] == 16
    assert not set(nested[3][1:]) & set(nested[0][1:])


def test_only_training_moves_the_position_and_brings_a_new_shuffle():
    def script():
        trainer = Trainer()
        loader = trainer.run.loader(NUMBERS, 10, shuffle=True)
        preview = [batch.whole().tolist() for batch in loader]
        trainer.run.evaluate(lambda part: {}, loader)
        positions, seen = [], []
        for batch in loader:
            positions.append(loader.position)
            seen.append(trainer.on(batch))
            trainer.on(batch)
        assert seen == preview
        assert (positions, loader.position, trainer.run.steps) == ([0, 1, 2], 0, 3)

        left_early = trainer.on(next(iter(loader)))
        endless = [(b.index, trainer.on(b)) for b in itertools.islice(loader.forever(), 7)]
        assert [index for index, _ in endless] == [0, 1, 2, 0, 1, 2, 0]
        firsts = [seen[0], left_early, *(samples for index, samples in endless if not index)]
        assert len(set(map(tuple, firsts))) == 5
        return endless

    same_everywhere(script, layouts=[(1, "alone"), (3, "shared")])


def test_samplers_are_seeded_by_the_run():
    def script():
        trainer = Trainer()
        loader = trainer.run.loader
        private = torch.Generator().manual_seed(trainer.run.rank)
        weighted = data.WeightedRandomSampler([1.0] * 3 + [0.0] * 20, 15)
        loaders = [
            loader(Noisy(), 4, sampler=weighted, drop_last=True),
            loader(NUMBERS, 4, sampler=data.RandomSampler(NUMBERS, generator=private)),
            loader(NUMBERS, batch_sampler=[[5], [1, 2, 3, 4, 0, -1]]),
        ]
        return [trainer.one_pass(each) for each in loaders for _ in range(2)]

    weighted, again, shuffled, reshuffled, listed, _ = same_everywhere(script)
    assert {row[0] for row in weighted} == {0, 1, 2}
    assert len({row[1] for row in weighted}) == len(weighted) == 12
    assert [row[0] for row in weighted] != [row[0] for row in again]
    assert sorted(shuffled) == list(range(23)) != shuffled != reshuffled
    assert listed == [5, 1, 2, 3, 4, 0, 22]


def test_tensor_datasets_are_read_a_part_at_a_time_unless_getitem_is_overridden():
    class Doubled(data.TensorDataset):
        def __getitem__(self, index):
            assert isinstance(index, int)
            return [2 * each for each in super().__getitem__(index)]

    def script():
        run = samestep.Run(lanes=4)

        def read(dataset):
            return run.evaluate(lambda part: {"x": Cat(part[0])}, run.loader(dataset, 9))["x"]

        assert read(data.Subset(Doubled(NUMBERS), [4, 2])).tolist() == [8, 4]
        data.TensorDataset.__getitem__ = lambda *_: pytest.fail("read a sample at a time")
        tensors = data.TensorDataset(NUMBERS)
        assert read(tensors).tolist() == list(range(23))
        assert read(data.Subset(tensors, range(5, 20))).tolist() == list(range(5, 20))

    results(1, script)


class InBulk(Noisy):
    def __getitems__(self, indices):
        draw = random.random()
        return [[index, len(indices), draw] for index in indices]


def collate(samples):
    draw = np.random.rand()
    return torch.tensor([[*sample, draw] for sample in samples], dtype=torch.float64)


def test_getitems_and_collate_fn_are_called_and_seeded_once_a_lane():
    def script():
        trainer = Trainer()
        workers = int(trainer.run.world_size == 2)
        return trainer.one_pass(
            trainer.run.loader(InBulk(), 12, collate_fn=collate, num_workers=workers)
        )

    rows = same_everywhere(script)
    assert [row[:2] for row in rows] == [[index, 3 if index < 21 else 2] for index in range(23)]
    assert len({row[2] for row in rows}) == len({row[3] for row in rows}) == 8


class ReadyMade(Noisy):
    def __getitems__(self, indices):
        return torch.tensor(indices), -torch.tensor(indices)


def test_the_whole_of_a_batch_that_getitems_collates_itself():
    def script():
        loader = samestep.Run(lanes=2).loader(ReadyMade(), 3, collate_fn=lambda batch: batch)
        return [each.tolist() for each in next(iter(loader)).whole()]

    assert results(1, script) == [[[0, 1, 2], [0, -1, -2]]]


class Heavy(Noisy):
    """Its samples would show the thread count, and autocast."""

    def __getitem__(self, index):
        values = torch.randn(400, 400)
        return torch.stack([values.sum(), (values[:2] @ values)[0, 0].float()])


def test_workers_read_what_the_process_itself_would():
    def script(workers):
        trainer = Trainer(threads=2)
        seen = []
        for batch in trainer.run.loader(Heavy(), 12, num_workers=workers):
            with torch.autocast("cpu"):
                seen += trainer.on(batch)
        assert torch.get_num_threads() == 2
        return seen

    assert results(1, script, 0) == results(1, script, 1)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    pair: Pair
    names: list
    rate: float


def test_split_cuts_any_nest_and_fn_gets_a_copy():
    def script():
        run = samestep.Run(lanes=3)
        whole = {"record": Record(Pair(torch.arange(5), np.arange(5) * 2), list("abcde"), 0.5)}

        def look(part):
            record = part["record"]
            record.pair.left.add_(10)
            assert record.rate == 0.5
            left, right = record.pair
            return {"left": Cat(left), "right": Cat(right), "names": Cat(["".join(record.names)])}

        batch = run.split(whole)
        found = run.evaluate(look, [batch])
        assert batch.whole()["record"].pair.left.tolist() == [0, 1, 2, 3, 4]
        return found["left"].tolist(), found["right"].tolist(), found["names"]

    assert results(2, script) == [([10, 11, 12, 13, 14], [0, 2, 4, 6, 8], ["ab", "cd", "e"])] * 2


def test_mistakes_with_loaders_and_batches_name_the_fix():
    def script():
        run = samestep.Run(lanes=2)
        batch = next(iter(run.loader(NUMBERS, 4)))
        sharded = data.DistributedSampler(NUMBERS, 2, 0)
        mistakes = {
            "Unpack it inside the function": lambda: [*batch],
            r"batch.whole\(\)": lambda: batch[0],
            "batch_size must be a whole number": lambda: run.loader(NUMBERS, 0),
            "'shufle' isn't one": lambda: run.loader(NUMBERS, 4, shufle=True),
            "pass its .dataset": lambda: run.loader(data.DataLoader(NUMBERS), 4),
            "would drop samples": lambda: run.loader(NUMBERS, 4, sampler=sharded),
            "only one of": lambda: run.loader(NUMBERS, 4, shuffle=True, sampler=[0]),
            r"first dimensions are \[23, 2\]": lambda: run.split([NUMBERS, NUMBERS[:2]]),
            "no batch": lambda: next(run.loader(NUMBERS, 30, drop_last=True).forever()),
            "run.split": lambda: run.evaluate(lambda part: {}, data.DataLoader(NUMBERS)),
            "empty batch": lambda: list(run.loader(NUMBERS, batch_sampler=[[1], []])),
            "whole numbers": lambda: list(run.loader(NUMBERS, 2, sampler=[(0, 32), (1, 32)])),
        }
        for words, mistake in mistakes.items():
            with pytest.raises(SamestepError, match=words):
                mistake()

    results(1, script)
