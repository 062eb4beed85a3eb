"""`samestep.lightning` against stock Lightning. Imports take seconds, so each job does much."""

import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
from loop_checks import EXAMPLES, fork_jobs_from_here
from processes import Job, results

import samestep

# The first test to ask for a fixture waits for all the scripts.
pytestmark = pytest.mark.timeout(600)

KINDS = ["plain", "accumulating", "stream", "two", "ragged"]


def everything(kind, folder, dropout, is_stock=False, **changes):
    from lightning_scripts import set_up

    trainer, model, data = set_up(kind, folder, dropout, is_stock, **changes)
    trainer.fit(model, data)
    scores = [each(model, data, verbose=False) for each in (trainer.validate, trainer.test)]
    predictions = trainer.predict(model, data)
    return {
        "weights": model.state_dict(),
        "rows": trainer.logger.rows,
        "scores": [each for loaders in scores for each in loaders],
        "logits": [each["logits"] for each in predictions],
        "names": [each["names"] for each in predictions],
    }


def beyond_the_plain_case():
    import lightning_data
    import lightning_results

    lightning_results.worlds()
    return {"orders": lightning_data.weights_by_order(), "scores": lightning_results.scores(False)}


def on_one_process(folder):
    import lightning_data
    import lightning_results
    from lightning_scripts import SaveEverywhere
    from stateful_scripts import refused_by_lightning, with_lightning

    stock = {kind: everything(kind, folder, 0, is_stock=True) for kind in KINDS}
    found = {"stock scores": lightning_results.scores(is_stock=True), **beyond_the_plain_case()}
    found["unbroken"] = {e: lightning_data.resumed(e, folder / e) for e in lightning_data.RESUMES}
    found["resumed"] = {
        (name, path.stem): lightning_data.resumed(name, None, path)
        for name in lightning_data.RESUMES
        for path in (folder / name).glob("*.ckpt")
    }
    lightning_results.predictions()
    lightning_results.unusable_outputs(folder / "outputs")
    refused_by_lightning(folder / "refused")
    found["state"] = with_lightning(folder / "state")
    return found | {
        kind: {
            "stock": stock[kind],
            "no dropout": everything(kind, folder, 0),
            "dropout": everything(kind, folder, 0.3, callbacks=[SaveEverywhere(folder / kind)]),
        }
        for kind in KINDS
    }


def on_several(folder):
    import lightning_data
    from lightning_scripts import LANES, set_up
    from stateful_scripts import with_lightning

    found = {"resumed": {}}
    if int(os.environ["WORLD_SIZE"]) == LANES:
        with mock.patch.dict(os.environ):  # from which stock Lightning takes the world's size
            found["DDP"] = lightning_data.weights_by_order(strategy="ddp", devices=LANES)
    else:
        found |= beyond_the_plain_case()
        for name in ("max_size", "a subclass", "pruning"):
            path = folder / name / "03 train_batch_end.ckpt"
            found["resumed"][name, path.stem] = lightning_data.resumed(name, None, path)
    # Before the loader is made anew, just before, in the two epochs after, and at the end.
    names = "step=1", "step=3", "step=4", "step=6", "step=11", "finished"
    paths = [folder / f"state/{e}.ckpt" for e in names[int(os.environ["WORLD_SIZE"]) % 2 :: 2]]
    found["state"] = [with_lightning(folder / each.stem, each) for each in paths]
    for kind in KINDS:
        resumed = {}
        for path in sorted((folder / kind).iterdir())[int(os.environ["WORLD_SIZE"]) % 2 :: 2]:
            trainer, model, data = set_up(kind, folder, 0.3)
            trainer.fit(model, data, ckpt_path=path)
            resumed[path.stem] = samestep.digest(model), trainer.logger.rows
        found[kind] = everything(kind, folder, 0.3), resumed
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lightning")


@pytest.fixture(scope="module")
def jobs(folder):
    def after_the_imports():
        import lightning_scripts  # noqa: F401

        fork_jobs_from_here()
        found = results(1, on_one_process, folder, wait_s=300)
        return found + [e for n in (2, 3) for e in results(n, on_several, folder, wait_s=300)]

    return results(1, after_the_imports, wait_s=600)[0]


@pytest.fixture
def alone(jobs):
    return jobs[0]


@pytest.fixture
def several(jobs):
    return jobs[1:]


@pytest.mark.parametrize("kind", KINDS)
def test_without_dropout_it_equals_stock_lightning_on_the_whole_batch(alone, kind):
    ours, stock = alone[kind]["no dropout"], alone[kind]["stock"]
    assert ours.pop("names") == stock.pop("names")
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_bits_on_any_count(alone, several, kind):
    expected = {**alone[kind]["dropout"], "names": None}
    for process in several:
        torch.testing.assert_close({**process[kind][0], "names": None}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_is_exact_from_every_place_in_an_epoch(alone, several, kind):
    expected = alone[kind]["dropout"]
    rows = [each for each in expected["rows"] if each["epoch"] < 3]
    resumed = [pair for process in several for pair in process[kind][1].items()]
    assert len(dict(resumed)) >= 8
    digest = samestep.digest(expected["weights"])
    assert {name for name, (found, _) in resumed if found != digest} == set()
    assert {name for name, (_, found) in resumed if found != rows[-len(found) :]} == set()


def test_each_lane_trains_on_the_samples_of_ddp_s_rank(alone, several):
    torch.testing.assert_close(alone["orders"], several[-1]["DDP"], rtol=0, atol=1e-10)
    torch.testing.assert_close(alone["orders"], several[0]["orders"], rtol=0, atol=0)


def test_combined_loaders_reloads_pruning_and_averages_resume_exactly(alone, several):
    resumed = [*alone["resumed"].items(), *several[1]["resumed"].items()]
    assert {name for (name, _), _ in resumed} == alone["unbroken"].keys()
    assert [case for case, found in resumed if found != alone["unbroken"][case[0]]] == []


def test_what_is_logged_of_a_metric_s_value_is_one_device_s(alone, several):
    assert alone["scores"] == pytest.approx(alone["stock scores"], rel=1e-6)
    assert several[0]["scores"] == several[1]["scores"] == alone["scores"]


def test_callbacks_a_loss_variables_and_a_reloaded_loader_come_back(alone, several):
    assert [process["state"] for process in several] == [[alone["state"]] * 3] * 5


def test_stops_precision_and_what_is_refused(folder, alone):
    def job():
        import lightning as L
        from lightning.pytorch.callbacks import ModelCheckpoint
        from lightning.pytorch.plugins import MixedPrecision
        from lightning_scripts import Classifier, set_up

        class Stop(L.Callback):
            def on_train_batch_start(self, trainer, module, batch, batch_idx):
                assert len(batch[0]) == (2 if batch_idx == 4 else 6)
                if trainer.global_step == 6 and not trainer.is_global_zero:
                    os.kill(os.getpid(), signal.SIGTERM)

        def fit(*callbacks, **options):
            saver = ModelCheckpoint(
                folder / "stopped", save_last=True, enable_version_counter=False
            )
            trainer, model, data = set_up(
                "plain", folder, 0.3, callbacks=[saver, *callbacks], **options
            )
            trainer.fit(model, data, ckpt_path="last")
            return model

        with pytest.raises(SystemExit, match="75"):
            fit(Stop())
        whole = fit()
        opened = Classifier.load_from_checkpoint(folder / "stopped" / "last.ckpt")
        assert samestep.digest(opened) == samestep.digest(whole)

        # A run that max_steps has ended in mid-epoch goes on too.
        digests = []
        for limits in ([9], [3, 7, 9]):
            path = None
            for steps in limits:
                scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
                plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
                trainer, model, data = set_up(
                    "plain", folder, 0.3, max_steps=steps, plugins=plugins
                )
                model.on_train_epoch_end = lambda: None
                trainer.fit(model, data, ckpt_path=path)
                trainer.save_checkpoint(path := folder / "by steps.ckpt")
            digests.append((samestep.digest(model), scaler.get_scale()))
        assert digests[0] == digests[1] and digests[0][1] < 2.0**127

        # One lane asks for the stop. Another trainer then comes between this one's fit and test.
        first, model, data = set_up("plain", folder, 0.3)
        plain = model.training_step

        def step(batch, batch_idx):
            first.should_stop = first.should_stop or (model.global_rank, batch_idx) == (2, 1)
            return plain(batch, batch_idx)

        model.training_step = step
        first.fit(model, data)
        scores = set_up("plain", folder, 0.3)[0].test(model, data, verbose=False)
        assert first.test(model, data, verbose=False) == scores and first.global_step == 2

        trainer, model, data = set_up("plain", folder, 0.3)
        model.automatic_optimization = False
        with pytest.raises(samestep.SamestepError, match="automatic_optimization = False"):
            trainer.fit(model, data)
        return samestep.digest(whole)

    main, other = Job(2, job).wait()
    expected = samestep.digest(alone["plain"]["dropout"]["weights"])
    assert main.value == other.value == expected, main.error + other.error
    assert "stopped by SIGTERM after step 7, and saved" in main.output


def test_the_example_under_lightning_s_own_launcher_has_one_process_s_bits(tmp_path):
    def example(out, devices):
        flags = ["--out", tmp_path / out, "--epochs", "1", "--devices", devices]
        return subprocess.Popen([sys.executable, EXAMPLES / "lightning_classifier.py", *flags])

    assert [each.wait() for each in [example("one", "1"), example("two", "2")]] == [0, 0]
    one, two = (torch.load(tmp_path / name / "last.ckpt")["state_dict"] for name in ("one", "two"))
    assert samestep.digest(one) == samestep.digest(two)
