from pathlib import Path

import pytest
import torch
from small_model import script

import samestep

PAGE = Path(__file__).parents[2] / "docs" / "lanes.md"


def a_scheduler_on_one_process(example):
    given = script()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(given.optimizer, 0.5)
    with pytest.raises(samestep.SamestepError) as caught:
        example(**vars(given), scheduler=scheduler)
    assert given.run.steps == 1
    difference = str(caught.value).partition(". ")[0]
    assert difference.startswith("lr of") and difference in " ".join(PAGE.read_text().split())
