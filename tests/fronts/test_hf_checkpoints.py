"""Trainer's checkpoints: all weights come back, and a damaged one is never taken."""

import os
import shutil
import signal
import time

import pytest
import torch
from front_jobs import forked_with
from processes import Job, results
from safetensors.torch import load_file, save_file
from torch.nn.utils import prune

import samestep
from samestep import SamestepError

imported = forked_with("hf")


def test_fourteen_architectures_resume_to_the_unbroken_digest(tmp_path):
    def job():
        from architectures import ARCHITECTURES, digest_after, trainer_for
        from trainer_scripts import SaveAt

        found = {}
        for name in ARCHITECTURES:
            trainer_for(name, tmp_path).model.save_pretrained(pretrained := tmp_path / name)
            for base in (None, pretrained):
                folder = tmp_path / f"{name} {bool(base)}"
                trainer = trainer_for(name, folder, base, max_steps=3, save_strategy="no")
                trainer.add_callback(SaveAt([2]))
                unbroken = digest_after(trainer)
                again = trainer_for(name, folder / "again", base, max_steps=3, save_strategy="no")
                first = samestep.digest(again.model)
                found[folder.name] = first, unbroken, digest_after(again, folder / "checkpoint-2")
        return found

    (end,) = Job(1, job).wait(300)
    assert end.status == 0, end.error
    assert len(end.value) == 2 * 14
    assert [name for name, (first, a, b) in end.value.items() if not first != a == b] == []


def test_converted_weights_in_several_files_under_sharding_and_as_the_best(tmp_path):
    def job():
        from functools import partial

        from architectures import digest_after, trainer_for

        for name in ("Mixtral", "ViT"):
            folder = tmp_path / name
            trainer = trainer_for(name, folder)
            model = trainer.model
            model.save_pretrained = partial(model.save_pretrained, max_shard_size="1KB")
            unbroken = digest_after(trainer)
            assert len(list(folder.glob("checkpoint-2/model-*"))) > 2
            for shard in (False, True):
                again = trainer_for(name, folder / str(shard), shard=shard, save_strategy="no")
                assert digest_after(again, folder / "checkpoint-2") == unbroken

            best = {"load_best_model_at_end": True, "metric_for_best_model": "youth"}
            trainer = trainer_for(
                name, folder / "best", **best, eval_strategy="steps", eval_steps=2
            )
            trainer.compute_metrics = lambda _, own=trainer: {"youth": -own.state.global_step}
            loaded = digest_after(trainer)
            assert trainer.state.best_model_checkpoint == str(folder / "best/checkpoint-2")
            stored = type(model).from_pretrained(folder / "best/checkpoint-2")
            assert loaded == samestep.digest(stored) != unbroken

    results(2, job)


CUTS = {
    "no state": lambda c: (c / "trainer_state.json").unlink(),
    "half a state": lambda c: os.truncate(c / "trainer_state.json", 40),
    "half the weights": lambda c: os.truncate(c / "model.safetensors", 2000),
    "no weights": lambda c: (c / "model.safetensors").unlink(),
    "half an optimizer": lambda c: os.truncate(c / "optimizer.pt", 2000),
    "no scheduler": lambda c: (c / "scheduler.pt").unlink(),
    "half of samestep's": lambda c: os.truncate(c / "samestep.json", 40),
    "empty": lambda c: [each.unlink() for each in list(c.iterdir())],
}


def test_a_cut_checkpoint_is_passed_over_however_it_is_named(tmp_path):
    def job():
        from architectures import digest_after, trainer_for
        from transformers.trainer_utils import get_last_checkpoint

        unbroken = digest_after(trainer_for("GPT-2", tmp_path / "whole"))
        for cut, harm in CUTS.items():
            for naming in (lambda _: True, get_last_checkpoint, lambda f: f / "checkpoint-4"):
                shutil.rmtree(folder := tmp_path / "cut", ignore_errors=True)
                harm(shutil.copytree(tmp_path / "whole", folder) / "checkpoint-4")
                trainer = trainer_for("GPT-2", folder, save_total_limit=2)
                assert digest_after(trainer, naming(folder)) == unbroken, cut
                names = sorted(each.name for each in folder.iterdir())
                assert names == ["_set-aside", "checkpoint-2", "checkpoint-4", "trace.jsonl"]
            assert digest_after(trainer_for("GPT-2", folder), True) == unbroken

        for step in (2, 4):
            CUTS["no state"](folder / f"checkpoint-{step}")
        with pytest.raises(SamestepError, match=r"(?s)no whole checkpoint in.*To train from"):
            trainer_for("GPT-2", folder).train(get_last_checkpoint(folder))
        assert digest_after(trainer_for("GPT-2", folder), get_last_checkpoint(folder)) == unbroken

    (end,) = Job(1, job).wait()
    assert end.status == 0, end.error
    assert end.output.count("passing over the damaged checkpoint") == 3 * len(CUTS)


def test_what_the_load_did_not_bring_back_is_refused_by_name(tmp_path):
    def change_a_weight(checkpoint):
        weights = load_file(checkpoint / "model.safetensors")
        weights["transformer.ln_f.bias"][0] += 1
        save_file(weights, checkpoint / "model.safetensors", {"format": "pt"})

    def drop_a_weight(checkpoint):
        weights = load_file(checkpoint / "model.safetensors")
        del weights["transformer.wpe.weight"]
        save_file(weights, checkpoint / "model.safetensors", {"format": "pt"})

    def change_a_moment(checkpoint):
        state = torch.load(checkpoint / "optimizer.pt")
        state["state"][1]["exp_avg"][0] += 1
        torch.save(state, checkpoint / "optimizer.pt")

    def job():
        from architectures import digest_after, trainer_for

        unbroken = digest_after(trainer_for("GPT-2", tmp_path / "whole"))
        harms = {"ln_f.bias": change_a_weight, "wpe": drop_a_weight, "1.exp_avg": change_a_moment}
        for name, harm in harms.items():
            harm(checkpoint := shutil.copytree(tmp_path / "whole/checkpoint-2", tmp_path / name))
            with pytest.raises(SamestepError, match=rf"1 tensor.* as they were saved: \S*{name}"):
                digest_after(trainer_for("GPT-2", tmp_path / "again"), checkpoint)
        for name in ("samestep.json", "samestep.safetensors"):  # as the message says
            (checkpoint / name).unlink()
        assert digest_after(trainer_for("GPT-2", tmp_path / "again"), checkpoint) != unbroken

        prune.identity(
            (trainer := trainer_for("GPT-2", tmp_path / "pruned")).model.transformer.wpe, "weight"
        )
        digest_after(trainer)
        with pytest.raises(SamestepError, match=r"wpe.weight was pruned"):
            digest_after(trainer_for("GPT-2", tmp_path / "again"), tmp_path / "pruned/checkpoint-2")

        digest_after(trainer_for("GPT-2", tmp_path / "bare", save_only_model=True))
        with pytest.raises(SamestepError, match="has no optimizer state"):
            digest_after(trainer_for("GPT-2", tmp_path / "bare"), tmp_path / "bare/checkpoint-2")

    results(1, job)


def test_a_layer_that_trains_beside_adapters_comes_back(tmp_path):
    def job():
        import trainer_scripts as scripts

        def with_a_free_layer(p):
            kind, arguments, options = scripts.lora_in_bf16(p)
            options["model"].base_model.model.transformer.ln_f.requires_grad_()
            return kind, arguments, options

        def train(folder, checkpoint=None):
            trainer = scripts.trainer_for(with_a_free_layer, folder, 0.1, max_steps=4)
            scripts.outcome(trainer, checkpoint)
            return samestep.digest(trainer.model)

        assert train(tmp_path) == train(tmp_path / "again", tmp_path / "checkpoint-2")

    results(1, job)


def test_a_folder_in_use_and_a_url_are_refused(tmp_path):
    def first():
        import transformers
        from architectures import digest_after, trainer_for

        class Wait(transformers.TrainerCallback):
            def on_save(self, *_, **__):
                while not (tmp_path / "go").exists():
                    time.sleep(0.01)

        (trainer := trainer_for("GPT-2", tmp_path / "run")).add_callback(Wait())
        return digest_after(trainer)

    def second():
        from architectures import digest_after, trainer_for

        os.chdir(tmp_path)
        for url in ("gs://bucket/run", "s3://bucket/run"):
            with pytest.raises(SamestepError, match="URL"):
                trainer_for("GPT-2", url).train()
        while not (tmp_path / "run/checkpoint-2").exists():
            time.sleep(0.01)
        with pytest.raises(SamestepError, match="Another run"):
            trainer_for("GPT-2", tmp_path / "run").train(True)
        return digest_after(trainer_for("GPT-2", tmp_path / "own"))

    job = Job(1, first)
    try:
        unbroken = results(1, second)
    finally:
        (tmp_path / "go").touch()
    assert [each.value for each in job.wait()] == unbroken
    assert sorted(os.listdir(tmp_path)) == ["go", "own", "run"]


@pytest.mark.parametrize("limit", [None, 1, 2])
def test_stops_change_neither_the_best_checkpoint_nor_those_that_stay(tmp_path, limit):
    """The best step is the first, at which an undisturbed run saves nothing."""

    def train(folder, stops_after=(), resume=None):
        import transformers
        from architectures import digest_after, trainer_for

        class Stop(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step + 1 in stops_after:
                    os.kill(os.getpid(), signal.SIGTERM)

        options = {"load_best_model_at_end": True, "metric_for_best_model": "youth"}
        options |= {"eval_strategy": "steps", "eval_steps": 1, "save_total_limit": limit}
        trainer = trainer_for("GPT-2", folder, max_steps=6, save_steps=2, **options)
        trainer.compute_metrics = lambda _: {"youth": -trainer.state.global_step}
        trainer.add_callback(Stop())
        return digest_after(trainer, resume), trainer.state.best_model_checkpoint

    def steps_in(folder):
        return {int(each.name.split("-")[1]) for each in folder.glob("checkpoint-*")}

    def job():
        whole, stopped = tmp_path / "whole", tmp_path / "stopped"
        for step in (1, 3, 5):
            with pytest.raises(SystemExit, match="75"):
                train(stopped, [step], step > 1 or None)
            assert {step, step - 1} - {0} <= steps_in(stopped)
        assert train(stopped, resume=True) == train(whole)
        assert steps_in(stopped) == steps_in(whole) | (set() if limit else {1, 3, 5})

    results(1, job)


@pytest.mark.parametrize("evaluates", [None, "steps", "epoch"])
def test_a_stop_in_the_last_step_loses_nothing_and_adds_nothing(tmp_path, evaluates):
    """The last of a run that saves no checkpoints, or of one that stops early."""

    def train(folder, stops=False, resume=None):
        import transformers
        from architectures import digest_after, trainer_for

        class Stop(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if stops and not evaluates and state.global_step == 9:
                    os.kill(os.getpid(), signal.SIGTERM)

            def on_evaluate(self, args, state, control, **_):
                if stops and control.should_training_stop:
                    os.kill(os.getpid(), signal.SIGTERM)

        options = {"save_strategy": evaluates or "no", "eval_strategy": evaluates or "no"}
        options |= {"eval_steps": 2, "metric_for_best_model": "youth"} if evaluates else {}
        trainer = trainer_for("GPT-2", folder, max_steps=10, **options)
        trainer.compute_metrics = lambda _: {"youth": -trainer.state.global_step}
        if evaluates:
            trainer.add_callback(transformers.EarlyStoppingCallback(1))
        trainer.add_callback(Stop())
        return digest_after(trainer, resume), trainer.state.global_step

    def job():
        with pytest.raises(SystemExit, match="75"):
            train(tmp_path / "stopped", stops=True)
        assert train(tmp_path / "stopped", resume=True) == train(tmp_path / "whole")

    results(1, job)
