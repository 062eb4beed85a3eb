"""samestep as a user installs it: in a venv of its own, with only its declared dependencies."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
SITE = Path(sysconfig.get_path("purelib"))
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]


def call(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == status, done.stdout.decode()
    return done.stdout.decode()


class Home:
    """A venv that gets its other packages as links to the tests' own, so nothing is downloaded."""

    def __init__(self, folder, source, extra):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        self.samestep = folder / "bin" / "samestep"
        self.site = next(folder.glob("lib/python*/site-packages"))
        # The tests' interpreter builds and installs, and the venv's own runs the command.
        pip = [sys.executable, "-m", "pip", "install", *OFFLINE, "--ignore-installed"]
        call(*pip, "--prefix", folder, source, cwd=folder)
        self._link(importlib.metadata.Distribution.at(next(self.site.glob("*-info"))), extra, set())

    def _link(self, package, extra, seen):
        for needed in map(Requirement, package.requires or ()):
            if needed.name in seen or (
                needed.marker and not needed.marker.evaluate({"extra": extra})
            ):
                continue
            seen.add(needed.name)
            found = importlib.metadata.distribution(needed.name)
            for name in {path.parts[0] for path in found.files} - {"..", "__pycache__"}:
                if (SITE / name).exists() and not (self.site / name).exists():
                    (self.site / name).symlink_to(SITE / name)
            self._link(found, "", seen)

    def run(self, *arguments, status=0):
        return call(self.python, self.samestep, *arguments, cwd=self.folder, status=status)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree's package, as a repository with one commit."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-nm", "All"]):
        call("git", *words, cwd=folder)
    return folder


def test_a_wheel_has_every_file_and_works_without_the_extra(clone, tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path]
    call(*build, "--wheel", clone, cwd=tmp_path)
    home = Home(tmp_path / "home", next(tmp_path.glob("*.whl")), extra="")
    files = call("git", "ls-files", "samestep", cwd=clone / "src").splitlines()
    assert files and [name for name in files if not (home.site / name).exists()] == []

    assert "digest: " in home.run("train", "relu", "--steps", "2")
    message = home.run("train", "images", "-n", "2", status=1)
    assert message.count("pip install pillow") == 1 and "scikit-learn" in message
    assert "Traceback" not in message


def test_from_a_git_url_with_the_extra_it_trains_on_two_processes(clone, tmp_path):
    home = Home(tmp_path / "home", f"git+{clone.as_uri()}", extra="recipes")
    where = call(home.python, "-c", "import samestep; print(samestep.__file__)", cwd=tmp_path)
    assert where.startswith(str(home.site))
    assert "processes: 2" in home.run("train", "images", "-n", "2", "--steps", "3")
    assert (home.folder / "runs" / "images" / "model.safetensors").exists()
