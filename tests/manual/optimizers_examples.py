import torch
from small_model import Plain, is_close, script, sgd, two_players
from torch import nn


def scheduler_and_clipping(example):
    given, plain = script(tracks=False), Plain()
    example(**vars(given))
    scheduler = torch.optim.lr_scheduler.StepLR(plain.optimizer, step_size=2, gamma=0.5)
    for batch in plain.batches:
        plain.step(batch, clip=1.0)
        scheduler.step()
    plain.has_weights_of(given.model)


def edited_gradients(example):
    given, plain = script(), Plain()
    example(**vars(given))
    for batch in plain.batches:
        plain.optimizer.zero_grad()
        plain.loss(batch).backward()
        nn.utils.clip_grad_value_(plain.model.parameters(), 0.1)
        plain.optimizer.step()
    plain.has_weights_of(given.model)


def accumulation(example):
    given, plain = script(64), Plain(64)
    example(**vars(given))
    for batch in zip(*(each.split(32) for each in plain.whole), strict=True):
        plain.step(batch)
    plain.has_weights_of(given.model)


def two_losses(example):
    given, plain = script(), Plain()
    example(**vars(given), **two_players(given.model))
    players = two_players(plain.model)
    for batch in plain.batches:
        for name in ("critic", "generator"):
            plain.model.zero_grad()
            players[f"{name}_loss"](batch).backward()
            players[f"{name}_optimizer"].step()
    plain.has_weights_of(given.model)


def one_loss(example):
    given, plain = script(), Plain()
    weight, bias = sgd([given.model.weight]), sgd([given.model.bias])
    example(**vars(given), weight_optimizer=weight, bias_optimizer=bias)
    for batch in plain.batches:
        plain.step(batch, clip=1.0)
    plain.has_weights_of(given.model)


def own_checkpoint(example):
    given, plain = script(), Plain().train()
    for batch in given.train:
        given.run.step(given.loss, batch, given.optimizer)
    example(**vars(given))
    if given.run.is_main:
        saved = torch.load("last.pth")
        assert is_close(saved["model"], plain.model.state_dict())
        assert is_close(saved["optimizer"]["state"], plain.optimizer.state_dict()["state"])
