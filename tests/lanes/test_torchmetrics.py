"""torchmetrics objects that lanes update hold what one process would on whole batches."""

import pytest
import torch
from processes import results, same_everywhere
from torch import nn
from torch.utils.data import TensorDataset

import samestep

LAYOUTS = [(1, "alone"), (3, "shared")]


def data():
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(22, generator=generator)
    return TensorDataset(scores, (scores + torch.rand(22, generator=generator) > 1).long())


def test_metrics_in_an_evaluation_equal_those_of_one_process():
    def job():
        import torchmetrics as tm

        def made():
            kinds = tm.Precision, tm.Recall, tm.AUROC, tm.F1Score
            return tm.MetricCollection([each("binary") for each in kinds]), tm.PearsonCorrCoef()

        run, (collection, pearson) = samestep.Run(lanes=4), made()
        order, most = tm.CatMetric(), tm.MaxMetric()
        run.track(collection=collection)

        def score(part):
            x, y = part
            collection.update(x, y)
            order.update(x)
            samestep.all_reduce(x.sum())  # the lanes take turns here
            pearson(x, y.float())
            most(x)

        x, y = data().tensors
        for _ in range(2):
            for each in (collection, pearson, order, most):
                each.reset()
            run.evaluate(score, run.loader(data(), 10))
            found = {**collection.compute(), "pearson": pearson.compute()}
            plain = made()
            torch.testing.assert_close(found, {**plain[0](x, y), "pearson": plain[1](x, y.float())})
            assert order.compute().equal(x) and most.compute() == x.max()
        window = tm.RunningMean(3)
        with pytest.raises(samestep.SamestepError, match="RunningMean keeps a window"):
            run.evaluate(lambda part: window.update(part[0]), run.loader(data(), 10))
        return {name: value.item() for name, value in found.items()}

    same_everywhere(job, layouts=LAYOUTS)


def test_a_tracked_metric_resumes_on_another_count(tmp_path):
    def job(steps):
        import torchmetrics as tm

        run, model, mean = samestep.Run(tmp_path, lanes=4), nn.Linear(1, 1), tm.MeanMetric()
        run.track(model=model, mean=mean)
        for step in run.range(steps):
            for x in run.parts(run.split(data().tensors[0][step * 5 : step * 5 + 5])):
                mean.update(x)
                model(x[:, None]).mean().backward()
        return mean.compute().item()

    results(3, job, 2)
    assert results(2, job, 4) == [pytest.approx(data().tensors[0][:20].mean().item())] * 2
