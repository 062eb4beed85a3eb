"""Every ```python block in the README and the manual is a script that runs, and links resolve."""

import os
import re
import runpy
from pathlib import Path

import pytest
from processes import results

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


def run_script(path):
    os.chdir(path.parent)
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("code", SCRIPTS)
def test_an_example_runs_on_two_processes(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    assert results(2, run_script, tmp_path / "example.py") == [None, None]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
