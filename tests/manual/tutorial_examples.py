import json
import re
import runpy
from pathlib import Path

from example_jobs import on, starts_jobs
from processes import Job, free_port

import samestep

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
SCRIPT = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
# The same, and it does what the reader's scheduler does. A stop comes after the next step.
STOPPING = "import os\n" + SCRIPT.replace(
    "batch, optimizer)\n",
    "batch, optimizer)\n        if run.steps == 186:\n            os.kill(os.getpid(), 15)\n",
)


def the_script(example):
    """The page's transcripts have the steps; their figures depend on the CPU."""
    names = example()
    if names["run"].is_main:
        rows = map(json.loads, Path("runs/circle/metrics.jsonl").read_text().splitlines())
        rows = [row for row in rows if "accuracy" in row]
        assert [(row["step"], row["epoch"]) for row in rows] == [(160, 9), (320, 19), (480, 29)]
        right = names["model"].eval()(names["points"][1000:]).argmax(1) == names["inside"][1000:]
        assert rows[-1]["accuracy"] == int(right.sum()) / 200 > 0.95


def digest_line():
    """Of an unbroken run on one process."""

    def train():
        return samestep.digest(runpy.run_path("../train.py")["model"])

    return f"digest: {on(1, train, folder='unbroken')}\n"


@starts_jobs
def a_stop(example):
    Path("train.py").write_text(STOPPING)
    Path("runs/circle").mkdir(parents=True)
    output = example(replacements={"train.py": "train.py || echo status $?"})
    assert re.search(r"samestep: stopped .* saved in ", PAGE)[0] in output
    assert output.endswith("status 75\n")


@starts_jobs
def two_hosts(example):
    Path("train.py").write_text(STOPPING)
    stopped = Job(2, runpy.run_path, str(Path("train.py").resolve())).wait()
    assert [each.status for each in stopped] == [75, 75], stopped[0].output
    Path("train.py").write_text(SCRIPT)
    output = example(replacements={"29731": free_port(), "wait": "wait $!", "-n 2": "-n 1"})
    assert "after step 187" in output and digest_line() in output
