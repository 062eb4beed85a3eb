"""The checks of README.md."""

from small_model import LIBRARIES, Plain, network, samples
from torch.utils.data import TensorDataset


def a_plain_loop(example):
    """The set is one batch, so the shuffle doesn't matter."""
    names = example(**LIBRARIES, Net=network, train_set=TensorDataset(*samples(50)))
    plain = Plain(50)
    for _ in range(10):
        plain.step(plain.whole)
    plain.has_weights_of(names["model"])


def a_whole_script(example):
    names = example()
    run, model = names["run"], names["model"]
    right = model(names["inputs"][1000:]).argmax(1) == names["labels"][1000:]
    accuracy = run.evaluate(names["score"], names["test"])["test/accuracy"]
    assert accuracy == right.sum().item() / 200 > 0.9
