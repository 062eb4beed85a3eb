"""`samestep report`, and its page in a real browser."""

import base64
import hashlib
import html
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from processes import Job, results
from watched import play, signal_after

from samestep import cli
from samestep.report.logged import thin

MARKUP = "</script><b id=x>$data &amp; <!--"


def page_of(*folders):
    target = folders[0].parent / "page.html"
    assert cli.main(["report", *map(str, folders), "-o", str(target)]) == 0
    return target.read_text()


def runs_in(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])["runs"]


def logging(s, stop=None):
    s.run.log_image(MARKUP + " image", torch.rand(3, 5, 7))
    for batch in s.batches(2):
        s.step(batch)
        s.run.log({MARKUP: s.run.steps**3, "never finite": math.nan}, show=False)
        s.run.log_confusion("mistakes", [0, 0, 1], [0, int(s.run.steps > 1), 1], [MARKUP, "ñ"])
        signal_after(s.run, stop)


# It uses the page as a reader would, and leaves what it saw in the page's place.
READER = """
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const texts = (selector, root) => all(selector, root).map((each) => each.textContent);
addEventListener("load", () => {
  const seen = {
    titles: texts("h3"), sections: texts("h2"), markup: all("#x, i").length,
    overview: all("main > .card tr").slice(1).map((row) => texts("td", row).slice(0, 3)),
    ends: texts("section .list td:last-child"), widths: all("img").map((i) => i.naturalWidth),
    classes: texts("tr:first-child th", all(".matrix")[0]), cells: texts("td", all(".matrix")[0]),
    splits: all(".shares").length, broken: /NaN|undefined/.test(all("svg *").flatMap(
      (each) => [...each.attributes].map((attribute) => attribute.value)).join()),
  };
  const lost = all("section").filter((each) => texts("h2", each)[0] === "Lost processes");
  seen.losses = lost.flatMap((each) => all("tr", each).slice(1)).map((row) => texts("td", row));
  const chart = all(".chart")[1], middle = () => +all("circle", chart)[4].getAttribute("cy");
  seen.lines = all(".curve", chart).map((each) => each.points.length);
  seen.resumes = all(".resume", chart).length;
  const spot = all("circle", chart)[7].getBoundingClientRect();
  all(".plot", chart)[0].dispatchEvent(new PointerEvent("pointermove", { clientX: spot.x + 2 }));
  seen.readout = texts(".readout > span", chart);
  const before = middle();
  all("input", chart)[0].click();
  seen.risesOnLogScale = middle() < before;
  const slider = all("[type=range]")[0];
  slider.value = 0;
  slider.dispatchEvent(new Event("input"));
  seen.firstCells = texts("td", all(".matrix")[0]);
  document.body.textContent = JSON.stringify(seen);
});
"""


def read_in_chromium(page, folder):
    allowed = base64.b64encode(hashlib.sha256(READER.encode()).digest()).decode()
    page = page.replace("script-src ", f"script-src 'sha256-{allowed}' ", 1)
    (folder / "read.html").write_text(page.replace("</body>", f"<script>{READER}</script></body>"))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync enable-logging=stderr dump-dom"
    command = [
        shutil.which("chromium"),
        *(f"--{flag}" for flag in flags.split()),
        *["--no-sandbox"] * (os.geteuid() == 0),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={folder / 'profile'}",
        (folder / "read.html").as_uri(),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    # An error in the script, or a request that the page's policy has refused.
    assert [line for line in done.stderr.splitlines() if ":CONSOLE" in line] == []
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", done.stdout, re.S)[1]))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_two_runs_with_their_names_as_text(tmp_path):
    first, second = tmp_path / "<i>resumed", tmp_path / "stopped"
    for folder, stop in [(first, 3), (first, None), (second, 6)]:
        Job(1, play, logging, folder, stop).wait()
    seen = read_in_chromium(page_of(first, second), tmp_path)
    assert seen["overview"] == [["<i>resumed", "finished", "10"], ["stopped", "stopped", "7"]]
    assert seen["titles"][:5] == [
        "loss (smoothed)",
        MARKUP,
        "never finite",
        "Throughput, samples/s",
        "Memory of the main process, MB",
    ]
    assert f"{MARKUP} image <i>resumed" in seen["titles"]
    assert (seen["markup"], seen["broken"], seen["splits"]) == (0, False, 2)
    assert (seen["lines"], seen["resumes"]) == ([10, 7], 1)
    assert seen["readout"] == ["step 8", "<i>resumed512", "stopped\N{EN DASH}"]
    assert seen["risesOnLogScale"]
    verified = "A resume made 1 step again, with the same bits."
    assert seen["ends"] == ["stopped", "finished", "stopped", verified]
    assert seen["widths"] == [7, 7]
    assert seen["classes"] == ["", MARKUP, "ñ"]
    assert (seen["cells"], seen["firstCells"]) == (["1", "1", "", "1"], ["2", "", "", "1"])


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_a_lost_process(tmp_path):
    def losing(s):
        def die(*_):
            if s.run.steps == 3 and os.environ["LOCAL_RANK"] == "1":
                os.kill(os.getpid(), signal.SIGKILL)

        s.model.register_forward_hook(die)
        logging(s)

    Job(2, play, losing, tmp_path / "run", environment={"SAMESTEP_MIN_PROCESSES": "1"}).wait()
    seen = read_in_chromium(page_of(tmp_path / "run"), tmp_path)
    [(run, step, what, left, lost_s, steps)] = seen["losses"]
    assert (run, step, left, steps) == ("run", "3", "1", "none")
    assert "process 1" in what and re.fullmatch(r"\d+\.\d\d s", lost_s)


def test_a_running_job_with_half_a_line_and_the_same_job_killed(tmp_path):
    def body(s):
        for batch in s.batches(1):
            s.run.log({"loss": s.step(batch).loss})
        for name in ("metrics", "timeline"):
            with (s.run.dir / f"{name}.jsonl").open("a") as file:
                file.write('{"step": 6, "los')
        print("ready", flush=True)
        time.sleep(120)

    job, deadline = Job(1, play, body, tmp_path / "run"), time.monotonic() + 60
    try:
        while "ready" not in job.output(0) and time.monotonic() < deadline:
            time.sleep(0.02)
        [run] = runs_in(page_of(tmp_path / "run"))
    finally:
        job.send(signal.SIGKILL)
        job.wait()
    assert run["status"] == "running"
    assert [[point[0] for point in each["points"]] for each in run["curves"]] == [[1, 2, 3, 4, 5]]
    assert runs_in(page_of(tmp_path / "run"))[0]["status"] == "killed"


def write_rows(folder, rows):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.mark.parametrize(("name", "is_added"), [("test/loss", True), ("train/loss", False)])
def test_the_smoothed_loss_stands_in_for_a_training_loss_only(tmp_path, name, is_added):
    def script(s):
        for batch in s.batches(1):
            s.run.log({name: s.step(batch).loss})

    results(1, play, script, tmp_path / "run")
    (run,) = runs_in(page_of(tmp_path / "run"))
    assert [curve["name"] for curve in run["curves"]] == ["loss (smoothed)"] * is_added + [name]


def test_a_long_run_gives_a_light_page_without_torch_and_keeps_its_spike(tmp_path):
    rows = ({"step": n, "loss": 99 if n == 12_345 else 1 / n} for n in range(1, 50_001))
    script = "import sys, samestep.cli; samestep.cli.main(); assert 'torch' not in sys.modules"
    folder = write_rows(tmp_path / "run", rows)
    subprocess.run([sys.executable, "-c", script, "report", folder], check=True)
    page = (folder / "report.html").read_text()
    assert len(page) < 60_000
    [curve] = runs_in(page)[0]["curves"]
    assert (max(point[3] for point in curve["points"]), curve["last"]) == (99, 1 / 50_000)


@given(st.lists(st.integers(-999, 999).map(float) | st.just(math.nan)), st.integers(1, 9))
def test_thinning_keeps_the_extremes_and_the_order(ys, most):
    points = thin(range(len(ys)), ys, most)
    assert len(points) == min(most, len(ys))
    assert [point[0] for point in points] == sorted({point[0] for point in points})
    kept = [y for point in points for y in point[1:] if y is not None]
    finite = [y for y in ys if not math.isnan(y)]
    for extreme in (min, max):
        assert extreme(kept, default=None) == extreme(finite, default=None)


def test_of_many_classes_the_commonest_mistakes_are_shown(tmp_path):
    def body(s):
        labels, predictions = [*range(1000), 700, 700], [*range(1000), 900, 900]
        s.run.log_confusion("many", labels, predictions, [f"c{n}" for n in range(1000)])

    results(1, play, body, tmp_path / "run")
    [frame] = runs_in(page_of(tmp_path / "run"))[0]["pictures"][0]["frames"]
    assert (len(frame["classes"]), frame["classes"][-2:]) == (24, ["c700", "c900"])
    assert (frame["counts"][-2][-2:], frame["totals"][-2]) == ([1, 2], 3)


def test_only_the_runs_own_pictures_are_embedded_and_a_lost_one_is_left_out(tmp_path):
    (tmp_path / "private.png").write_bytes(b"private")
    files = ["../private.png", str(tmp_path / "private.png"), "images/0123456789abcdef.png"]
    folder = write_rows(tmp_path / "run", [{"step": 0, "a": {"image": each}} for each in files])
    assert runs_in(page_of(folder))[0]["pictures"] == []


def test_folders_of_one_name_are_told_apart(tmp_path):
    folders = [write_rows(tmp_path / name / "run", []) for name in "ab"]
    assert [run["name"] for run in runs_in(page_of(*folders, folders[0]))] == ["a/run", "b/run"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "nowhere doesn't exist"),
        ("runs", "runs/*/"),
        (".", "has no metrics.jsonl"),
        ("runs/a/metrics.jsonl", "is a file"),
        ("runs/a -o nowhere/page.html", "Name another file with -o"),
    ],
)
def test_a_wrong_path_names_the_fix(tmp_path, monkeypatch, capsys, arguments, message):
    write_rows(tmp_path / "runs/a", [])
    monkeypatch.chdir(tmp_path)
    assert cli.main(["report", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
