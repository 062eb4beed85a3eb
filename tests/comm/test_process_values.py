"""`run.gather`, `run.broadcast` and `run.reduce`, which work across processes."""

import numpy as np
import pytest
import torch
from processes import FEW_LAYOUTS, results

import samestep


def exchange():
    run = samestep.Run(lanes=3)
    rank, ranks = run.rank, range(run.world_size)

    def value(rank):
        return {"rows": torch.arange(rank), (1, 2): np.float32(rank), "text": "é" * 2000 * rank}

    gathered = run.gather(value(rank))
    # Only the main process's value is looked at.
    sent = run.broadcast(value(2) if run.is_main else object())
    for _ in range(2):  # the values must outlive the transport's buffers
        run.gather(torch.zeros(5000))
    for got, wanted in zip([*gathered, sent], map(value, [*ranks, 2]), strict=True):
        assert torch.equal(got.pop("rows"), wanted.pop("rows"))
        assert got == wanted

    numbers = [r + 0.1 for r in ranks]
    assert run.reduce(rank + 0.1) == sum(numbers)
    assert run.reduce([rank + 0.1, 1], "max") == [numbers[-1], 1]
    assert run.reduce(rank, "mean") == sum(ranks) / len(ranks)
    assert repr(run.reduce(2**60 + rank, "min")) == repr(2**60)
    assert repr(run.reduce(True)) == repr(len(ranks))
    mine = torch.full((2,), rank + 1.0, requires_grad=True)
    total = run.reduce(mine)
    torch.testing.assert_close(total, torch.full((2,), sum(ranks) + len(ranks) + 0.0))
    assert total.data_ptr() != mine.data_ptr()


@pytest.mark.parametrize(("count", "transport"), FEW_LAYOUTS)
def test_values_pass_between_processes(count, transport):
    results(count, exchange, transport=transport)


def test_mistakes_name_the_fix():
    def job():
        run = samestep.Run(lanes=2)
        batch = run.split(torch.zeros(2))
        mistakes = {
            r"\[1\] on process 0, \[2\] on process 1": lambda: run.reduce(torch.ones(run.rank + 1)),
            "not 'median'": lambda: run.reduce(1, "median"),
            "needs a number or a tensor": lambda: run.reduce({"loss": 1.0}),
            "can't store or send": lambda: run.gather(object()),
            "process 1: broadcast": lambda: (run.broadcast if run.rank else run.gather)(1),
            "Call it from the loop": lambda: run.evaluate(lambda _: run.reduce(1), [batch]),
        }
        for words, mistake in mistakes.items():
            with pytest.raises(samestep.SamestepError, match=words):
                mistake()

    results(2, job)
