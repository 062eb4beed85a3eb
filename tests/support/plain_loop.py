"""Runs one training script twice: under samestep, and as plain PyTorch on whole batches."""

import warnings
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from processes import results
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep


class Plain:
    """Has `Run`'s methods, and none of its code."""

    def loader(self, dataset, batch_size, **options):
        return DataLoader(dataset, batch_size, **options)

    def split(self, batch):
        return batch

    def track(self, **objects):
        pass

    def backward(self, fn, batch):
        loss = fn(batch)
        loss = loss.value if isinstance(loss, samestep.Mean) else loss
        loss.backward()
        return SimpleNamespace(loss=loss.item())

    def step(self, fn, batch, optimizer, clip=None):
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        optimizer.zero_grad()
        result = self.backward(fn, batch)
        gradients = [each.grad.to_dense() for each in parameters if each.grad is not None]
        result.grad_norm = sum(float(each.abs().square().sum()) for each in gradients) ** 0.5
        if clip:
            nn.utils.clip_grad_norm_(parameters, clip)
        optimizer.step()
        optimizer.zero_grad()
        return result


def samples(count=29):
    return TensorDataset(torch.randn(count, 6, dtype=torch.float64), torch.randint(3, (count,)))


def mlp(bias=True):
    return nn.Sequential(nn.Linear(6, 37, bias), nn.Tanh(), nn.Linear(37, 3, bias)).double()


def classify(model):
    return lambda part: F.cross_entropy(model(part[0]), part[1])


def fit(run, model, optimizer, fn=None, data=None, batch_size=11, clip=None, after=lambda: None):
    """Two passes, and what they leave. By default the last batch is short and lanes are uneven."""
    loader = run.loader(data or samples(), batch_size)
    run.track(model=model, optimizer=optimizer)
    figures = []
    for _ in range(2):
        for batch in loader:
            result = run.step(fn or classify(model), batch, optimizer, clip=clip)
            figures.append([result.loss, result.grad_norm])
            after()
    return {"weights": dict(model.state_dict()), "figures": figures}


def _all_cases(cases, options):
    warnings.filterwarnings("error", message=".*lr_scheduler")
    found = {}
    with samestep.Run(**{"lanes": 4, "seed": 0, **options}) as run:
        for name, case in cases.items():
            torch.manual_seed(1)
            try:
                found[name] = case(run)
            except Exception as error:
                raise AssertionError(f"in the case {name!r}") from error
    return found


class Comparison:
    """Runs all the cases in one job for each layout, since joining costs more than they do."""

    def __init__(self, cases, layouts=((1, "alone"), (2, "network"), (3, "shared")), **options):
        self._cases = cases
        self._found = [
            each
            for count, transport in layouts
            for each in results(count, _all_cases, cases, options, transport=transport)
        ]

    def same_bits(self, name):
        for found in self._found:
            torch.testing.assert_close(found[name], self._found[0][name], rtol=0, atol=0)
        return self._found[0][name]

    def check(self, name, tolerance=1e-10):
        ours = self.same_bits(name)
        with torch.random.fork_rng():
            torch.manual_seed(1)
            plain = self._cases[name](Plain())
        torch.testing.assert_close(ours, plain, rtol=0, atol=tolerance)
