"""`--config`, and the settings that a recipe saves."""

import codecs
import os
import sys

import pytest
from processes import Job

from samestep import cli
from samestep.checkpoint.lock import Lock
from samestep.cli import processes, train

CONFIG = '# é\nmodel = "small"\nbatch-size = 8\nlr = 3e-3\nsync_batchnorm = true\ndata = "café"\n'


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """The options that a recipe would get."""
    monkeypatch.setattr(train, "command", vars)

    def parse(content, *flags, recipe="images"):
        path = tmp_path / "c.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return cli.main(["train", recipe, *flags, "--config", str(path)])

    return parse


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
    ],
)
def test_a_file_is_read_however_it_was_saved(parse, mark, encoding, newline):
    found = parse(mark + CONFIG.replace("\n", newline).encode(encoding))
    names = "model", "batch_size", "lr", "sync_batchnorm", "data", "seed"
    assert [found[name] for name in names] == ["small", 8, 0.003, True, "café", 0]


def test_typed_flags_win_even_with_their_default_value(parse):
    found = parse(CONFIG + "seed = 4\nn = 3", "--seed=0", "--no-sync-batchnorm", "-n1")
    assert (found["seed"], found["sync_batchnorm"], found["processes"]) == (0, False, 1)
    assert found["batch_size"] == 8


def test_a_later_file_wins(parse, tmp_path):
    (tmp_path / "base.toml").write_text("lr = 1\nseed = 7")
    found = parse("lr = 2", f"--config={tmp_path / 'base.toml'}")
    assert (found["lr"], found["seed"]) == (2, 7)


def test_a_typed_flag_overrules_a_key_that_excludes_it(parse):
    found = parse("steps = 5", "--epochs", "2", recipe="text")
    assert (found["steps"], found["epochs"]) == (None, 2)


def test_launched_processes_get_the_values_and_not_the_file(monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "launch", lambda options, arguments: arguments)
    (tmp_path / "c.toml").write_text('n = 2\nout = "-x"')
    assert cli.main(["train", "relu", "--config", str(tmp_path / "c.toml"), "--steps", "3"]) == [
        *("-m", "samestep", "train", "relu"),
        *("--nproc-per-node=2", "--out=-x", "--steps", "3"),
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("batchsize = 8", "no key 'batchsize'. Did you mean batch_size?"),
        ("learning_rate = 0.1", "Did you mean lr?"),
        ("# lr = 1", "it sets nothing"),
        ("colour = 1", "The keys are the flags in --help."),
        ('model = "lsmt"', "model needs one of transformer, lstm, not 'lsmt'. Did you mean lstm?"),
        ("steps = 0", "steps needs a number above 0"),
        ("steps = 2.5", "steps needs a whole number, not '2.5'"),
        ("lr = nan", "lr needs a number of 0 or more"),
        ('lr = "0,1"', "lr needs a number such as 0.01"),
        ("steps = true", "steps needs one number"),
        ("lr = [1, 2]", "lr needs one number"),
        ('node_rank = "x"', "node_rank can't be 'x'"),
        ('tensorboard = "false"', "true or false without quotes"),
        ("steps = 1\nepochs = 1", "both steps and epochs"),
        ("batch-size = 1\nbatch_size = 2", "both batch-size and batch_size"),
        ("[train]\nlr = 1", "a table [train]"),
        (r'data = "C:\new\text"', "single quotes"),
        ("lr = 1\nmodel = lstm\nseed = 1", "'model = lstm'"),
        ("lr = 1\nseed = [\n\n", "isn't TOML"),
        (b'lr = 1\ndata = "caf\xe9"', "line 2 isn't UTF-8"),
        pytest.param(b"#" * (2 << 20), "more than 1 MB", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_file(parse, capsys, content, words):
    with pytest.raises(SystemExit, match=r"^2$"):
        parse(content, recipe="text")
    message = capsys.readouterr().err
    assert "c.toml: " in message and words in message


@pytest.mark.parametrize(("name", "words"), [("none.toml", "No such file"), ("", "settings.toml")])
def test_a_path_that_is_no_file_is_named(tmp_path, capsys, name, words):
    with pytest.raises(SystemExit, match=r"^2$"):
        cli.main(["train", "relu", "--config", str(tmp_path / name)])
    assert words in capsys.readouterr().err


def run_recipe(*arguments, count=1):
    def command():
        sys.exit(cli.main(["train", *map(str, arguments)]))

    outcomes = Job(count, command).wait()
    return max(each.status for each in outcomes), outcomes[0].output


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_bytes(os.urandom(4000))
    flags = "--steps 2 --width 32 --layers 1 --block 8 --batch-size 4 --model lstm --eval-bytes 64"
    return ["text", "--data", tmp_path / "text.txt", *flags.split()]


@pytest.mark.parametrize("recipe", ["images", "text", "relu"])
def test_saved_settings_repeat_a_run(recipe, text, tmp_path, monkeypatch):
    first, again = tmp_path / 'a "b" \\ é😀', tmp_path / "again"
    flags = text if recipe == "text" else [recipe, "--steps", 2]
    status, output = run_recipe(*flags, "--lr", 1e-05, "--seed", 5, "--lanes", 3, "--out", first)
    assert status == 0, output
    config = ["--config", str(first / "settings.toml")]
    status, output = run_recipe(recipe, *config, "--out", again, count=2)
    assert status == 0, output
    assert (again / "model.safetensors").read_bytes() == (first / "model.safetensors").read_bytes()

    monkeypatch.setattr(train, "command", vars)
    saved = cli.main(["train", recipe, *config])
    assert (saved["out"], saved["threads"], saved["processes"]) == (str(first), 1, 1)
    assert recipe != "images" or saved["model"] == "small"


def test_only_a_command_that_is_accepted_changes_the_saved_settings(text, tmp_path):
    path = tmp_path / "out" / "settings.toml"
    assert run_recipe(*text, "--out", path.parent)[0] == 0
    before = path.read_text()
    for change in (["--lr", 0.5], ["--batch-size", 8], ["--seed", 1]):
        assert run_recipe("text", "--config", path, "--steps", 3, *change)[0] == 1
        assert path.read_text() == before
    lock = Lock(path.parent)
    assert "Another run" in run_recipe("text", "--config", path, "--steps", 3)[1]
    assert path.read_text() == before
    lock.release()
    assert run_recipe("text", "--config", path, "--steps", 3)[0] == 0
    assert path.read_text() == before.replace("steps = 2", "steps = 3") != before


@pytest.mark.parametrize("recipe", ["images", "text", "relu"])
def test_precision_changes_the_bits_and_the_processes_do_not(recipe, text, tmp_path):
    # The ReLU's sums over 8 lanes overflow fp16 in the first step, whose gradient is compared.
    own = {"images": [], "relu": ["--inputs", "ones", "--lanes", 8]}
    flags = text if recipe == "text" else [recipe, *own[recipe]]
    weights = []
    for precision, count in [("fp32", 1), ("bf16", 1), ("fp16", 1), ("fp16", 2)]:
        out = tmp_path / f"{precision}-{count}"
        more = ["--steps", 8, "--precision", precision, "--out", out]
        status, output = run_recipe(*flags, *more, count=count)
        assert status == 0, output
        assert f'precision = "{precision}"' in (out / "settings.toml").read_text()
        weights.append((out / "model.safetensors").read_bytes())
    assert len(set(weights)) == 3 and weights[2] == weights[3]
