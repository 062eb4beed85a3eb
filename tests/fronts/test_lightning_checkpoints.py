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
