"""The checks of README.md."""

import re
import shutil
from pathlib import Path

from small_model import LIBRARIES, Plain, network, samples
from torch.utils.data import TensorDataset


def a_plain_loop(example):
    """The set is one batch, so the shuffle doesn't matter."""
    names = example(**LIBRARIES, Net=network, train_set=TensorDataset(*samples(50)))
    plain = Plain(50)
    for _ in range(10):
        plain.step(plain.whole)
    plain.has_weights_of(names["model"])


def an_unedited_script(example):
    shutil.copy(Path(__file__).parents[2] / "examples/plain_ddp.py", "train.py")
    printed = example(replacements={"--ranks 8": "--ranks 3"})
    assert re.fullmatch(r"samestep: .* digest \w{16}", printed.splitlines()[-1])


an_unedited_script.processes = 0
