"""Each set is one batch, so that a plain loop needn't shuffle alike.

tests/release/test_migration.py runs the first diff's old side too, and resumes both.
"""

import sys
from types import SimpleNamespace

from small_model import LIBRARIES, Plain, network, samples
from torch.utils.data import TensorDataset


def trained(count, momentum):
    plain = Plain(count)
    plain.optimizer.param_groups[0]["momentum"] = momentum
    for _ in range(5):
        plain.step(plain.whole)
    return plain


def from_a_plain_loop(example):
    data = TensorDataset(*samples(64))
    sys.modules["mine"] = SimpleNamespace(Net=network, train_set=data, test_set=data)
    trained(64, momentum=0.9).has_weights_of(example()["model"])


def from_ddp(example):
    names = example(**LIBRARIES, seed=1, Net=network, train_set=TensorDataset(*samples(128)))
    trained(128, momentum=0).has_weights_of(names["model"])
