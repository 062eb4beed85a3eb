"""`samestep check` and `samestep doctor`."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from launches import Launch
from loop_checks import fork_jobs_from_here
from processes import Job

from samestep import cli
from samestep.check import trials, verdict

PLANTED = str(Path(__file__).with_name("planted.py"))
ROOT = Path(__file__).parents[2]


def run_script(arguments):
    if arguments[:2] == ["-m", "samestep"]:
        sys.exit(cli.main(arguments[2:]))
    sys.argv = list(arguments)
    runpy.run_path(arguments[0], run_name="__main__")


def execute(arguments, processes, variables):
    """A trial in forked processes, which start ten times as fast but share one hash seed."""
    outcomes = Job(processes, run_script, list(arguments), environment=variables).wait()
    return outcomes[0].status, "".join(each.output for each in outcomes)


@pytest.fixture
def forked(monkeypatch):
    monkeypatch.setattr(trials, "_execute", execute)


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        (
            "rank",
            ["2 processes: DIFFERENT in step 1", "the loss of lane 1", "rank, which it reads at"],
        ),
        ("counter", ["DIFFERENT in step 1", "the loss of lane 1", "so look for", "run.ignore"]),
        ("unseeded", ["DIFFERENT in step 1", "loss of all lanes", "Even two runs on one process"]),
        ("cache", ["DIFFERENT before the first step", "Cause: something that the first run left"]),
        ("score", ["2 processes: DIFFERENT after step 8", "an evaluation's size"]),
        ("schedule", ["resume: DIFFERENT in step 6", "the optimizer's lr.", "run.ignore"]),
    ],
)
def test_it_finds_a_planted_mistake(mistake, expected, tmp_path, capsys, forked):
    assert cli.main(["check", PLANTED, mistake, str(tmp_path / "run")]) == 1
    output = capsys.readouterr().out
    assert [text for text in expected if text not in output] == [], output


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("sum", "Cause: the loss is 1/2 of the whole batch's, so it is a sum"),
        ("tokens", "Cause: the loss is a mean over"),
        ("pairs", "it is no mean over independent samples"),
        ("hook", "The losses agree, and the gradient of model.0.weight differs most"),
        ("fp16", "too small by the loss scale"),
        ("in place", "Cause: torch.distributed's all_reduce, at"),
    ],
)
def test_another_objective_fails_with_its_cause(mistake, cause, tmp_path, capsys, forked):
    assert cli.main(["check", "-n", "1", "--steps", "1", PLANTED, mistake, str(tmp_path)]) == 1
    output = capsys.readouterr().out
    assert cause in output and "The bits agree" not in output
    assert output.splitlines()[-1].startswith("FAILED: the lanes train another objective")


@pytest.mark.parametrize("untracked", ["optimizer", "average"])
def test_what_is_not_tracked_is_no_mistake(untracked, tmp_path, capsys, forked):
    assert cli.main(["check", "--steps", "6", PLANTED, untracked, str(tmp_path)]) == 0
    assert "resume: the same bits" in capsys.readouterr().out


def test_a_model_with_collectives_may_depend_on_the_lanes(tmp_path, capsys, forked):
    assert cli.main(["check", "-n", "1", "--steps", "1", PLANTED, "gathered", str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith("but the objective depends on the lanes.\n")


def test_state_that_follows_one_lane_is_named(tmp_path, capsys, forked):
    assert cli.main(["check", "-n", "1", "--steps", "1", PLANTED, "codebook", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "model.seen: fn leaves other values" in output and "The bits agree" not in output


def test_a_logged_figure_that_follows_one_process_is_named(tmp_path, capsys, forked):
    assert cli.main(["check", "--steps", "1", PLANTED, "logs", str(tmp_path)]) == 0
    assert "notice: the logged 'width' depends on the number of" in capsys.readouterr().out


def test_a_forward_pass_on_the_main_process_is_no_difference(tmp_path, capsys, forked):
    assert cli.main(["check", "--steps", "3", PLANTED, "preview", str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith("The bits agree.\n")


def test_it_finds_an_unordered_set_with_real_interpreters(tmp_path, capsys):
    assert cli.main(["check", "--steps", "2", PLANTED, "set", str(tmp_path / "run")]) == 1
    assert "an unordered set" in capsys.readouterr().out


def test_a_right_script_passes_and_its_folder_is_untouched(tmp_path, capsys, forked):
    (tmp_path / "best.pt").write_text("trained for a week")
    assert cli.main(["check", PLANTED, "saves", str(tmp_path / "run")]) == 0
    output = capsys.readouterr().out
    assert "recorded 11 step(s), 1 evaluation(s)" in output and "ended after 8 batches" in output
    assert "2 processes: the same bits" in output
    assert "stop after step 4 and resume: the same bits" in output
    assert "stop after step 9 and resume: the same bits" in output
    assert "model.1: these draw random numbers" in output
    assert output.endswith("The bits agree.\n")
    assert os.listdir(tmp_path) == ["best.pt"]
    assert (tmp_path / "best.pt").read_text() == "trained for a week"


def test_a_trial_leaves_no_model_that_could_pass_for_a_trained_one(tmp_path, forked):
    assert cli.main(["check", PLANTED, "saves", str(tmp_path / "run")]) == 0
    assert os.listdir(tmp_path) == []


def test_a_failing_script_is_shown(tmp_path, capsys, forked):
    (tmp_path / "broken.py").write_text("raise KeyError('no such column')")
    assert verdict.check([str(tmp_path / "broken.py")], 2, 4, 4) == 1
    assert "no such column" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", ["images", "text", "relu"])
def test_every_recipe_passes(recipe, tmp_path, capsys, forked):
    arguments = ["-m", "samestep", "train", recipe, "--out", str(tmp_path / "run")]
    assert cli.main(["check", "--steps", "4", *arguments]) == 0
    output = capsys.readouterr().out
    assert output.count("the same bits") == 2 and "notice" not in output
    assert os.listdir(tmp_path) == []


def save_a_tiny_gpt2(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, GPT2Config

    ByT5Tokenizer().save_pretrained(folder)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": None, "eos_token_id": None}
    config = GPT2Config(vocab_size=len(AutoTokenizer.from_pretrained(folder)), **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


FOR_RANKS = ROOT / "examples" / "plain_ddp.py"


def test_the_example_for_ranks_passes():
    ended = Launch("samestep", "check", "--ranks", 2, FOR_RANKS).wait()
    assert ended.status == 0 and ended.output.endswith("in every collective of tensors.\n")


@pytest.mark.parametrize(
    "example", sorted(set(ROOT.glob("examples/*.py")) - {FOR_RANKS}), ids=lambda path: path.stem
)
def test_every_example_passes(example, tmp_path, tmp_path_factory):
    flags = [] if example.stem == "contrastive" else ["--out", str(tmp_path / "run")]
    flags += ["--tiny"] * (example.stem in ("finetune_language_model", "trainer_lora"))
    model = str(tmp_path_factory.mktemp("model"))
    flags += ["--model", model, "--text", str(example)] * (example.stem == "sharded_gpt2")

    def check():
        if "--model" in flags:
            save_a_tiny_gpt2(model)
        if "--tiny" in flags:
            from transformers import ByT5Tokenizer, GPT2LMHeadModel  # noqa: F401
        # Imported once, and not in every trial.
        for line in re.findall(
            r"^(?:from|import) (?:lightning|peft|sklearn|samestep\.).*", example.read_text(), re.M
        ):
            exec(line)
        fork_jobs_from_here()
        trials._execute = execute
        return cli.main(["check", "-n", "2", "--steps", "4", str(example), *flags])

    (outcome,) = Job(1, check).wait()
    assert outcome.value == 0, outcome
    assert "2 processes: the same bits" in outcome.output
    assert "notice" not in outcome.output
    assert os.listdir(tmp_path) == []


LIGHTNING = """
import lightning, torch, samestep.lightning

class Module(lightning.LightningModule):
    def __init__(self, kind=torch.nn.Linear):  # only weights_only=False loads a class
        super().__init__()
        self.save_hyperparameters()
        self.layer = kind(3, 1)

    def training_step(self, x):
        self.logger.experiment.add_histogram("weight", self.layer.weight)
        return self.layer(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

lightning.seed_everything(0)
trainer = lightning.Trainer(
    strategy=samestep.lightning.Strategy(lanes=1),
    callbacks=[lightning.pytorch.callbacks.LearningRateMonitor()],
    max_epochs=2,
)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(8, 3)), weights_only=False)
"""


def test_a_lightning_script_may_use_its_logger_and_load_more_than_weights(tmp_path):
    def check():
        import samestep.lightning  # noqa: F401

        fork_jobs_from_here()
        trials._execute = execute
        os.chdir(tmp_path)
        Path("train.py").write_text(LIGHTNING)
        return cli.main(["check", "--steps", "4", "train.py"])

    (outcome,) = Job(1, check).wait()
    assert outcome.value == 0 and "and resume: the same bits" in outcome.output, outcome.output
    assert os.listdir(tmp_path) == ["train.py"]


@pytest.mark.parametrize("transport", ["shared", "network"])
def test_doctor(transport):
    outcomes = Job(2, cli.main, ["doctor", "--transport", transport]).wait()
    assert [each.value for each in outcomes] == [0, 0]
    text = outcomes[0].output
    assert "launcher: torchrun\nprocesses: 2\n" in text
    assert f"transport: {transport}" in text
    assert len(re.findall(r"\d: host .*device cpu", text)) == 2
    assert re.search(r"latency: [1-9].*\nbandwidth: [1-9]", text)
