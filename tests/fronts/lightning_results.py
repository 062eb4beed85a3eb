"""What hooks, logs and predictions give. The expected values are one device's."""

from collections.abc import Mapping

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning_data import (
    QUIET,
    Halving,
    Learner,
    SaveEverywhere,
    Stream,
    numbers,
    plain,
    trainer_with,
)
from lightning_scripts import LANES, samples
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAUROC, MulticlassRecall

from samestep import SamestepError


def at_the_end(hook, name="on_validation_epoch_end"):
    """What `hook` returns for the module and all of the numbers 1 to 12."""
    found = []

    class Module(L.LightningModule):
        def validation_step(self, x):
            self.kept.append(x)

    setattr(Module, name, lambda self, *_: found.append(hook(self, torch.cat(self.kept))))
    (module := Module()).kept = []
    trainer_with().validate(module, DataLoader(numbers(12), 2), verbose=False)
    return found[-1]


def reduced_then_divided(module, x):
    dist.all_reduce(both := torch.stack([x.mean(), x.sum()]))
    return both[0].item() / module.trainer.world_size, both[1].item()


def divided_by_torch_s_size(_, x):
    size = dist.get_world_size()
    dist.all_reduce(mean := x.mean())
    return mean.item() / size


def gathered_objects(_, x):
    dist.all_gather_object(lists := [None] * dist.get_world_size(), x.tolist())
    return [each for part in lists for each in part]


def gathered_on_rank_0(module, x):
    lists = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(x.tolist(), lists)
    dist.barrier()
    return module.trainer.strategy.broadcast(lists and len(lists[0]))


def gathered_if_several(module, x):
    if module.trainer.world_size > 1:
        x = module.all_gather(x).flatten(0, 1)
    return x.tolist()


def a_metric_of_the_hook_s_own(_, x):
    (total := torchmetrics.SumMetric()).update(x)
    return total.compute().item()


def sizes(module, _):
    trainer = module.trainer
    assert dist.get_rank() == trainer.global_rank
    return trainer.world_size, dist.get_world_size(), trainer.num_devices


def sized_then_gathered(module, x):
    dist.all_gather([x.clone() for _ in range(module.trainer.world_size)], x)


def worlds():
    everything = numbers(12).tolist()
    assert at_the_end(reduced_then_divided) == (6.5, 78)
    assert at_the_end(reduced_then_divided, "on_validation_batch_end") == (6.5, 78)
    assert at_the_end(divided_by_torch_s_size) == 6.5
    assert at_the_end(gathered_objects) == at_the_end(gathered_if_several) == everything
    assert at_the_end(gathered_on_rank_0) == 12
    assert at_the_end(a_metric_of_the_hook_s_own) == 78
    assert at_the_end(sizes) == (LANES,) * 3
    if dist.is_initialized():
        with pytest.raises(SamestepError, match=r"after the trainer has run.*--ranks"):
            dist.all_gather_object([None] * LANES, 1)
    with pytest.raises(SamestepError, match=r"all_gather after it has read .*results.py.*--ranks"):
        at_the_end(sized_then_gathered)

    def own_share(module):
        return DataLoader(Stream(12 * (1 + module.global_rank) // module.trainer.world_size), 2)

    with pytest.raises(SamestepError, match="The data is chosen by the rank"):
        trainer_with().fit(Learner(own_share))


class Scorer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.shared, self.running = MulticlassAUROC(3), MulticlassAUROC(3)
        self.recall = MulticlassRecall(3, average=None)
        classwise = torchmetrics.ClasswiseWrapper(self.recall.clone())
        self.several = torchmetrics.MetricCollection([classwise, MulticlassAUROC(3)])
        self.error = torchmetrics.MultioutputWrapper(torchmetrics.MeanSquaredError(False), 2)

    def validation_step(self, batch):
        x, y = batch
        logits = x[:, :3] + x[:, 1:]
        self.log("first head", self.shared(logits, y))
        self.log("second head", 100 * self.shared(x[:, 1:], y))
        self.log("worst", self.recall(logits, y)[1:].min().item())
        self.log_dict(self.several(logits, y))
        self.log("error", self.error(x[:, :2], x[:, 2:]).mean())
        self.running.update(logits, y)
        self.log("so far", self.running.compute())


def scores(is_stock):
    """The last batch leaves a lane empty."""
    trainer = L.Trainer(devices=1, **QUIET) if is_stock else trainer_with(precision=32)
    loader = DataLoader(samples(26), 4 * LANES if is_stock else 4)
    return trainer.validate(Scorer(), loader, verbose=False)[0]


def predicted(step, count=14, size=2, is_stock=False, loader=DataLoader):
    class Module(L.LightningModule):
        def predict_step(self, batch, batch_idx):
            return step(batch, batch_idx)

    class Writer(L.pytorch.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            found.append((prediction, indices))

    options, found = {"strategy": "auto"} if is_stock else {}, []
    loader = loader(numbers(count), size * LANES if is_stock else size)
    trainer_with(Writer(), **options).predict(Module(), loader)
    return repr(found)


def predictions():
    def same(step, **options):
        assert predicted(step, **options) == predicted(step, is_stock=True, **options)

    same(lambda x, index: (x, [f"file {e}" for e in x], tuple(map(str, x)), index))
    same(lambda x, _: [x, x * 2], count=15, size=3)  # the last batch has one sample in each lane
    same(lambda x, _: [x, x.long()])
    same(lambda x, _: [{"boxes": torch.full((2, 4), e)} for e in x])
    same(
        lambda x, _: {"y": x[:, None].squeeze(), "odd": x[x % 2 == 1].numpy(), "n": len(x)}, size=3
    )
    same(lambda x, _: x, loader=Halving)
    unclear = {
        "is one number": (lambda x, _: x.item(), 1),
        "is a list that may have fields": (lambda x, _: [x, x * 2], 2),
        "has 5 rows in every lane": (lambda x, _: x.sum() * torch.ones(5), 2),
        "has 4 rows in every lane": (lambda x, _: x.sum() * torch.ones(4), 2),
        "is 7 in every lane": (lambda x, _: 7, 2),
        "differs between the lanes": (lambda x, _: str(x), 2),
    }
    for text, (step, size) in unclear.items():
        with pytest.raises(SamestepError, match=f"{text}.*--ranks"):
            predicted(step, size=size)
    with pytest.raises(SamestepError, match="has 2 rows in every lane"):  # as the last batch shows
        predicted(lambda x, _: x.sum() * torch.ones(2), count=13)


def unusable_outputs(folder):
    """Only a use is refused, also after a resume."""

    class Module(Learner):
        def training_step(self, batch):
            return {"loss": super().training_step(batch), "x": batch, "other": object()}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert torch.equal(outputs["x"], batch[:])
            assert torch.is_tensor(batch) and not isinstance(batch, Mapping | list)
            with pytest.raises(SamestepError, match="can't store or send"):
                outputs["other"].anything  # noqa: B018

    trainer_with(SaveEverywhere(folder)).fit(Module(plain))
    trainer_with().fit(Module(plain), ckpt_path=folder / "01 train_batch_end.ckpt")
