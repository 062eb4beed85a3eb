"""Lightning's checkpoints: no save harms an earlier one, and a resume has all that was saved."""

import os
import resource
import signal
import time

import pytest
import torch
from front_jobs import forked_with
from processes import Job, results

import samestep
from samestep import SamestepError

imported = forked_with("lightning")


def fit(folder, at_step=None, act=None, ckpt_path="last", **saving):
    import lightning as L
    from lightning_scripts import set_up

    class Act(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == at_step:
                act()

    saver = L.pytorch.callbacks.ModelCheckpoint(folder, **{"save_last": True} | saving)
    trainer, model, data = set_up("plain", None, 0.3, callbacks=[saver, Act()])
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return samestep.digest(model)


def stop():
    os.kill(os.getpid(), signal.SIGTERM)


def step_of(path):
    return torch.load(path)["global_step"]


def test_a_stop_replaces_the_link_and_spares_the_best(tmp_path):
    def job():
        options = {"save_last": "link", "monitor": "val", "filename": "best"}
        with pytest.raises(SystemExit, match="75"):
            fit(tmp_path / "run", 7, stop, **options)
        assert step_of(tmp_path / "run/best.ckpt") == 5
        assert step_of(tmp_path / "run/last.ckpt") == 8
        assert fit(tmp_path / "run", **options) == fit(tmp_path / "unbroken")

    results(1, job)


def test_a_signal_to_one_process_before_the_first_batch_ends_in_a_stop(tmp_path):
    def job():
        import lightning as L
        from lightning_scripts import set_up

        class Early(L.Callback):
            def on_sanity_check_start(self, trainer, _):
                if trainer.global_rank == 1:
                    stop()

        trainer, model, data = set_up("plain", tmp_path, 0.3, callbacks=[Early()], devices=2)
        trainer.fit(model, data)

    assert [each.status for each in Job(2, job).wait()] == [75, 75]
    assert [step_of(each) for each in tmp_path.rglob("last.ckpt")] == [1]


def test_a_save_that_fails_leaves_the_one_before(tmp_path):
    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, resource.RLIM_INFINITY))
        stop()

    def job():
        with pytest.raises((OSError, RuntimeError)):
            fit(tmp_path, 7, fill_the_disk)

    results(1, job)
    assert step_of(tmp_path / "last.ckpt") == 5
    assert not list(tmp_path.glob("*.unfinished"))


def test_a_stop_and_a_resume_in_a_bucket(tmp_path, store):
    def job():
        os.chdir(tmp_path)
        with pytest.raises(SystemExit, match="75"):
            fit("s3://runs/seed[12]", 2, stop)
        assert os.listdir() == []
        # It would stop again if it began anew.
        assert fit("s3://runs/seed[12]", 2, stop) == fit(tmp_path / "unbroken")

    store.write(other := "seed1/epoch=0-step=5.ckpt", b"another run's")
    results(1, job, environment=store.environment)
    assert store.read(other) == b"another run's"
    names = [key.rpartition("/")[2] for key in store.keys("seed[12]/") if key.endswith(".ckpt")]
    assert sorted(names) == ["epoch=2-step=15.ckpt", "last.ckpt"]


def test_a_changed_weight_or_moment_is_refused_by_name(tmp_path):
    def job():
        with pytest.raises(SystemExit, match="75"):
            fit(tmp_path, 7, stop)
        for name in ("net.0.weight", "momentum_buffer"):
            saved = torch.load(tmp_path / "last.ckpt")
            (saved["state_dict"] | saved["optimizer_states"][0]["state"][0])[name].add_(1)
            torch.save(saved, tmp_path / "edited.ckpt")
            with pytest.raises(SamestepError, match=rf"1 tensor.* as they were saved: \S*{name}"):
                fit(tmp_path, ckpt_path=tmp_path / "edited.ckpt")

    results(1, job)


@pytest.mark.parametrize("in_a_bucket", [False, True])
def test_a_folder_in_use_is_refused(tmp_path, store, in_a_bucket):
    folder = "s3://runs/run" if in_a_bucket else tmp_path / "run"

    def wait():
        (tmp_path / "waiting").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    def second():
        unbroken = fit(tmp_path / "own")
        while not (tmp_path / "waiting").exists():
            time.sleep(0.01)
        with pytest.raises(SamestepError, match="Another run"):
            fit(folder)
        return unbroken

    job = Job(1, fit, folder, 7, wait, environment=store.environment)
    try:
        unbroken = results(1, second, environment=store.environment)
    finally:
        (tmp_path / "go").touch()
    assert [each.value for each in job.wait()] == unbroken


def test_a_hook_s_own_checkpoint_resumes_exactly_or_is_refused(tmp_path):
    def job(*checkpoints):
        from lightning_hooks import saved_by_hooks

        if checkpoints:
            with pytest.raises(SamestepError, match=r"middle of on_train_epoch_start.*--ranks"):
                saved_by_hooks(tmp_path, tmp_path / "copy")
        return [saved_by_hooks(tmp_path, each) for each in checkpoints or [None]]

    unbroken = results(2, job)[0]
    assert results(1, job, *tmp_path.glob("*.ckpt")) == [unbroken * 12]


def fit_with_stop(folder, kind, batch=None, resumes=False, saving=(), **options):
    """It stops after so many batches. Its last hook edits a weight."""
    import lightning as L
    from lightning_scripts import set_up

    class Stop(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.fit_loop.epoch_loop.total_batch_idx + 1 == batch:
                stop()

        def on_train_end(self, trainer, module):
            module.net[0].weight.detach().mul_(0.5)

    saver = L.pytorch.callbacks.ModelCheckpoint(**{"dirpath": folder} | dict(saving))
    if saver.dirpath is None:
        options["logger"] = L.pytorch.loggers.CSVLogger(folder)
    trainer, model, data = set_up(kind, folder, 0.3, callbacks=[saver, Stop()], **options)
    trainer.fit(model, data, ckpt_path=next(folder.rglob("last.ckpt")) if resumes else None)
    kept = {os.path.basename(k): float(v) for k, v in saver.best_k_models.items()}
    assert all(map(os.path.exists, saver.best_k_models))
    return samestep.digest(model), model.gain, os.path.basename(saver.best_model_path), kept


def stopped_and_resumed(folder, kind, batch, **options):
    with pytest.raises(SystemExit, match="75"):
        fit_with_stop(folder, kind, batch, **options)
    return fit_with_stop(folder, kind, resumes=True, **options)


@pytest.mark.parametrize(
    ("last", "limit"), [(10, "max_epochs"), (10, "max_steps"), (7, "max_steps")]
)
def test_a_stop_in_the_very_last_batch_ends_as_an_undisturbed_run(tmp_path, last, limit):
    def job():
        options = {limit: 2 if limit == "max_epochs" else last}
        whole, stopped = tmp_path / "whole", tmp_path / "stopped"
        found = stopped_and_resumed(stopped, "plain", last, **options)
        assert found == fit_with_stop(whole, "plain", **options)
        assert (stopped / "trace.jsonl").read_text() == (whole / "trace.jsonl").read_text()

    results(1, job)


@pytest.mark.parametrize(
    ("kind", "batch", "saving"),
    [
        # The first epoch is the best, and the resume gets another folder.
        ("plain", 7, {"dirpath": None, "monitor": "loss_epoch", "mode": "max"}),
        # The step has been saved, and the next batch doesn't end an update.
        ("accumulating", 2, {"monitor": "loss_step", "every_n_train_steps": 1, "save_top_k": -1}),
        # The save waits for the first validation.
        ("two", 2, {"monitor": "val", "every_n_train_steps": 2, "save_top_k": -1}),
    ],
)
def test_a_stop_changes_neither_the_best_checkpoint_nor_the_top_ones(tmp_path, kind, batch, saving):
    def job():
        options = {
            "saving": saving,
            "max_epochs": 2,
            "val_check_interval": 3 if kind != "plain" else 1.0,
        }
        found = stopped_and_resumed(tmp_path / "stopped", kind, batch, **options)
        assert found == fit_with_stop(tmp_path / "whole", kind, **options)

    results(1, job)


@pytest.mark.parametrize("interval", [1.0, 3])
def test_a_resume_does_not_train_past_an_early_stop(tmp_path, interval):
    def train():
        import lightning as L
        from lightning_scripts import set_up

        saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, save_last=True)
        early = L.pytorch.callbacks.EarlyStopping("val", min_delta=9, patience=1)
        options = {"callbacks": [saver, early], "val_check_interval": interval, "max_epochs": 4}
        trainer, model, data = set_up("plain", None, 0.3, **options)
        trainer.fit(model, data, ckpt_path="last")
        return samestep.digest(model), model.gain, trainer.global_step

    def job():
        first = train()
        assert first[2] <= 10 and train() == first

    results(1, job)
