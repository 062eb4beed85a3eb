"""Both fronts leave a trace, and hold a resume to it."""

import os
import shutil
import signal

import torch
from loop_checks import fork_jobs_from_here
from processes import Job, results

from samestep import cli


def signal_once():
    """In the fifth step's first lane."""
    if os.environ.get("SIGNALS"):
        os.environ["SIGNALS"] += "."
        if len(os.environ["SIGNALS"]) == 10:
            os.kill(os.getpid(), signal.SIGTERM)


def rows(label):
    x = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
    x[0, 0] += label == 2
    x[23, 0] += label  # in the last lane of each epoch's last step
    return x


def with_trainer(folder, label=0, resume=0, **options):
    import transformers

    import samestep.hf

    class Model(torch.nn.Linear):
        def forward(self, x):
            signal_once()
            return {"loss": super().forward(x).square().mean()}

    torch.manual_seed(0)
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        save_steps=4,
        train_sampling_strategy="sequential",
        use_cpu=True,
        report_to=[],
    )
    data = [{"x": each} for each in rows(label)]
    trainer = samestep.hf.Trainer(
        Model(3, 1), args, train_dataset=data, lanes=2, run_options=options
    )
    trainer.train(resume and f"{folder}/checkpoint-{resume}")


def with_lightning(folder, label=0, resume=0, **options):
    import lightning

    import samestep.lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def training_step(self, x):
            signal_once()
            return self.layer(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    lightning.seed_everything(0)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        f"{folder}/checkpoints", "{step}", every_n_train_steps=4, save_top_k=-1
    )
    trainer = lightning.Trainer(
        strategy=samestep.lightning.Strategy(lanes=2, **options),
        devices=int(os.environ["WORLD_SIZE"]),
        callbacks=[saver],
        max_epochs=1,
        logger=False,
        use_distributed_sampler=False,
    )
    checkpoint = {0: None, 4: f"{folder}/checkpoints/step=4.ckpt", 5: "last"}[resume]
    trainer.fit(Module(), torch.utils.data.DataLoader(rows(label), 2), ckpt_path=checkpoint)


def check(train, root):
    whole, resumed, changed = (root / each for each in ("whole", "resumed", "changed"))
    results(1, train, whole)
    shutil.copytree(whole, resumed)
    results(2, train, resumed, 0, 4)
    assert (whole / "trace.jsonl").read_bytes() == (resumed / "trace.jsonl").read_bytes()
    shutil.copytree(whole, changed)
    [refused] = Job(1, train, changed, 1, 4).wait()
    assert "in step 6: the data of lane 1 differs" in refused.error, refused
    results(2, lambda: train(changed, 1, 4, on_change="continue"))
    assert cli.main(["diff", str(whole), str(changed)]) == 1
    assert b'"change":"in step 6' in (changed / "trace.jsonl").read_bytes()
    [stop] = Job(1, train, stopped := root / "stopped", environment={"SIGNALS": "."}).wait()
    assert stop.status == 75 and "after step 5" in stop.output, stop
    assert "in step 6: the data of lane 1" in Job(1, train, stopped, 1, 5).wait()[0].error
    results(1, train, stopped, 0, 5)
    assert (whole / "trace.jsonl").read_bytes() == (stopped / "trace.jsonl").read_bytes()
    if train is with_trainer:
        results(1, train, whole, 0, 6)
        assert "the train loader has other data" in Job(1, train, whole, 2, 6).wait()[0].error


def test_both_fronts(tmp_path):
    def both():
        import samestep.hf
        import samestep.lightning  # noqa: F401

        fork_jobs_from_here()
        for train in (with_trainer, with_lightning):
            check(train, tmp_path / train.__name__)

    [outcome] = Job(1, both).wait(200)
    assert outcome.status == 0, outcome.error
    assert outcome.output.count("part in step 6: the data of lane 1 differs") == 2
