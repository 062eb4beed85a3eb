import json
from pathlib import Path

import pytest
from small_model import LIBRARIES, Plain, loss_of, network, samples
from torch.utils.data import TensorDataset


def the_usual_calls(example):
    model, plain = network(), Plain()
    names = example(
        **LIBRARIES,
        Net=lambda: model,
        train_set=TensorDataset(*samples(20)),
        test_set=TensorDataset(*samples(11)),
        loss=loss_of(model),
        score=lambda part: {"score": loss_of(model)(part)},
    )
    plain.optimizer.param_groups[0]["momentum"] = 0
    plain.train(2).has_weights_of(model)
    if names["run"].is_main:
        rows = map(json.loads, Path("runs/mine/metrics.jsonl").read_text().splitlines())
        _, last = (row["score"] for row in rows if "score" in row)
        assert last == pytest.approx(plain.loss(samples(11)).item(), rel=1e-5)
