"""Lane code that stands for one device's loop: its lists are whole, and a count is refused."""

from collections import Counter, defaultdict, deque

import pytest
import torch
from processes import results, same_everywhere
from torch import nn

import samestep

LAYOUTS = [(1, "alone"), (3, "shared")]
seen_by_a_helper = 0


class Meter:
    total = 0.0

    def update(self, value):
        self.total = self.total + value


def start():
    run, model = samestep.Run(lanes=4), nn.Linear(1, 1)
    run.track(model=model)
    return run, model, run.loader(torch.arange(11.0)[:, None], 8)


def test_what_a_loop_or_an_evaluation_collects_is_in_the_loader_s_order():
    def job():
        run, model, loader = start()
        rows, last, odd, by_kind, scored = [], deque(maxlen=3), set(), defaultdict(list), []
        for batch in loader:
            for x in run.parts(batch):
                loss = model(x).mean()
                loss += 1
                loss.backward()
                rows.append(x)
                for number in x.long().flatten().tolist():
                    last.append(number)
                    odd.update([number] * (number % 2))
                    by_kind[number % 3].append(number)
        run.evaluate(lambda x: scored.extend(x.flatten().tolist()), loader)
        return torch.cat(rows).flatten().tolist(), list(last), sorted(odd), by_kind[1], scored

    numbers = list(range(11))
    found = same_everywhere(job, layouts=LAYOUTS)
    assert found == (numbers, [8, 9, 10], numbers[1::2], numbers[1::3], numbers)


def test_a_table_by_lane_has_every_lane_s_entry():
    def job():
        run, model, loader = start()
        rows, last = defaultdict(list), {}

        def loss(x):
            rows[samestep.lane().index] += x.flatten().tolist()
            last[samestep.lane().index] = len(x)
            return model(x).mean()

        for batch in loader:
            run.backward(loss, batch)
        return dict(rows), last

    rows, last = same_everywhere(job, layouts=LAYOUTS)
    assert rows == {0: [0, 1, 8], 1: [2, 3, 9], 2: [4, 5, 10], 3: [6, 7]}
    assert last == {0: 1, 1: 1, 2: 1, 3: 2}


def a_variable(run, batch):
    right = 0
    for x in run.parts(batch):
        right += len(x)


def a_tensor(run, batch):
    total = torch.zeros(())
    for x in run.parts(batch):
        total += x.sum()


def an_extreme(run, batch):
    best = -1.0
    for x in run.parts(batch):
        best = max(best, x.max().item())


def a_meter(run, batch):
    meter = Meter()
    for x in run.parts(batch):
        meter.update(x.sum().item())


def a_table(run, batch):
    table = Counter()
    for x in run.parts(batch):
        table["rows"] += len(x)


def a_filled_tensor(run, batch):
    outputs = torch.zeros(11)
    for x in run.parts(batch):
        outputs[x.long().flatten()] = 1 + x.flatten()


def a_global(run, batch):
    def note(x):
        global seen_by_a_helper
        seen_by_a_helper += len(x)

    for x in run.parts(batch):
        note(x)


def in_an_evaluation(run, batch):
    calls = 0

    def score(_):
        nonlocal calls
        calls += 1

    run.evaluate(score, [batch])


COUNTS = {
    a_variable: "right",
    a_tensor: "total",
    an_extreme: "best",
    a_meter: "meter.total",
    a_table: "table.rows",
    a_filled_tensor: "outputs",
    a_global: "seen_by_a_helper",
    in_an_evaluation: "calls",
}


def test_a_count_is_refused_by_its_name():
    def job():
        run, _, loader = start()
        for count, name in COUNTS.items():
            with torch.no_grad(), pytest.raises(samestep.SamestepError, match=f"`{name}`.*--ranks"):
                count(run, next(iter(loader)))

    results(1, job)


def test_an_edit_of_lane_0_s_value_that_is_no_reset_is_refused():
    def job():
        run, model, loader = start()
        model.level = 1.0

        def loss(x):
            model.level += x.sum().item()
            return model(x).mean()

        run.backward(loss, batch := next(iter(loader)))
        model.level *= 0.7
        with pytest.raises(samestep.SamestepError, match=r"its own model\.level.*--ranks"):
            run.backward(loss, batch)

    results(1, job)


def test_equal_values_are_held_once():
    def job():
        run, model, loader = start()

        def loss(x):
            model.mask, model.rank = torch.ones(5000), [samestep.lane().index // 3]
            return model(x).mean()

        run.backward(loss, next(iter(loader)))
        return {k: [path for _, path in v] for k, v in run.engine.tracked.own.by_lane.items()}

    assert results(1, job) == [{1: [], 2: [], 3: [("rank",)]}]
