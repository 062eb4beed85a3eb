import torch
from small_model import script


def skipped_steps(example):
    """The first batch overflows, and the two others don't."""
    given = script(precision="fp16")
    scheduler = torch.optim.lr_scheduler.StepLR(given.optimizer, 1)

    def loss(part):
        return given.loss(part) * (0.01 if given.run.steps else 1000.0)

    example(**vars(given) | {"loss": loss}, scheduler=scheduler)
    assert (given.run.steps, scheduler.last_epoch) == (3, 2)
