"""Both fronts on the baseline commit and on today's code: every bit and logged row is the same.

As a script, this file is the baseline's side. Both sides run today's scripts of tests/fronts.
"""

import importlib

import pytest
import torch
from earlier_commits import BASELINE, running_on, side_folder
from loop_checks import fork_jobs_from_here
from processes import results

import samestep

SHARDED = "language_model", "lora_in_bf16"


def trainers(folder, resume_step=None):
    """Under a script's name: its digest, its rows, and the step that it began with."""
    import transformers
    from trainer_scripts import SCRIPTS, outcome, trainer_for

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            steps.append(state.global_step)

    found = {}
    cases = [(each, False) for each in SCRIPTS]
    for script, shard in cases + [(each, True) for each in SCRIPTS if each.__name__ in SHARDED]:
        steps, out = [], folder / (script.__name__ + ", sharded" * shard)
        trainer = trainer_for(script, out, 0.2, shard=shard)
        trainer.add_callback(Steps())
        weights, rows = outcome(trainer, resume_step and out / f"checkpoint-{resume_step}")
        found[out.name] = samestep.digest(weights), rows, steps[0]
    return found


def lightning_modules(folder):
    """Under a kind of data: the digests of the weights and the predictions, the rows and scores."""
    from lightning_scripts import OPTIONS, SaveEverywhere, set_up

    found = {}
    for kind in OPTIONS:
        # CHANGELOG.md's way to the baseline's order. A resume keeps that order without it.
        options = {"callbacks": [SaveEverywhere(folder / kind)], "use_distributed_sampler": False}
        trainer, model, data = set_up(kind, folder, 0.3, **options)
        trainer.fit(model, data)
        rows = list(trainer.logger.rows)
        scores = [each(model, data, verbose=False) for each in (trainer.validate, trainer.test)]
        logits = torch.cat([each["logits"] for each in trainer.predict(model, data)])
        found[kind] = samestep.digest(model), rows, scores, samestep.digest({"logits": logits})
    return found


def resumed_lightning_modules(folder):
    """From one checkpoint of each hook that wrote any."""
    from lightning_scripts import OPTIONS, set_up

    found = {}
    for kind in OPTIONS:
        paths = sorted((folder / kind).iterdir(), reverse=True)
        for path in {each.stem.split()[0]: each for each in paths}.values():
            trainer, model, data = set_up(kind, folder, 0.3)
            trainer.fit(model, data, ckpt_path=path)
            found[kind, path.stem] = samestep.digest(model), trainer.logger.rows
    return found


def from_the_start(folder):
    return [results(1, each, folder / each.__name__)[0] for each in (trainers, lightning_modules)]


def after_importing(module, *job):
    """The job's results. Its processes don't each import the framework."""

    def parent():
        importlib.import_module(module)
        fork_jobs_from_here()
        return results(*job)

    return results(1, parent, wait_s=200)[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("baseline")


@pytest.fixture(scope="module")
def sides(folder):
    with running_on(BASELINE, __file__, folder, ours=["tests/fronts"]):
        today = from_the_start(folder / "today")
    return torch.load(folder / "baseline.pt"), today


def test_every_trainer_ends_as_on_the_baseline(sides):
    (baseline, _), (today, _) = sides
    assert len(today) == 11 and today == baseline


def test_every_lightning_module_ends_as_on_the_baseline(sides):
    (_, baseline), (_, today) = sides
    assert len(today) == 5 and today == baseline


def test_the_baseline_s_trainers_go_on_to_the_same_end_on_two_processes(sides, folder):
    expected = {name: (digest, rows, 3) for name, (digest, rows, _) in sides[0][0].items()}
    for found in after_importing("trainer_scripts", 2, trainers, folder / "baseline/trainers", 2):
        assert found == expected


def test_the_baseline_s_lightning_modules_go_on_to_the_same_end_on_three_processes(sides, folder):
    saved = folder / "baseline/lightning_modules"
    main, *others = after_importing("lightning_scripts", 3, resumed_lightning_modules, saved)
    assert len(main) == 4 * 5
    for case, (digest, rows) in main.items():
        expected_digest, all_rows, *_ = sides[0][1][case[0]]
        assert {digest, *(each[case][0] for each in others)} == {expected_digest}, case
        assert 0 < len(rows) < len(all_rows) and rows == all_rows[-len(rows) :], case


if __name__ == "__main__":
    side = side_folder()
    torch.save(from_the_start(side / "baseline"), side / "baseline.pt")
