from pathlib import Path

import pytest
import torch
from small_model import Plain, script

import samestep

PAGE = Path(__file__).parents[2] / "docs" / "agreement.md"


def a_scheduler_on_one_process(example):
    given = script()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(given.optimizer, 0.5)
    with pytest.raises(samestep.SamestepError) as caught:
        example(**vars(given), scheduler=scheduler)
    assert given.run.steps == 1
    difference = str(caught.value).splitlines()[0]
    assert difference.startswith("lr of") and difference in " ".join(PAGE.read_text().split())


def sampling_on_one_process(example):
    given = script()
    example(**vars(given))
    Plain().train(2).has_weights_of(given.model)
    assert not given.run.is_main or torch.load("samples-1.pt").shape == (4, 3)
