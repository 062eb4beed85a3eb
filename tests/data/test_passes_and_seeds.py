"""Each pass is new, however its batches are used and whichever generator the dataset draws from."""

import itertools
import os
import random
import signal

import numpy as np
import pytest
import torch
from processes import Job, results, same_everywhere
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import samestep

LAYOUTS = [(1, "alone"), (3, "shared")]


class Augmented(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(1) / 2


def passes(use, data=Augmented, folder=None, stop_at=None, plain_loop=False, **options):
    """The samples that were trained on in each of three epochs."""
    with samestep.Run(folder, lanes=3, progress=False) as run:
        weight, data = nn.Parameter(torch.ones(())), data()
        loader = run.loader(data, 4, **options)
        run.track(weight=weight, loader=loader)
        seen = run.state.setdefault("seen", [])

        def step(batch, extra=None):
            if run.steps + 1 == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            metrics = run.backward(
                lambda x: {"loss": weight * 1, "x": samestep.Cat(x)}, batch
            ).metrics
            seen.extend((metrics["x"] if extra is None else extra).flatten().tolist())

        for epoch in range(3) if plain_loop else run.epochs(3):
            data.epoch = epoch
            use(run, loader, step)
    return [seen[:12], seen[12:24], seen[24:]]


def directly(run, loader, step):
    for batch in loader:
        step(batch)


def whole_then_split(run, loader, step):
    for batch in loader:
        step(run.split(batch.whole()))


def collected_first(run, loader, step):
    for whole in [batch.whole() for batch in loader]:
        step(run.split(whole))


def beside_another_batch(run, loader, step):
    batches = [run.split(torch.zeros(3)) for _ in range(3)]
    for batch, other in zip(batches, loader, strict=False):
        step(batch, other.whole())


def with_looks_on_one_process(run, loader, step):
    if run.is_main:
        next(iter(loader)).whole()
    directly(run, loader, step)
    if run.is_main:
        [batch.whole() for batch in loader]


def test_a_pass_that_was_used_whole_is_followed_by_a_new_one():
    def job():
        uses = directly, whole_then_split, collected_first, beside_another_batch
        found = [passes(use, shuffle=True) for use in (*uses, with_looks_on_one_process)]
        return found + [passes(use, shuffle=True, plain_loop=True) for use in uses]

    expected, *others = same_everywhere(job, layouts=LAYOUTS)
    assert len({value for epoch in expected for value in epoch}) == 36
    assert others == [expected] * len(others)


@pytest.mark.parametrize("use", [whole_then_split, collected_first])
def test_such_a_pass_is_resumed_exactly(use, tmp_path):
    assert Job(1, passes, use, Augmented, tmp_path, 5).wait()[0].status == 75
    assert results(2, passes, use, Augmented, tmp_path)[0] == results(1, passes, directly)[0]


class Streaming(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(12.0)[:, None])


def test_a_transform_gets_the_whole_batch():
    def mix(x):
        return x - x.mean() + 100 * torch.rand(())

    def job():
        options = {"data": lambda: torch.arange(12.0)[:, None], "transform": mix}
        found = passes(directly, **options)
        assert passes(directly, **options, num_workers=1) == found
        assert passes(whole_then_split, **options) == found
        assert passes(directly, Streaming, transform=mix) == found
        with pytest.raises(samestep.SamestepError, match="made 3 rows of 4"):
            passes(directly, transform=lambda x: x[1:])
        return found

    batches = torch.tensor(same_everywhere(job, layouts=LAYOUTS)).view(9, 4)
    torch.testing.assert_close(batches - batches[:, :1], torch.arange(4.0).expand(9, 4))
    assert len(batches[:, 0].unique()) == 9


class Transform:
    """As albumentations' Compose: generators of its own, made once and copied into each worker."""

    def __init__(self, seed):
        self.generators = np.random.default_rng(seed), random.Random(seed), torch.Generator()

    def __call__(self):
        numpy_s, python_s, torch_s = self.generators
        return [numpy_s.random(), python_s.random(), torch.rand((), generator=torch_s).item()]


SHARED = np.random.RandomState()


class OwnGenerators(Augmented):
    def __init__(self):
        self.transforms = [Transform(None), Transform(0)]

    def __getitem__(self, index):
        if not hasattr(self, "late"):
            self.late = np.random.default_rng()
        draws = [*self.transforms[0](), *self.transforms[1](), self.late.random(), SHARED.rand()]
        return torch.tensor([draws[index % 8]], dtype=torch.double)


def test_a_dataset_s_own_generators_never_repeat_and_keep_the_bits():
    def job():
        found = passes(directly, OwnGenerators)
        assert passes(directly, OwnGenerators, num_workers=2) == found
        return found

    assert len({value for epoch in same_everywhere(job, layouts=LAYOUTS) for value in epoch}) == 36


def test_a_generator_that_cannot_be_reached_is_refused():
    class Hidden(Augmented):
        def __init__(self):
            self.draws = itertools.starmap(random.Random(0).random, itertools.repeat(()))

        def __getitem__(self, index):
            return torch.tensor([next(self.draws)])

    def job():
        with pytest.raises(samestep.SamestepError, match="Hidden gave two values for one sample"):
            passes(directly, Hidden, num_workers=1)
        run, weight = samestep.Run(deterministic=False), nn.Parameter(torch.ones(()))
        run.track(weight=weight)
        run.backward(lambda x: weight * x.sum(), next(iter(run.loader(Hidden(), 4, num_workers=1))))

    results(1, job)


def test_a_worker_starts_with_a_seed_of_the_run_the_pass_and_the_process(tmp_path):
    def note(_):
        (tmp_path / str(get_worker_info().seed)).touch(exist_ok=False)

    def job(seed):
        with samestep.Run(lanes=2, seed=seed) as run:
            run.track(weight=(weight := nn.Parameter(torch.ones(()))))
            loader = run.loader(Augmented(), 12, num_workers=2, worker_init_fn=note)
            for _ in run.epochs(2):
                for batch in loader:
                    run.backward(lambda _: weight * 1, batch)

    results(2, lambda: [job(1), job(2)])
    assert len(os.listdir(tmp_path)) == 2 * 2 * 2 * 2


class Curriculum(Augmented):
    def __getitem__(self, index):
        return torch.tensor([self.epoch, os.getpid()])[index % 2][None]


def test_persistent_workers_stay_until_the_dataset_changes():
    def epoch_0_twice(run, loader, step):
        loader.dataset.epoch //= 2
        directly(run, loader, step)

    options = {"num_workers": 1, "persistent_workers": True}
    (found,) = results(1, lambda: passes(epoch_0_twice, Curriculum, **options))
    assert [epoch[0] for epoch in found] == [0, 0, 1]
    assert found[0][1] == found[1][1] != found[2][1]


def test_update_bn_shows_its_fix_which_works():
    def job():
        run, data = samestep.Run(lanes=2), torch.randn(8, 3)
        model, loader = nn.Sequential(nn.Identity(), nn.BatchNorm1d(3)), run.loader(data, 4)
        for each, device in (
            (nn.Sequential(nn.Linear(3, 3), model), None),
            (model, None),
            (model, "cpu"),
        ):
            with pytest.raises(samestep.SamestepError, match=r"batch\.whole\(\) for batch"):
                update_bn(loader, each, device)
        update_bn((batch.whole() for batch in loader), model)
        torch.testing.assert_close(model[1].running_mean, data.mean(0))

    results(1, job)
