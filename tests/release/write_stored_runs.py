"""Wrote stored/, each run on the commit that is named here. It writes only missing ones.

    PYTHONPATH=tests/support python tests/release/write_stored_runs.py

NAME is the folder of a run that was stopped on two processes. NAME.json is what the script gave
when the same commit ran it unbroken.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import stored_scripts
from earlier_commits import BASELINE, running_on, side_folder
from processes import Job, results

STORED = Path(__file__).resolve().parent / "stored"
WRITERS = {"format_1": "2e0373b", "format_2": BASELINE, "trainer": BASELINE, "lightning": BASELINE}


def write(name):
    script = getattr(stored_scripts, name)
    [unbroken] = results(1, script, Path("unbroken").absolute())
    outcomes = Job(2, script, Path(name).absolute(), True).wait()
    assert [each.status for each in outcomes] == [75, 75], outcomes
    shutil.copytree(name, STORED / name, symlinks=True, ignore=shutil.ignore_patterns("logs", ".*"))
    (STORED / f"{name}.json").write_text(json.dumps(unbroken) + "\n")


if __name__ == "__main__" and sys.argv[1:]:
    os.chdir(folder := side_folder())
    write(folder.name)
elif __name__ == "__main__":
    for name, commit in WRITERS.items():
        if not (STORED / name).exists():
            with tempfile.TemporaryDirectory() as scratch:
                (folder := Path(scratch, name)).mkdir()
                with running_on(commit, __file__, folder, ["tests/support", "tests"]):
                    pass
