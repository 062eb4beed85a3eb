import torch
from small_model import Plain, script, sgd, two_players
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau


def counting_in_steps(example):
    given, plain = script(), Plain()
    example(**vars(given), scheduler=ExponentialLR(given.optimizer, 0.9))
    scheduler = ExponentialLR(plain.optimizer, 0.9)
    for step in range(100):
        plain.step(plain.batches[step % 3])
        scheduler.step()
    plain.has_weights_of(given.model)


def early_stopping(example):
    """The score is best after the second epoch, so the seventh is the last, on any start."""

    def start():
        given = script(folder="runs/early")
        with given.run as run:
            found = example(
                **vars(given),
                plateau=ReduceLROnPlateau(given.optimizer, patience=3),
                score=lambda part: {"loss": abs(run.steps - 6.0)},
                valid=run.loader(torch.zeros(4), 4),
            )
            assert found["scores"] == [3, 0, 3, 6, 9, 12, 15]
        plain.has_weights_of(given.model)

    plain = Plain().train(6)
    plain.optimizer.param_groups[0]["lr"] *= 0.1
    plain.train()
    start()
    start()


def phases(example):
    given, plain = script(), Plain()
    example(**vars(given), head_optimizer=sgd([given.model.bias]))
    plain.train(2, sgd([plain.model.bias])).train(3).has_weights_of(given.model)


def one_batch_twice(example):
    """The page asserts the count."""
    given = script()
    example(**vars(given), **two_players(given.model))


def one_batch_in_a_loop(example):
    given, plain = script(), Plain()
    example(**vars(given))
    for _ in range(5):
        plain.step(plain.batches[0])
    plain.has_weights_of(given.model)
