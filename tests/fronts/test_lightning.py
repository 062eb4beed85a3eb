"""`samestep.lightning` against stock Lightning. Imports take seconds, so each job does much."""

import itertools
import os
import signal
import subprocess
import sys
from unittest import mock

import generated_scripts
import pytest
import torch
from front_jobs import forked_with
from loop_checks import EXAMPLES, example
from processes import Job, failure, results

import samestep

# The first test to ask for a fixture waits for all the scripts.
pytestmark = pytest.mark.timeout(600)
imported = forked_with("lightning")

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


def resumes(folder, count):
    """From each place in an epoch, on one of the three numbers of processes."""
    from lightning_scripts import set_up

    counts = itertools.cycle([1, 2, 1, 1, 3])
    for kind in KINDS:
        for path, on in zip(sorted((folder / kind).iterdir()), counts, strict=False):
            if on == count:
                trainer, model, data = set_up(kind, folder, 0.3)
                trainer.fit(model, data, ckpt_path=path)
                yield (kind, "resumed", path.stem), (samestep.digest(model), trainer.logger.rows)


def beyond_the_plain_case():
    import lightning_data
    import lightning_results

    lightning_results.worlds()
    yield "orders", lightning_data.weights_by_order()
    yield "scores", lightning_results.scores(is_stock=False)


def on_one_process(folder):
    import lightning_data
    import lightning_hooks
    import lightning_results
    from lightning_scripts import SaveEverywhere
    from stateful_scripts import refused_by_lightning, with_lightning

    for kind in KINDS:
        yield (kind, "stock"), everything(kind, folder, 0, is_stock=True)
    yield "stock scores", lightning_results.scores(is_stock=True)
    yield from beyond_the_plain_case()
    yield "resumes", [*lightning_data.RESUMES]
    for name in lightning_data.RESUMES:
        yield name, lightning_data.resumed(name, folder / name)
        for path in sorted((folder / name).glob("*.ckpt")):
            yield (name, "resumed", path.stem), lightning_data.resumed(name, None, path)
    lightning_results.predictions()
    lightning_results.unusable_outputs(folder / "outputs")
    refused_by_lightning(folder / "refused")
    yield "state", with_lightning(folder / "state")
    yield from generated_scripts.outcomes(generated_scripts.with_lightning, folder)
    lightning_hooks.refused_figures()
    yield "stored", lightning_hooks.stored(folder / "stored")
    for kind in KINDS:
        yield (kind, "no dropout"), everything(kind, folder, 0)
        yield kind, everything(kind, folder, 0.3, callbacks=[SaveEverywhere(folder / kind)])
    yield from resumes(folder, 1)


def on_several(folder, count):
    import lightning_data
    import lightning_hooks
    from stateful_scripts import with_lightning

    if count == 3:
        for name, script in (
            ("DDP", lightning_data.weights_by_order),
            ("stored", lightning_hooks.stored),
        ):
            with mock.patch.dict(os.environ):  # from which stock Lightning takes the world's size
                yield name, script(strategy="ddp", devices=count)
    else:
        yield from beyond_the_plain_case()
        yield "stored", lightning_hooks.stored(checkpoint=folder / "stored/step=3.ckpt")
        for name in ("max_size", "a subclass", "pruning", "own buffers"):
            path = folder / name / "03 train_batch_end.ckpt"
            yield (name, "resumed", "on two"), lightning_data.resumed(name, None, path)
    yield from generated_scripts.outcomes(generated_scripts.with_lightning, folder, count)
    # Before the loader is made anew, just before, in the two epochs after, and at the end.
    names = "step=1", "step=3", "step=4", "step=6", "step=11", "finished"
    paths = [folder / f"state/{each}.ckpt" for each in names[count % 2 :: 2]]
    yield "state", [with_lightning(folder / each.stem, each) for each in paths]
    for kind in KINDS[count % 2 :: 2]:
        yield kind, everything(kind, folder, 0.3)
    yield from resumes(folder, count)


def resumed(name, processes):
    """Each checkpoint's name, with what a resume from it gave."""
    pairs = (pair for each in processes for pair in each.items())
    return [(key[2], found) for key, found in pairs if key[:2] == (name, "resumed")]


@pytest.mark.parametrize("kind", KINDS)
def test_without_dropout_it_equals_stock_lightning_on_the_whole_batch(alone, kind):
    ours, stock = alone[kind, "no dropout"], alone[kind, "stock"]
    assert ours.pop("names") == stock.pop("names")
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_bits_on_any_count(alone, several, kind):
    expected = {**alone[kind], "names": None}
    for process in several[2:] if KINDS.index(kind) % 2 else several[:2]:
        torch.testing.assert_close({**process[kind], "names": None}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_is_exact_from_every_place_in_an_epoch(alone, several, kind):
    rows = [each for each in alone[kind]["rows"] if each["epoch"] < 3]
    pairs = resumed(kind, [alone, *several])
    assert len(dict(pairs)) >= 8
    digest = samestep.digest(alone[kind]["weights"])
    assert {name for name, (found, _) in pairs if found != digest} == set()
    assert {name for name, (_, found) in pairs if found != rows[-len(found) :]} == set()


def test_each_lane_trains_on_the_samples_of_ddp_s_rank(alone, several):
    torch.testing.assert_close(alone["orders"], several[-1]["DDP"], rtol=0, atol=1e-10)
    torch.testing.assert_close(alone["orders"], several[0]["orders"], rtol=0, atol=0)


def test_combined_loaders_reloads_pruning_and_averages_resume_exactly(alone, several):
    for name in alone["resumes"]:
        pairs = resumed(name, [alone, several[1]])
        assert pairs and [place for place, found in pairs if found != alone[name]] == [], name


def test_what_is_logged_of_a_metric_s_value_is_one_device_s(alone, several):
    assert alone["scores"] == pytest.approx(alone["stock scores"], rel=1e-6)
    assert several[0]["scores"] == several[1]["scores"] == alone["scores"]


def test_callbacks_a_loss_variables_and_a_reloaded_loader_come_back(alone, several):
    assert [process["state"] for process in several] == [[alone["state"]] * 3] * 5


@pytest.mark.parametrize("number", range(len(generated_scripts.programs())))
def test_a_generated_script_is_as_on_ranks_on_any_count_and_over_a_resume(alone, several, number):
    generated_scripts.check(number, alone, several)


def test_a_stored_rank_or_size_and_a_functional_metric_are_as_under_ddp(alone, several):
    (weights, logged), (on_ranks, logged_on_ranks) = alone["stored"], several[2]["stored"]
    torch.testing.assert_close(weights, on_ranks, rtol=0, atol=1e-10)
    assert logged == pytest.approx(logged_on_ranks, rel=1e-6)
    torch.testing.assert_close(alone["stored"], several[1]["stored"], rtol=0, atol=0)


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
    expected = samestep.digest(alone["plain"]["weights"])
    assert main.value == other.value == expected, main.error + other.error
    assert "stopped by SIGTERM after step 7, and saved" in main.output


def test_a_file_of_predictions_for_each_rank_is_refused(tmp_path):
    def job():
        import lightning as L
        from lightning_scripts import set_up

        class Writer(L.pytorch.callbacks.BasePredictionWriter):
            def write_on_batch_end(self, trainer, module, prediction, *_):
                torch.save(prediction, tmp_path / f"{trainer.global_rank}.pt")

        options = {"callbacks": [Writer()], "enable_checkpointing": False}
        trainer, model, data = set_up("plain", tmp_path, 0, **options)
        trainer.predict(model, data)

    assert "a file for each rank would repeat them" in failure(2, job)


def test_the_example_under_lightning_s_own_launcher_has_one_process_s_bits(tmp_path):
    script, flags = "lightning_classifier.py", ["--epochs", "1", "--devices"]
    results(1, example, tmp_path / "one", script, *flags, "1")
    command = [sys.executable, EXAMPLES / script, "--out", tmp_path / "two", *flags, "2"]
    subprocess.run(command, check=True)
    one, two = (torch.load(tmp_path / name / "last.ckpt")["state_dict"] for name in ("one", "two"))
    assert samestep.digest(one) == samestep.digest(two)
