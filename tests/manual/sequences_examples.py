import pytest
import torch
import torch.nn.functional as F
from small_model import LIBRARIES

import samestep


def a_recurrent_model(example):
    """Block by block with a carried state, the test's loss is that of the text in one piece."""
    names = example()
    tokens = torch.tensor(list(names["text"][720:]))
    embed, gru, head = names["model"]
    expected = F.cross_entropy(head(gru(embed(tokens[:-1]))[0]), tokens[1:]).item()
    found = names["run"].evaluate(names["loss"], names["test"])["loss"]
    assert found == pytest.approx(expected, rel=1e-4) and found < 1


def rows_and_blocks(example):
    """The page has what it prints."""
    example(**LIBRARIES, run=samestep.Run(lanes=4))
