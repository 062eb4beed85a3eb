"""Scripts whose callbacks, losses and variables have state. Each imports its own framework."""

import copy
import itertools
import os
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import samestep
from samestep import SamestepError


class Temperature(nn.Module):
    """A loss's state, which each lane writes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(()))
        self.calls = 0

    def forward(self, logits):
        self.calls += 1
        self.center.lerp_(logits.detach().mean(), 0.5)
        return (logits - self.center).square().mean() / self.calls


def average(shadow, model):
    with torch.no_grad():
        for old, new in zip(shadow, model.parameters(), strict=True):
            old.lerp_(new, 0.3)


def with_trainer(folder, checkpoint=None):
    import transformers as hf
    from trainer_scripts import gpt2, trainer_for

    steps, history = 0, []

    class Loss:
        calls = 0

        def __call__(self, outputs, labels, num_items_in_batch):
            self.calls += 1
            extra = temperature(outputs.logits) * trainer.weight
            return outputs.logits.square().mean() * min(1, self.calls / 5) + extra

    class Watch(hf.TrainerCallback):
        best, is_main = 1e9, True

        def on_train_begin(self, args, state, control, model, **_):
            self.shadow = [each.detach().clone() for each in model.parameters()]
            self.first = self.shadow[0].sum().item()
            self.epochs, self.began, self.is_new = 0, time.time(), False
            self.is_main, self.processes = (
                state.is_world_process_zero,
                int(os.environ["WORLD_SIZE"]),
            )

        def on_epoch_begin(self, *_, **__):
            self.epochs, self.is_new = self.epochs + 1, True

        def on_step_end(self, args, state, control, model, **_):
            nonlocal steps
            assert self.is_main == state.is_world_process_zero
            assert self.processes == int(os.environ["WORLD_SIZE"])
            steps, self.is_new = steps + 1 + self.is_new, False
            average(self.shadow, model)
            control.should_epoch_stop = state.global_step == 4  # the epoch has five

        def on_epoch_end(self, *_, **__):
            trainer.weight *= 0.5

        def on_save(self, *_, **__):
            trainer.weight += 0.125

        def on_evaluate(self, *_, metrics, **__):
            history.append(metrics["eval_loss"])
            self.best = min(self.best, metrics["eval_loss"])

    def script(p):
        return hf.Trainer, {}, {"model": gpt2(p), "compute_loss_func": Loss()}

    trainer = trainer_for(script, folder, 0.1, saves_at=(2, 4, 7, 9), logging_strategy="epoch")
    trainer.weight = 1.0
    trainer.add_callback(Watch)
    trainer.track(temperature=(temperature := Temperature()))
    state, optimizer = trainer.state, trainer.create_optimizer()  # noqa: F841  (Trainer's own)
    trainer.train(checkpoint and str(checkpoint))
    watch = trainer.pop_callback(Watch)
    tensors = trainer.model, dict(enumerate(watch.shadow)), temperature
    rows = [each for each in trainer.state.log_history if "loss" in each]
    numbers = watch.best, watch.first, watch.epochs, trainer.weight, temperature.calls
    return [*map(samestep.digest, tensors)], numbers, steps, history, rows


def refused_by_trainer(folder):
    import transformers as hf
    from trainer_scripts import language_model, trainer_for

    class Prompts(hf.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.prompts = itertools.cycle("abc")

        def on_step_end(self, *_, **__):
            next(self.prompts)

    trainer = trainer_for(language_model, folder, 0.1, max_steps=3, save_steps=3)
    trainer.add_callback(Prompts)
    with pytest.raises(SamestepError, match=r"`Prompts.prompts`.* trainer.ignore\('prompts'\)"):
        trainer.train()
    assert trainer.state.global_step == 1
    trainer.ignore("prompts")
    trainer.train()


def with_lightning(folder, checkpoint=None):
    import lightning as L
    from lightning_scripts import Classifier, Data, samples, set_up

    steps, history = 0, []

    class Model(Classifier):
        def on_fit_start(self):
            self.helper = SimpleNamespace(total=torch.zeros(3))

        def on_train_batch_start(self, *_):
            self.helper.total.add_(self.net[3].bias.detach())

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.prior = torch.distributions.Normal(0.0, 1.0)
            return loss | {"loss": loss["loss"] + temperature(self.net(batch[0]))}

    class Growing(Data):
        count = 6

        def train_dataloader(self):
            self.count += 6 + 6 * self.trainer.current_epoch
            return torch.utils.data.DataLoader(samples(self.count), batch_size=2)

    class Watch(L.Callback):
        def __init__(self):
            self.best, self.rank = 1e9, 0

        def on_fit_start(self, trainer, module):
            self.ema, self.rank = copy.deepcopy(module.net), trainer.global_rank

        def on_train_batch_end(self, trainer, module, *_):
            nonlocal steps
            assert self.rank == trainer.global_rank
            steps += 1
            average(self.ema.parameters(), module.net)

        def on_validation_end(self, trainer, module):
            history.append(trainer.callback_metrics["val"].item())
            self.best = min(self.best, history[-1])

    class Saver(L.pytorch.callbacks.ModelCheckpoint):
        batches = 0

        def on_train_batch_start(self, *_):
            self.batches += 1

    saver = Saver(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": 2}
    trainer, *_ = set_up("plain", folder, 0.3, callbacks=[watch := Watch(), saver], **options)
    trainer.strategy.track(temperature=(temperature := Temperature()))
    trainer.fit(model := Model(0.3), data := Growing(2, "plain"), ckpt_path=checkpoint)
    assert saver.dirpath == str(folder)
    found = [*map(samestep.digest, (model, watch.ema, temperature, vars(model.helper)))]
    found += watch.best, data.count, saver.batches, temperature.calls, steps, history[:]
    steps += 100  # a resumed script does this again
    trainer.save_checkpoint(folder / "finished.ckpt")
    return found


def refused_by_lightning(folder):
    import lightning as L
    from lightning_scripts import set_up

    class Probe(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.optimizer = torch.optim.SGD(module.teacher.parameters(), 0.1)

    saver = L.pytorch.callbacks.ModelCheckpoint(folder)
    trainer, model, data = set_up("plain", folder, 0.3, callbacks=[Probe(), saver])
    with pytest.raises(SamestepError, match=r"`Probe.optimizer`.* strategy.track.*y.ignore"):
        trainer.fit(model, data)
    assert trainer.global_step == 1
    trainer.strategy.ignore("optimizer")
    trainer.fit(model, data)
