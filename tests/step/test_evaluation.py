"""Eval mode reaches all that `fn` runs, and each evaluation has random numbers of its own."""

import os
import signal

import pytest
import torch
import torch.nn.functional as F
from processes import Job, results
from torch import nn

import samestep

ONES = torch.ones(40, 8)


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Dropout()

    def encode(self, x):
        return self.noise(self.first(x))

    def noise(self, x):
        return F.dropout(x, 0.5, self.training)

    def reads_its_mode_first(self, x):
        return self.first(F.dropout(x, 0.5, self.training))


def test_a_module_that_is_not_tracked_is_in_eval_mode_and_gets_its_mode_back():
    def job():
        run, model, coder = (
            samestep.Run(lanes=4),
            nn.Sequential(nn.Dropout(), nn.Dropout()),
            Coder(),
        )
        model[1].eval()

        def kept(forward):
            return run.evaluate(lambda x: {"kept": forward(x) != 0}, run.loader(ONES, 20))["kept"]

        assert kept(model) == kept(coder.encode) == 1
        assert 0.1 < kept(lambda x: model.train()(x)) < 0.4
        assert [each.training for each in model.modules()] == [True, True, False] and coder.training
        assert kept(coder.reads_its_mode_first) == 1
        run.ignore(coder)  # so it is found only when it runs
        assert kept(coder.encode) == 1
        with pytest.raises(samestep.SamestepError, match=r"Coder\.reads_its_mode_first has begun"):
            kept(coder.reads_its_mode_first)

    results(2, job)


@pytest.mark.filterwarnings("error")
def test_a_compiled_model_is_not_compiled_again_for_each_evaluation():
    def job():
        run, graphs = samestep.Run(lanes=2), []
        plain = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
        model = torch.compile(plain, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
        for _ in range(3):
            assert run.evaluate(lambda x: {"kept": model(x) != 0}, run.split(ONES))["kept"] == 1
        return len(graphs)

    (outcome,) = Job(1, job).wait()
    assert outcome.value == 1 and "Warning" not in outcome.output, outcome.output


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(1)


def draws_of_evaluations(folder, stop_at=None):
    with samestep.Run(folder, lanes=4) as run:
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer)
        test, found = run.loader(Augmented(), 8), []

        def evaluate():
            scores = run.evaluate(lambda x: {"data": x.mean(), "noise": torch.rand(())}, test)
            found.extend(scores.values())

        for epoch in run.epochs(3):
            evaluate()
            if epoch == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            run.step(lambda x: model(x).mean(), run.split(torch.ones(4, 1)), optimizer)
            evaluate()
            evaluate()
        for _ in run.range(2):
            evaluate()
    return found


def test_each_evaluation_draws_anew_and_the_same_after_a_resume(tmp_path):
    (whole,) = results(1, draws_of_evaluations, None)
    assert len(set(whole)) == len(whole) == 22
    assert [each.status for each in Job(3, draws_of_evaluations, tmp_path, 0).wait()] == [75] * 3
    assert results(2, draws_of_evaluations, tmp_path) == [whole] * 2
