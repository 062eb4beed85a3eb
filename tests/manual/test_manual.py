"""Every example in the README and the manual is run, and its result is checked.

A whole script is a ```python block. It asserts something, or a ```text block right below it has
what it prints. A fragment or a diff has `<!-- check: NAME -->` above it. The function NAME in this
folder's `<page>_examples.py` gets `example`, which runs the block (of a diff, the new side) with
the names that it is given, and returns all names. It runs on 2 processes, or on its `processes`.
With 0 of those it runs in no job, and starts jobs of its own, as a stop and a resume need.

A module names in `SLOW_IMPORTS` the frameworks that its checks import. All such pages are one test,
whose jobs are forked from a process that has imported those.

A ```sh block has such a comment too, and its function has `processes = 0`. It calls
`example(folder, replacements={old: new})`, which runs the block with `bash -e` in that folder, and
returns all that it printed. The function starts in an empty folder, which is the default.
`replacements` swaps host names and sizes for loopback and tiny ones. A block that can't run here is
a ```console block, whose `samestep` commands are only parsed.
"""

import contextlib
import importlib
import inspect
import io
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from loop_checks import fork_jobs_from_here
from processes import JOB_VARIABLES, Job, results

import samestep
from samestep.cli import build_parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"(?:<!-- check: (\w+) -->\n)?^```(python|py|diff)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?",
    re.S | re.M,
)
SHELL_BLOCK = re.compile(
    r"(?:<!-- check: (\w+) -->\n)?^```(?:sh|bash|shell)\n(.*?)^```", re.S | re.M
)
CONSOLE_BLOCK = re.compile(r"^```console\n(.*?)^```", re.S | re.M)


class Example(NamedTuple):
    code: str
    check: object
    printed: str


def new_side(diff):
    return "".join(line[1:] or "\n" for line in diff.splitlines(True) if line[0] != "-")


def module_of(page):
    return importlib.import_module(f"{page.stem.lower().replace('-', '_')}_examples")


def slow_imports_of(page):
    has_module = "<!-- check: " in page.read_text()
    return getattr(module_of(page), "SLOW_IMPORTS", []) if has_module else []


def examples_of(page):
    return [
        Example(
            new_side(code) if kind == "diff" else code,
            getattr(module_of(page), name) if name else None,
            printed,
        )
        for name, kind, code, printed in BLOCK.findall(page.read_text())
    ]


def run_one(example, folder):
    def execute(**names):
        names["__name__"] = "__main__"
        exec(compile(example.code, str(folder / "example.py"), "exec"), names)
        return names

    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        example.check(execute) if example.check else execute()
    return printed.getvalue()


def run_all(examples):
    """In one job, since a framework's import takes longer than its examples."""
    return [run_one(*each) for each in examples]


def check_page(page, root):
    jobs = {}
    for number, example in enumerate(examples_of(page)):
        assert example.check or example.printed or "assert " in example.code, example.code
        (folder := root / f"{page.stem}-{number}").mkdir()
        (folder / "example.py").write_text(example.code)
        jobs.setdefault(getattr(example.check, "processes", 2), []).append((example, folder))
    for count, examples in jobs.items():
        found = results(count, run_all, examples)[0] if count else run_all(examples)
        for (example, _), printed in zip(examples, found, strict=True):
            assert not example.printed or printed == example.printed


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples_of(p) and not slow_imports_of(p)], ids=lambda p: p.name
)
def test_a_pages_examples_give_their_results(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # which also undoes the examples' changes of folder
    check_page(page, tmp_path)


def check_after_slow_imports(root):
    pages = list(filter(slow_imports_of, PAGES))
    for name in (name for page in pages for name in slow_imports_of(page)):
        importlib.import_module(name)
    fork_jobs_from_here()
    for page in pages:
        check_page(page, root)


def test_the_examples_for_frameworks_give_their_results(tmp_path):
    job = Job(1, check_after_slow_imports, tmp_path, environment={"HF_HUB_OFFLINE": "1"})
    [outcome] = job.wait(timeout_s=220)
    assert outcome.status == 0, outcome.error or outcome.output


def run_in_bash(code, folder=".", replacements=None):
    for old, new in (replacements or {}).items():
        assert old in code, f"{old!r} is not in the block:\n{code}"
        code = code.replace(old, str(new))
    environment = {k: v for k, v in os.environ.items() if k not in JOB_VARIABLES}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    environment["HF_HUB_OFFLINE"] = "1"
    with subprocess.Popen(
        ["bash", "-e", "-o", "pipefail", "-c", code],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            output, _ = shell.communicate(timeout=200)
        except subprocess.TimeoutExpired:
            os.killpg(shell.pid, signal.SIGKILL)
            raise
    assert shell.returncode == 0, f"{code}\n{output}"
    return output


@pytest.mark.parametrize(
    ("page", "name", "code"),
    [
        pytest.param(page, name, code, id=f"{page.name}-{name}")
        for page in PAGES
        for name, code in SHELL_BLOCK.findall(page.read_text())
    ],
)
def test_a_shell_block_gives_its_result(page, name, code, tmp_path, monkeypatch):
    assert name, f"Give it a check, or make it a console block:\n{code}"
    monkeypatch.chdir(tmp_path)
    outputs = []

    def example(folder=".", replacements=None):
        outputs.append(run_in_bash(code, folder, replacements))
        return outputs[-1]

    getattr(module_of(page), name)(example)
    assert outputs, f"{name} didn't run its block"


def samestep_commands(block):
    """Each one's arguments. A shell variable stands for the number 1."""
    for line in block.replace("\\\n", " ").splitlines():
        if found := re.match(r"(?:\$ )?(?:\w+=\S* )*(?:srun .*?)?samestep (.*)", line):
            yield shlex.split(re.sub(r"\$\{?\w+\}?", "1", found[1]), comments=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_that_cannot_run_here_are_parsed(page):
    for block in CONSOLE_BLOCK.findall(page.read_text()):
        for arguments in samestep_commands(block):
            assert "command" in build_parser().parse_args(arguments), arguments


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_all_of_run():
    page = (ROOT / "docs" / "reference.md").read_text()
    public = [name for name in vars(samestep.Run) if not name.startswith("_")]
    names = [*inspect.signature(samestep.Run).parameters, *public]
    assert [name for name in names if not re.search(rf"(`|run\.){name}\b", page)] == []
