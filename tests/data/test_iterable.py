"""Loaders over an `IterableDataset`."""

import os
import random

import pytest
import torch
from loop_checks import classifier, one_result, points, stop
from processes import Job, failure, results
from torch.utils.data import IterableDataset

import samestep

POINTS = points(23)


class Shuffled(IterableDataset):
    """It has no length, can't seek, and draws from the global generators."""

    def __iter__(self):
        for index in random.sample(range(23), 23):
            inputs, label = POINTS[index]
            yield inputs + 0.1 * torch.randn(6), label, index


class Seekable(IterableDataset):
    """It goes back to its beginning when it runs out."""

    position = reads = 0

    def __iter__(self):
        while self.position < 23:
            index, self.position, self.reads = self.position, self.position + 1, self.reads + 1
            yield POINTS[index][0] + 0.1 * torch.randn(6), POINTS[index][1], index
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Lagging(Seekable):
    """Its state doesn't count the sample that it has just yielded."""

    def __iter__(self):
        while self.position < 23:
            yield *POINTS[self.position], self.position
            self.position += 1


def train(out, dataset, looks=False, epochs=2):
    run = samestep.Run(out, lanes=4)
    loader, again = run.loader(dataset, 5), run.loader(dataset, 7)
    run.track(loader=loader)
    model, optimizer, loss = classifier(run)

    def with_indices(part):
        return {"loss": loss(part), "indices": samestep.Cat(part[2])}

    for _ in run.epochs(epochs):
        for batch in loader:
            indices = run.step(with_indices, batch, optimizer).metrics["indices"]
            run.state.setdefault("indices", []).extend(indices.tolist())
            if looks:
                run.evaluate(with_indices, again if batch.index % 2 else loader)
    return samestep.digest(model), run.state["indices"]


def test_a_source_that_cannot_seek_has_one_digest_and_a_new_order_in_each_pass(tmp_path):
    _, indices = one_result(tmp_path, train, Shuffled(), stops=[2, 3, 1])
    assert sorted(indices[:23]) == sorted(indices[23:]) == list(range(23))
    assert indices[:23] != indices[23:]


def test_a_source_with_a_state_has_one_digest_even_if_stopped_after_its_last_batch(tmp_path):
    assert one_result(tmp_path, train, Seekable(), stops=[2, 3, 1])[1] == [*range(23)] * 2


def test_evaluating_on_a_source_with_a_state_does_not_move_its_training_pass(tmp_path):
    stop(2, 3, train, tmp_path, Seekable(), True)
    assert (
        results(3, train, tmp_path, Seekable(), True)[0] == results(1, train, None, Seekable())[0]
    )


def test_a_resume_seeks_where_it_can_and_says_when_it_replays(tmp_path):
    def reads(out, dataset):
        assert sorted(train(out, dataset, epochs=1)[1]) == list(range(23))
        return getattr(dataset, "reads", None)

    outcomes = []
    for dataset in (Seekable(), Shuffled(), Lagging()):
        stop(1, 3, reads, out := tmp_path / type(dataset).__name__, dataset)
        outcomes += Job(1, reads, out, dataset).wait()
    assert outcomes[0].value == 23 - 15 + 3 * 5  # the trial of its state takes three batches
    assert ["reading 3 batches" in each.output for each in outcomes] == [False, True, True]


def test_a_source_that_differs_between_the_processes_is_refused():
    class Sharded(IterableDataset):
        def __iter__(self):
            return ((*POINTS[i], i) for i in range(int(os.environ["RANK"]), 20, 2))

    assert "What the IterableDataset yields, in batch 0" in failure(2, train, None, Sharded())


def test_length_drop_last_and_refused_arguments():
    class Sized(Shuffled):
        def __len__(self):
            return 23

    def program():
        run = samestep.Run(lanes=2)
        assert [batch.size for batch in run.loader(Shuffled(), 10)] == [10, 10, 3]
        assert [batch.size for batch in run.loader(Shuffled(), 10, drop_last=True)] == [10, 10]
        assert [len(run.loader(Sized(), 10, drop_last=drop)) for drop in (False, True)] == [3, 2]
        with pytest.raises(TypeError):
            len(run.loader(Shuffled(), 10))
        with pytest.raises(samestep.SamestepError, match="takes no shuffle"):
            run.loader(Shuffled(), 10, shuffle=True)
        with pytest.raises(samestep.SamestepError, match=r"give each to run\.split"):
            run.loader(Shuffled(), None)

    results(1, program)
