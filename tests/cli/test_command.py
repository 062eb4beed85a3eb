"""Help, the version, and suggestions."""

import contextlib
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from samestep import cli
from samestep.base import statuses

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("words", ["--help", "--version", "run --help", "train images --help"])
def test_help_imports_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "samestep", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "samestep" in done.stdout and "argparse" in imported
    assert not imported & {"torch", "numpy", "PIL", "safetensors", "cloudpickle"}


def test_the_version_is_the_projects(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["--version"])
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    assert capsys.readouterr().out == f"samestep {version}\n"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("trian images", "Did you mean train?"),
        ("train image", "Did you mean images?"),
        ("train images --epohcs 3", "no flag --epohcs. Did you mean --epochs?"),
        ("train images --batch=3", "no flag --batch. Did you mean --batch-size?"),
        ("train images --batch_size 3", "Did you mean --batch-size?"),
        ("train images --model LeNet", "Did you mean lenet?"),
        ("train relu --zzz", "no flag --zzz. --help lists them."),
        ("train relu 5", "'5' belongs to no flag"),
        ("run --lane 2 x.py", "Did you mean --lanes?"),
        ("inspect x --jsn", "Did you mean --json?"),
        ("--verison", "Did you mean --version?"),
        ("", "required: COMMAND"),
        ("train.py", "samestep run train.py"),
    ],
)
def test_an_unknown_word_gets_a_suggestion(words, advice, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        cli.main(words.split())
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "advice"), [("trian.py", "Did you mean train.py?"), ("python3 train.py", "Leave")]
)
def test_a_missing_script_gets_a_suggestion(words, advice, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()
    assert cli.main(["run", *words.split()]) == 1
    assert advice in capsys.readouterr().err


def test_each_exit_status_is_documented():
    table = (ROOT / "docs" / "reference.md").read_text().partition("### Exit statuses")[2]
    table = table.partition("\n## ")[0]
    values = {str(value) for name, value in vars(statuses).items() if name.isupper()}
    assert values and values <= set(re.findall(r"\d+", table))


@pytest.mark.parametrize("words", ["--help", "train imgs"])
def test_no_color_keeps_a_terminal_plain(words):
    reader, writer = pty.openpty()
    environment = {**os.environ, "NO_COLOR": "1", "TERM": "xterm-256color"}
    command = [sys.executable, "-m", "samestep", *words.split()]
    shown = b""
    with subprocess.Popen(command, stdout=writer, stderr=writer, env=environment):
        os.close(writer)
        with contextlib.suppress(OSError):  # a terminal with no writer ends in an error
            while data := os.read(reader, 4096):
                shown += data
    os.close(reader)
    assert b"usage: samestep" in shown and b"\x1b" not in shown
