"""`no_sync=True`: each lane keeps its own sum, and an update has one exchange."""

import contextlib
import logging
import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from loop_checks import fork_jobs_from_here
from processes import Job, results
from torch import nn

import samestep
from samestep import SamestepError
from samestep.comm.transfers import Transfers

LANES, SIZE, TIMES, EPOCHS, RATE = 3, 2, 3, 2, 0.1
# An epoch has five batches: an update of three, and one of two. Of 27 samples, the last batch has
# a full lane, a short one and an empty one.
EVEN, UNEVEN = 30, 27


def rows(count, bad=None):
    """The first column is a sample's number."""
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(0), dtype=torch.double)
    x[:, 0] = torch.arange(count)
    if bad is not None:
        x[bad, 1] = torch.nan
    return x


class Net(nn.Module):
    def __init__(self, dtype=torch.double, sparse=True, dropout=0.0, masks=False, stop_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.layer = nn.Embedding(5, 3, sparse=sparse), nn.Linear(3, 3)
        self.rare, self.never = nn.Linear(3, 3), nn.Linear(3, 3)
        self.dropout, self.masks, self.stop_at = nn.Dropout(dropout), masks, stop_at
        self.to(dtype)

    def losses(self, x):
        numbers, x = x[:, 0].long(), x[:, 1:].to(self.layer.weight.dtype)
        if self.stop_at in numbers.tolist():
            os.kill(os.getpid(), signal.SIGTERM)
        y = self.dropout(self.layer(x)) + self.table(numbers % 5)
        if 8 in numbers:  # one lane, and not in an update's last batch
            y = y + self.rare(x) * (numbers == 8)[:, None]
        losses = y.tanh().square().sum(1)
        return losses[numbers % 4 > 0] if self.masks else losses

    def forward(self, x):
        losses = self.losses(x)
        return samestep.Mean(losses.mean(), len(losses)) if self.masks else losses.mean()


def weights(net):
    return {name: each.detach().clone() for name, each in net.named_parameters()}


def optimizer_of(net):
    return torch.optim.SGD(net.parameters(), RATE)


def with_trainer(folder, net, x, times=TIMES, resume=None, shard=False, **options):
    import transformers

    import samestep.hf

    class Trainer(samestep.hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["x"])

    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=SIZE,
        gradient_accumulation_steps=times,
        num_train_epochs=EPOCHS,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=1,
        train_sampling_strategy="sequential",
        use_cpu=True,
        disable_tqdm=True,
    )
    given = {"train_dataset": [{"x": e} for e in x], "optimizers": (optimizer_of(net), None)}
    trainer = Trainer(net, args, **given, lanes=LANES, shard=shard, run_options=options)
    trainer.accelerator.clip_grad_norm_ = lambda *_: 0.0  # torch's takes no sparse gradient
    trainer.train(resume)
    return weights(net)


def with_lightning(folder, net, x, times=TIMES, resume=None, scale=None, ends_at=None, **options):
    import lightning as L

    import samestep.lightning

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def on_train_batch_start(self, _, index):
            return -1 if index == ends_at else None

        def training_step(self, x):
            return self.net(x)

        def configure_optimizers(self):
            return optimizer_of(self)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    L.seed_everything(0, verbose=False)
    scaler = scale and torch.amp.GradScaler("cpu", init_scale=scale)
    trainer = L.Trainer(
        strategy=samestep.lightning.Strategy(lanes=LANES, **options),
        devices=int(os.environ["WORLD_SIZE"]),
        plugins=[L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)] if scale else [],
        callbacks=[L.pytorch.callbacks.ModelCheckpoint(folder / "checkpoints", save_last=True)],
        accumulate_grad_batches=times,
        max_epochs=EPOCHS,
        logger=False,
        use_distributed_sampler=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(x, SIZE), ckpt_path=resume and "last")
    return weights(net) | ({"scale": torch.tensor(scaler.get_scale())} if scale else {})


def with_ddp(train):
    """Trainer divides by the batches that an update has, and Lightning by those that it may."""
    dist.init_process_group("gloo")
    net = Net(sparse=False)
    wrapped = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    optimizer = optimizer_of(net)
    for update in rows(EVEN).view(-1, LANES, SIZE, 4).split(TIMES) * EPOCHS:
        for number, batch in enumerate(update, 1):
            with wrapped.no_sync() if number < len(update) else contextlib.nullcontext():
                loss = wrapped(batch[dist.get_rank()])
                (loss / (len(update) if train is with_trainer else TIMES)).backward()
        optimizer.step()
        optimizer.zero_grad()
    del wrapped
    dist.destroy_process_group()
    return weights(net)


def rough(**options):
    return Net(torch.float, dropout=0.2, masks=True, **options)


def cases(train, folder, no_sync):
    """By name: the weights that each ends with."""
    x, skips = rows(UNEVEN), {"skip_nonfinite": True}
    found = {
        "even": (Net(), rows(EVEN), {}),
        "unequal counts": (Net(masks=True), x, {}),
        "float": (rough(), x, {}),
        "no accumulation": (rough(), x, {"times": 1}),
        "an early NaN": (Net(), rows(UNEVEN, bad=7), skips),
        "a NaN in the last batch": (Net(), rows(UNEVEN, bad=17), skips),
    }
    if train is with_lightning:
        found["an epoch cut short"] = Net(), x, {"ends_at": 4}
        # A large input overflows in the first batch of each epoch, and in no other.
        (large := rows(UNEVEN))[2, 1] = 1e6
        found["overflow"] = Net(torch.float, sparse=False), large, {"scale": 256.0}
    return {
        name: train(folder / name, net, data, no_sync=no_sync, **options)
        for name, (net, data, options) in found.items()
    }


def check_the_bits(train, folder):
    [ours] = results(1, cases, train, folder / "1", True)
    [default] = results(1, cases, train, folder / "default", False)
    for count, transport in (2, "auto"), (3, "network"):
        for found in results(count, cases, train, folder / str(count), True, transport=transport):
            torch.testing.assert_close(found, ours, rtol=0, atol=0)
        for name in ours:
            assert trace_of(folder / str(count) / name) == trace_of(folder / "1" / name), name
    torch.testing.assert_close(ours["even"], results(LANES, with_ddp, train)[0], rtol=0, atol=1e-14)
    for name, found in ours.items():
        tolerance = {"float": 1e-6, "overflow": 1e-4, "no accumulation": 0}.get(name, 1e-14)
        torch.testing.assert_close(found, default[name], rtol=0, atol=tolerance)
    assert samestep.digest(ours["float"]) != samestep.digest(default["float"])
    if train is with_lightning:
        assert ours["overflow"]["scale"] == 256 / 2**EPOCHS


def trace_of(folder):
    return (folder / "trace.jsonl").read_bytes()


def check_the_transfers(train, folder):
    def bytes_sent(no_sync):
        sent, plain = [], Transfers.all_to_all

        def counted(self, members, outputs, sources):
            sent.append(sum(each.nbytes for each in sources))
            return plain(self, members, outputs, sources)

        Transfers.all_to_all = counted
        train(folder / str(no_sync), Net(sparse=False), rows(UNEVEN), no_sync=no_sync)
        return len(sent), sum(sent)

    once, always = (results(2, bytes_sent, each, transport="network")[0] for each in (True, False))
    updates, batches = 2 * EPOCHS, 5 * EPOCHS
    assert once[0] and [each * batches for each in once] == [each * updates for each in always]


def check_a_resume(train, folder):
    """The signal comes in the second batch of three, where Lightning stops at once."""

    def go(name, resume=None, stop_at=None, no_sync=True, **options):
        net = rough(stop_at=stop_at)
        return train(folder / name, net, rows(UNEVEN), resume=resume, no_sync=no_sync, **options)

    [whole] = results(1, go, "whole")
    assert [each.status for each in Job(2, go, "stopped", None, 8).wait()] == [75, 75]
    if train is with_lightning:
        assert "lanes' sums" in torch.load(folder / "stopped/checkpoints/last.ckpt")["samestep"][0]
    assert b'"kind":"trial"' in trace_of(folder / "stopped")
    [refused] = Job(1, lambda: go("stopped", True, no_sync=False)).wait()
    assert "no_sync was True and is now False" in refused.error, refused
    shutil.copytree(folder / "stopped", folder / "changed")
    [changed] = results(1, lambda: go("changed", True, no_sync=False, on_change="continue"))
    torch.testing.assert_close(changed, whole, rtol=0, atol=1e-6)
    torch.testing.assert_close(results(3, go, "stopped", True), [whole] * 3, rtol=0, atol=0)
    assert trace_of(folder / "stopped") == trace_of(folder / "whole")


def check_the_errors(train, folder):
    def job():
        net = Net()
        with pytest.raises(SamestepError, match="NaN or infinite in step 1, in lane 1"):
            train(folder, net, rows(UNEVEN, bad=9), no_sync=True)
        torch.testing.assert_close(weights(net), weights(Net()), rtol=0, atol=0)
        with pytest.raises(SamestepError, match="no_sync must be True or False, not 'no'"):
            train(folder, net, rows(UNEVEN), no_sync="no")
        if train is with_trainer:
            with pytest.raises(SamestepError, match="shard doesn't work with no_sync"):
                train(folder, net, rows(UNEVEN), no_sync=True, shard=True)

    results(2, job)


def test_both_fronts(tmp_path):
    def both():
        import samestep.hf
        import samestep.lightning  # noqa: F401

        fork_jobs_from_here()
        for train in (with_trainer, with_lightning):
            for check in (check_the_bits, check_the_transfers, check_a_resume, check_the_errors):
                check(train, tmp_path / train.__name__ / check.__name__)

    [outcome] = Job(1, both).wait(200)
    assert outcome.status == 0, outcome.error
