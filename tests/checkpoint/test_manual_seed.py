"""The script's own `torch.manual_seed` is used or refused."""

import functools
import os

import pytest
import torch
from earlier_releases import as_released
from processes import Job, failure, results, same_everywhere
from torch import nn
from torch.utils.data import random_split

import samestep

refused = functools.partial(pytest.raises, samestep.SamestepError)


def train(out=None, above=None, epochs=2, at=(), **options):
    """`at` has the script's own code for some of its places."""

    def reach(place):
        dict(at).get(place, bool)()

    if above is not None:
        torch.manual_seed(above)
    reach("above")
    with samestep.Run(out, lanes=3, progress=False, **options) as run:
        reach("below")
        model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        loader = run.loader(torch.arange(24.0).view(12, 2), 6, shuffle=True)
        run.track(model=model, optimizer=optimizer)
        reach("tracked")
        for _ in run.epochs(epochs):
            reach("epoch")
            for batch in loader:
                run.step(lambda x: model(x).mean(), batch, optimizer)
            reach("epoch's end")
        reach("end")
    return samestep.digest(model)


def seeding(seed, then=bool):
    return lambda: (torch.manual_seed(seed), then())


def quietly(job):
    [outcome] = Job(1, job).wait()
    assert outcome.status == 0 and "manual_seed" not in outcome.output, outcome.output


def test_a_seed_above_run_is_the_run_s_and_holds_for_the_next_run():
    def job():
        given = [train(seed=seed) for seed in range(3)]
        assert train() == given[0] and len(set(given)) == 3
        assert [train(above=1), train(above=2), train()] == [given[1], given[2], given[2]]
        assert train(above=1, seed=1) == given[1] and train(seed=0) == given[0]

    quietly(job)


def test_the_main_process_s_seed_counts():
    def job():
        mine = 5 + int(os.environ["RANK"])
        found = train(above=mine), train(above=mine, seed=5), train(seed=5)
        return {*found, train(seed=5, at={"tracked": seeding(mine)})}

    assert len(same_everywhere(job, layouts=[(1, "alone"), (3, "shared")])) == 1


def test_a_seed_that_would_be_overridden_is_refused():
    def job():
        with refused(match=r"manual_seed\(3\) comes below Run.*Move the call above"):
            train(at={"below": seeding(3)})
        for place in "tracked", "epoch":
            with refused(match=r"manual_seed\(4\) below Run has no effect"):
                train(seed=1, at={place: seeding(4)})
        with refused(match=r"manual_seed\(1\), and Run has seed=2"):
            train(above=1, seed=2)

    results(1, job)
    assert "has no effect" in failure(2, lambda: train(at={"tracked": seeding(4)}))


def test_a_seed_that_has_its_use_is_left_alone(tmp_path):
    def job():
        plain, sample = train(), seeding(7, lambda: torch.randn(3))
        for place in "tracked", "epoch", "epoch's end", "end":
            assert train(at={place: sample}) == plain
        assert train() == plain  # the last sample's seed is not the next run's
        assert train(seed=0, at={"above": sample}) == plain
        train(seed=3, at={"below": seeding(3), "tracked": seeding(3)})
        split = {"below": seeding(7, lambda: random_split(range(9), [4, 5]))}
        train(tmp_path, epochs=1, at=split)
        assert train(tmp_path, at=split) == train(at=split)
        assert len({train(seed=0, at={"below": seeding(seed)}) for seed in (1, 2)}) == 2

    quietly(job)


def test_a_used_folder_refuses_another_seed_but_can_be_looked_at(tmp_path):
    def look():
        torch.manual_seed(9)
        with samestep.Run(tmp_path) as run:
            run.track(
                model=(model := nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 1)))
            )
        return samestep.digest(model)

    def job():
        first = train(tmp_path, above=1)
        with refused(match="seed was 1 and is now 2"):
            train(tmp_path, above=2)
        assert look() == first
        assert train(tmp_path, above=1, epochs=3) == train(seed=1, epochs=3)

    results(1, job)


@pytest.mark.parametrize(
    "script", [{"above": 42}, {"above": 42, "seed": 0}, {"at": {"below": seeding(42)}}]
)
def test_a_run_whose_seed_an_earlier_release_overrode_goes_on_with_its_own(script, tmp_path):
    def job():
        whole = train(seed=0, epochs=3)
        train(tmp_path, seed=0, epochs=1)
        as_released(tmp_path)
        train(tmp_path, **script)
        assert train(tmp_path, epochs=3, **script) == whole

    results(1, job)
