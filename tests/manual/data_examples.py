import contextlib
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from small_model import LIBRARIES, network, sgd
from torch import nn
from torch.utils.data import TensorDataset

import samestep


def mixup(example):
    """Each input equals its label, and some partners come from another lane."""
    dataset = TensorDataset(torch.eye(32), torch.eye(32))
    train = example(**LIBRARIES, run=samestep.Run(lanes=4), dataset=dataset)["train"]
    inputs, labels = next(iter(train)).whole()
    assert torch.equal(inputs, labels) and torch.allclose(labels.sum(1), torch.ones(32))
    assert int(labels[:8].any(0).sum()) > 8


def a_stream_with_state(example):
    def start(last_step):
        """Gives the samples that were trained on, and how many the dataset was asked for."""

        def loss(part):
            return {"loss": model.bias.sum(), "samples": samestep.Cat(part)}

        def counting(dataset):
            for sample in plain_iter(dataset):
                read.append(sample)
                yield sample

        trained, read = [], []
        with contextlib.suppress(SystemExit), samestep.Run("runs/squares", lanes=4) as run:
            model = network()
            run.track(model=model, optimizer=(optimizer := sgd(model.parameters())))
            names = example(**LIBRARIES, run=run)
            plain_iter, names["Squares"].__iter__ = names["Squares"].__iter__, counting
            for _ in run.epochs(2):
                for batch in names["train"]:
                    trained += run.step(loss, batch, optimizer).metrics["samples"].tolist()
                    if run.steps == last_step:
                        os.kill(os.getpid(), signal.SIGTERM)
        return trained, len(read)

    squares = [number**2 for number in range(20)]
    assert start(1) == (squares[:8], 12)  # a stop comes after the next step, and tries one more
    # The resume brings both lists back, and its trial of the state takes three batches.
    assert start(None) == (squares * 2, 40 + 3 * 4)


def a_recurrent_model(example):
    """Block by block with a carried state, the test's loss is that of the text in one piece."""
    run, text = samestep.Run(lanes=4), b"the quick brown fox jumps over the lazy dog. " * 20
    embed, gru, head = nn.Embedding(256, 32), nn.GRU(32, 32, batch_first=True), nn.Linear(32, 256)
    model = nn.ModuleList([embed, gru, head])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    run.track(model=model, optimizer=optimizer)
    names = example(**LIBRARIES, run=run, text=text[:720], embed=embed, gru=gru, head=head)
    for _ in run.epochs(2):
        for batch in names["train"]:
            run.step(names["loss"], batch, optimizer, clip=1.0)
    tokens = torch.tensor(list(text[720:]))
    expected = F.cross_entropy(head(gru(embed(tokens[:-1]))[0]), tokens[1:]).item()
    test = run.stream(tokens, rows=1, block=10)
    found = run.evaluate(lambda part: {"loss": names["loss"](part)}, test)["loss"]
    assert found == pytest.approx(expected, rel=1e-4) and found < 1
