"""Eval mode reaches all that `fn` runs, and each evaluation has random numbers of its own."""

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
