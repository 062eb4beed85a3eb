"""A user's own samplers, and batches that aren't tuples of tensors."""

import dataclasses
import random
from typing import NamedTuple

import pytest
import torch
from loop_checks import classifier, one_result, points
from processes import results
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    WeightedRandomSampler,
    default_collate,
)

import samestep

SAMPLES = [(x, y, index) for index, (x, y) in enumerate(points(20))]


class Buckets:
    """Batches of 1, 4, 6 and 9 neighbours, as for texts sorted by length, in a random order."""

    def __iter__(self):
        return iter(random.sample([range(1), range(1, 5), range(5, 11), range(11, 20)], 4))


def sampled(out, kind):
    run = samestep.Run(out, lanes=4)
    if kind == "weighted":
        sampler = WeightedRandomSampler([0] * 10 + [1] * 10, 22, generator=torch.Generator())
        loader = run.loader(SAMPLES, 6, sampler=sampler)
    else:
        loader = run.loader(SAMPLES, batch_sampler=Buckets())
    run.track(loader=loader)
    model, optimizer, loss = classifier(run)
    for _ in run.epochs(2):
        for batch in loader:
            result = run.step(
                lambda p: {"loss": loss(p), "i": samestep.Cat(p[2])}, batch, optimizer
            )
            run.state.setdefault("batches", []).append(result.metrics["i"].tolist())
    return samestep.digest(model), run.state["batches"]


def test_a_weighted_sampler_has_one_digest_and_draws_anew_in_each_pass(tmp_path):
    _, batches = one_result(tmp_path, sampled, "weighted", stops=[2, 3])
    assert [len(each) for each in batches] == [6, 6, 6, 4] * 2
    assert min(map(min, batches)) >= 10
    assert batches[:4] != batches[4:]


def test_a_bucketing_batch_sampler_has_one_digest_and_keeps_its_batches(tmp_path):
    _, batches = one_result(tmp_path, sampled, "bucketed", stops=[2, 2])
    assert sorted(batches[:4]) == sorted(batches[4:]) == sorted(map(list, Buckets()))
    assert batches[:4] != batches[4:]


class Point(NamedTuple):
    inputs: torch.Tensor
    label: torch.Tensor


@dataclasses.dataclass
class Padded:
    point: Point
    names: list


def as_dataclass(samples):
    return Padded(**default_collate(samples))


def containers(out):
    run = samestep.Run(out, lanes=4)
    records = [{"point": Point(x, y), "names": "x" * index} for x, y, index in SAMPLES]
    dicts, objects = run.loader(records, 7), run.loader(records, 7, collate_fn=as_dataclass)
    run.track(dicts=dicts, objects=objects)
    model, optimizer, loss = classifier(run)

    def named(point, names):
        assert type(point) is Point and len(names) == len(point.label)
        return {"loss": loss(point), "names": samestep.Cat(names)}

    for _ in run.epochs(1):
        for one, other in zip(dicts, objects, strict=True):
            for result in (
                run.step(lambda part: named(**part), one, optimizer),
                run.step(lambda part: named(part.point, part.names), other, optimizer),
                run.step(lambda part: named(**vars(part)), run.split(other.whole()), optimizer),
            ):
                run.state.setdefault("lengths", []).append([*map(len, result.metrics["names"])])
    return samestep.digest(model), run.state["lengths"]


def test_dicts_named_tuples_dataclasses_and_strings_have_one_digest(tmp_path):
    _, lengths = one_result(tmp_path, containers, stops=[2])
    assert lengths == [[*range(20)][start : start + 7] for start in (0, 7, 14) for _ in range(3)]


def test_habits_that_would_lose_samples_are_refused_with_the_fix():
    def program():
        run, habit = samestep.Run(), DistributedSampler(SAMPLES, num_replicas=2, rank=0)
        for dataset, options, message in [
            (SAMPLES, {"batch_size": 4, "sampler": habit}, "Remove it, pass shuffle=True"),
            (SAMPLES, {"batch_sampler": BatchSampler(habit, 4, False)}, "Remove it, pass shuffle"),
            (SAMPLES, {"batch_sampler": Buckets(), "drop_last": True}, "Leave drop_last out"),
            (SAMPLES, {"batch_sampler": [[0], []]}, "gave an empty batch"),
            ({"train": SAMPLES}, {"batch_size": 4}, r"dataset\['train'\]"),
        ]:
            with pytest.raises(samestep.SamestepError, match=message):
                list(run.loader(dataset, **options))

    results(1, program)
