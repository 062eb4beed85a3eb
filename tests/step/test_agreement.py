"""What differs between processes gives the one-process result, or stops with its name and line."""

import inspect
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from processes import Job, results, same_everywhere
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset, random_split

import samestep


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.1))
        self.register_buffer("temperature", torch.ones(()))
        self.frozen = nn.Parameter(torch.ones(5000), requires_grad=False)

    def forward(self, x):
        return (super().forward(x) * self.frozen[-1] / self.temperature).sin().mean()


def train(on_main, shared_draw=lambda: 1.0):
    with samestep.Run(lanes=2) as run:
        model, x = Net(), torch.randn(8, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        run.track(model=model, optimizer=optimizer, schedule=schedule)
        scores = []
        for step in run.range(4):
            early = shared_draw()
            if step in (1, 2) and run.is_main:
                on_main(model=model, optimizer=optimizer, schedule=schedule)
            weight = early * (shared_draw() if getattr(shared_draw, "again", False) else 1)
            if step == 2:
                scores.append(run.evaluate(lambda x: {"loss": model(x)}, run.split(x)))
            run.step(lambda x, weight=weight: weight * model(x), run.split(x), optimizer)
    return samestep.digest(model), scores


def twice(draw):
    def shared():
        return float(draw())

    shared.again = True
    return shared


IN_THE_LOOP = {
    "lr of optimizer's group 0 is 0.05 on process 0 and 0.1": [
        lambda schedule, **_: schedule.step()
    ],
    "momentum of": [lambda optimizer, **_: optimizer.param_groups[0].update(momentum=0.5)],
    "The mode of model is eval on process 0 and train": [lambda model, **_: model.eval()],
    "model.2.p differs between processes 0 and 1 (0.3 and 0.1)": [
        lambda model, **_: setattr(model[2], "p", 0.3)
    ],
    "model.temperature differs": [lambda model, **_: model.temperature.fill_(2)],
    "model.frozen differs": [lambda model, **_: model.frozen[-1:].zero_()],
    "frozen differs between": [lambda model, **_: model.frozen.data.mul_(0.9)],
    "temperature differs between": [lambda model, **_: model.temperature.data.add_(1)],
    "from torch's generator": [lambda **_: torch.rand(1), twice(lambda: torch.rand(()))],
    "from NumPy's generator": [lambda **_: np.random.rand(), twice(lambda: np.random.rand())],
    "from Python's generator": [lambda **_: random.random(), twice(lambda: random.random())],
    "cudnn.benchmark is True on process 0": [
        lambda **_: setattr(sys.modules["torch.backends.cudnn"], "benchmark", True)
    ],
    "TF32": [lambda **_: torch.set_float32_matmul_precision("high")],
}


def error_of(function, *arguments):
    outcomes = Job(2, function, *arguments).wait()
    assert all("SamestepError" in each.error for each in outcomes), outcomes
    return outcomes[0].error


@pytest.mark.parametrize("text", IN_THE_LOOP)
def test_what_one_process_does_in_the_loop_is_named_with_its_line(text):
    lines, first = inspect.getsourcelines(train)
    branch = first + next(i for i, line in enumerate(lines) if "is_main" in line)
    error = error_of(train, *IN_THE_LOOP[text])
    assert text in error and f"branched on the rank at {__file__}:{branch}" in error


def test_what_does_no_harm_gives_the_one_process_result():
    def sample(model, **_):
        """It draws after the shared draw, and moves batch norm's statistics."""
        model(torch.randn(4, 2))
        model.eval().train()

    same_everywhere(
        train,
        sample,
        lambda: random.random() + torch.rand(()).item(),
        layouts=[(1, "alone"), (2, "shared")],
    )


def test_draws_on_one_process_above_the_loop_stop_only_code_that_uses_what_differs():
    def job():
        run = samestep.Run(lanes=2)
        torch.rand(int(run.is_main))
        model, noise = nn.Linear(2, 1), torch.randn(2)
        run.track(model=model)
        run.backward(lambda x: model(x).mean(), batch := run.split(torch.ones(2, 2)))
        run.evaluate(lambda x: {"output": model(x + noise)}, batch)

    assert "`noise` differs between the processes" in error_of(job)


class Growing(nn.Linear):
    """As with dynamic RoPE, a longer input changes the table for good."""

    def __init__(self):
        super().__init__(2, 1)
        self.length = 0
        self.register_buffer("table", torch.zeros(0))

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x)) / len(x)
        self.output = super().forward(x) * self.table[: len(x), None]
        return self.output.square().mean()


def test_after_a_forward_pass_on_one_process_a_call_has_the_one_process_result():
    def job():
        run, model = samestep.Run(lanes=2), Growing()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.track(model=model, optimizer=optimizer)

        def after_a_pass(rows):
            if run.is_main:
                model(torch.ones(rows, 2))
            return run.split(torch.arange(8.0).view(4, 2))

        figures = [run.step(model, after_a_pass(rows), optimizer).loss for rows in (3, 4, 1)]
        for x in run.parts(after_a_pass(5)):
            model(x).backward()
        figures.append(run.figures())
        with torch.no_grad():
            for x in run.parts(after_a_pass(6)):
                run.record(loss=model(x))
        if run.world_size > 1:
            with pytest.raises(samestep.SamestepError, match="edits its part in place"):
                run.backward(lambda x: model(x.mul_(2)), after_a_pass(7))
        return figures, run.figures(), model.weight.grad.tolist()

    assert results(2, job) == results(1, job) * 2


class ByRank(Dataset):
    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([2.0 * index + self.rank])


class LateDifference(IterableDataset):
    def __iter__(self):
        return (torch.tensor([float(i + (i == 10) * int(os.environ["RANK"]))]) for i in range(12))


def large(rank):
    """Two rows change places, which a plain sum wouldn't show."""
    rows = torch.arange(40000.0).view(200, 200)
    return rows[[rank, 1 - rank, *range(2, 200)]]


ONES = torch.ones(12, 1)
IN_THE_DATA = {
    "a sampler": (lambda run: run.loader(ONES, 4, sampler=range(run.rank, 12, 2)), "choice of"),
    "a batch sampler": (
        lambda run: run.loader(ONES, batch_sampler=[[0, 1], [2, 3 + run.rank]]),
        "The choice of samples, in batch 1",
    ),
    "a dataset": (lambda run: run.loader(ByRank(run.rank), 4), "the dataset's sample 0"),
    "with workers": (lambda run: run.loader(ByRank(run.rank), 4, num_workers=1), "'s sample 0"),
    "tensors": (lambda run: run.loader(TensorDataset(ONES * run.rank), 4), "'s sample 0"),
    "a split": (
        lambda run: run.loader(
            random_split(ONES, [8, 4], torch.Generator().manual_seed(run.rank))[0], 4
        ),
        "make random splits below samestep.Run",
    ),
    "an iterable": (lambda run: run.loader(LateDifference(), 4), "yields, in batch 2"),
    "a stream": (lambda run: run.stream(np.arange(40) + run.rank, 2, 4), "content of the stream"),
    "run.split": (lambda run: [run.split({"text": ["a", str(run.rank)]})], "given to run.split"),
    "a large run.split": (lambda run: [run.split(large(run.rank))], "given to run.split"),
}


def use(make, evaluates=False, **options):
    with samestep.Run(lanes=2, **options) as run:
        weight = nn.Parameter(torch.ones(()))
        run.track(weight=weight)
        if evaluates:
            run.evaluate(lambda _: {}, make(run))
        for batch in () if evaluates else make(run):
            run.backward(lambda _: weight * 1, batch)


@pytest.mark.parametrize("evaluates", [False, True])
def test_data_that_differs_is_named(evaluates):
    def job():
        for name, (make, text) in IN_THE_DATA.items():
            with pytest.raises(samestep.SamestepError, match="differs between") as caught:
                use(make, evaluates)
            assert text in str(caught.value) and f"{__file__}:" in str(caught.value), name

    results(2, job)


def test_without_the_promise_of_equal_bits_it_is_a_notice():
    outcomes = Job(2, lambda: use(IN_THE_DATA["a stream"][0], deterministic=False)).wait()
    assert [each.status for each in outcomes] == [0, 0]
    assert outcomes[0].output.count("the content of the stream") == 1


def test_the_comparison_reads_only_a_few_samples():
    class Counted(ByRank):
        def __len__(self):
            return 400

        def __getitem__(self, index):
            self.rank += 1
            return index

    def job():
        data = Counted(0)
        use(lambda run: run.loader(data, 4))
        return data.rank

    assert results(2, job) == [200 + 2 * 2 + 1] * 2


def test_whether_main_first_fills_a_cache_changes_no_later_draw():
    def draw():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def job(fills):
        run = samestep.Run(lanes=3)
        with run.main_first():
            inside = draw() if fills and run.is_main else None
        after = draw()
        assert after != inside
        return after

    assert results(3, job, True) == results(1, job, False) * 3


def test_a_resume_with_another_random_split_is_refused(tmp_path):
    def job(seed, epochs):
        run, weight = samestep.Run(tmp_path, lanes=2), nn.Parameter(torch.ones(()))
        train = run.loader(random_split(ONES, [8, 4], torch.Generator().manual_seed(seed))[0], 4)
        run.track(weight=weight, train=train)
        for _ in run.epochs(epochs):
            for batch in train:
                run.backward(lambda _: weight * 1, batch)

    results(1, job, 0, 1)
    assert "held-out data" in Job(1, job, 1, 2).wait()[0].error
    results(1, job, 0, 2)


def test_the_launcher_gives_all_processes_one_hash_seed(tmp_path):
    (tmp_path / "show.py").write_text("import os; os.write(1, b'%d ' % hash('samestep'))")
    command = [sys.executable, "-m", "samestep", "run", "-n", "2", tmp_path / "show.py"]
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONHASHSEED"}
    first, second = subprocess.check_output(command, env=environment).split()
    assert first == second
