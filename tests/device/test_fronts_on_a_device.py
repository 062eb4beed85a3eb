"""Trainer and Lightning on a GPU, or on the simulated device, which neither framework knows of."""

import os
from importlib import metadata

import accelerator
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loop_checks import points
from packaging.version import Version
from processes import results
from torch import nn
from torch.utils.data import DataLoader

import samestep

pytestmark = accelerator.usable


def layers(dropout):
    return nn.Sequential(nn.Linear(6, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 3))


def outcome(model, kind, figures):
    assert {each.device.type for each in model.parameters()} == {kind}
    return {name: each.cpu() for name, each in model.state_dict().items()}, figures


def take_the_simulation_for_a_gpu():
    """Trainer's front leaves the choice to `Run`, whose "auto" looks for CUDA alone."""
    plain = samestep.Run.__init__

    def start(run, *arguments, device="auto", **options):
        plain(run, *arguments, device="sim" if device == "auto" else device, **options)

    samestep.Run.__init__ = start
    torch.accelerator.empty_cache = lambda: None  # Accelerate calls it, and there is no such cache


def prepare(front, shared=False):
    accelerator.prepare(shared=shared)
    if accelerator.KIND == "sim":
        take_the_simulation_for_a_gpu()
        if front is trainer and os.environ["WORLD_SIZE"] != "1":
            # On GPUs Accelerate makes a default group that takes no CPU tensor, before the run.
            dist.init_process_group("strict")


def trainer(folder, kind, dropout, resume=None, half=False, no_sync=False):
    import transformers

    import samestep.hf

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers(dropout)

        def forward(self, x, labels):
            logits = self.layers(x)
            return {"loss": F.cross_entropy(logits, labels), "logits": logits}

    def right(predictions):
        return {"right": (predictions.predictions.argmax(1) == predictions.label_ids).mean()}

    transformers.set_seed(0)
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        learning_rate=0.03,
        optim="adamw_torch",
        logging_steps=3,
        save_steps=4,
        disable_tqdm=True,
        dataloader_pin_memory=kind == "cuda",
        fp16=half,
        use_cpu=kind == "cpu",
    )
    rows = [{"x": x, "labels": y} for x, y in points(26)]
    ours = samestep.hf.Trainer(
        Model(),
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=right,
        lanes=3,
        run_options={"no_sync": no_sync},
    )
    ours.train(resume and str(resume / "checkpoint-4"))
    figures = [row["loss"] for row in ours.state.log_history if "loss" in row]
    scores = ours.evaluate()
    return outcome(ours.model, kind, [*figures, scores["eval_loss"], scores["eval_right"]])


def lightning(folder, kind, dropout, resume=None, half=False, no_sync=False):
    import lightning as L

    import samestep.lightning

    class Simulated(L.pytorch.accelerators.CPUAccelerator):
        def setup_device(self, device):
            torch.sim.set_device(device)

        @staticmethod
        def get_parallel_devices(devices):
            return [torch.device("sim", 0)]

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers(dropout)

        def training_step(self, batch, _):
            loss = F.cross_entropy(self.layers(batch[0]), batch[1])
            self.log("loss", loss, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch, _):
            self.log("val", F.cross_entropy(self.layers(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.03)

        def on_train_end(self):  # Lightning then moves the module to the CPU
            figures = [self.trainer.callback_metrics[name].item() for name in ("loss", "val")]
            self.outcome = outcome(self, kind, figures)

    L.seed_everything(0, verbose=False)
    saver = L.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=7, save_top_k=-1
    )
    ours = L.Trainer(
        strategy=samestep.lightning.Strategy(lanes=3, no_sync=no_sync),
        accumulate_grad_batches=2 if no_sync else 1,
        accelerator=Simulated() if kind == "sim" else kind,
        devices=1,
        precision="16-mixed" if half else None,
        max_epochs=2,
        gradient_clip_val=0.5,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module, loaders = Module(), [DataLoader(points(26), 2, shuffle) for shuffle in (True, False)]
    ours.fit(module, *loaders, ckpt_path=resume and resume / "step=7.ckpt")
    return module.outcome


def needs(front, package, release):
    """A GPU's Python needn't have the releases that the extras ask for."""
    found = next(iter(metadata.distributions(name=package)), None)
    is_old = found is None or Version(found.version) < Version(release)
    return pytest.param(front, marks=pytest.mark.skipif(is_old, reason=f"no {package} {release}"))


FRONTS = [needs(trainer, "transformers", "5.17"), needs(lightning, "lightning", "2.6")]


def job(front, folder, cases, shared=False):
    prepare(front, shared)
    return [front(folder / name, *rest) for name, *rest in cases]


@pytest.mark.parametrize("front", FRONTS)
def test_a_front_is_close_to_the_cpu_and_has_one_result_on_any_count_and_resume(front, tmp_path):
    kind = accelerator.KIND
    cases = [("exact", kind, 0.0), ("alone", kind, 0.2), ("cpu", "cpu", 0.0)]
    [[without_dropout, alone, on_the_cpu]] = results(1, job, front, tmp_path, cases)
    torch.testing.assert_close(without_dropout, on_the_cpu, rtol=0, atol=1e-5)

    cases = [("several", kind, 0.2), ("resumed", kind, 0.2, tmp_path / "alone")]
    found = results(2, job, front, tmp_path, cases)
    torch.testing.assert_close(found, [[alone] * 2] * 2, rtol=0, atol=0)
    # A run that began anew would have written the first checkpoint too.
    [first] = [*tmp_path.glob("several/checkpoint-4"), *tmp_path.glob("several/step=7.ckpt")]
    assert not (tmp_path / "resumed" / first.name).exists()


@pytest.mark.parametrize("front", FRONTS)
def test_no_sync_is_close_to_the_cpu_and_has_one_result(front, tmp_path):
    on_the_device = "device", accelerator.KIND, 0.0, None, False, True
    cases = [on_the_device, ("cpu", "cpu", 0.0, None, False, True)]
    [[alone, on_the_cpu]] = results(1, job, front, tmp_path / "alone", cases)
    torch.testing.assert_close(alone, on_the_cpu, rtol=0, atol=1e-5)
    found = results(2, job, front, tmp_path / "several", [on_the_device])
    torch.testing.assert_close(found, [[alone]] * 2, rtol=0, atol=0)


@pytest.mark.skipif(accelerator.KIND != "cuda", reason="the frameworks scale losses only on GPUs")
@pytest.mark.parametrize("front", FRONTS)
def test_a_front_in_fp16_resumes_alone_what_processes_on_one_gpu_began(front, tmp_path):
    shared = results(2, job, front, tmp_path, [("shared", "cuda", 0.2, None, True)], True)
    cases = [
        ("alone", "cuda", 0.2, None, True),
        ("resumed", "cuda", 0.2, tmp_path / "shared", True),
    ]
    [[alone, resumed]] = results(1, job, front, tmp_path, cases)
    torch.testing.assert_close([*shared, [resumed]], [[alone]] * 3, rtol=0, atol=0)
