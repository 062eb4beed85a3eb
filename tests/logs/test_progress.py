"""The bar, the plain lines and the last line."""

import contextlib
import fcntl
import itertools
import os
import pty
import re
import struct
import sys
import termios
import time
import types

import pytest
import torch
from processes import Job, failure, results
from watched import play, rows

import samestep
from samestep.base import stopwatch
from samestep.logs import output, progress

COLUMNS = 90


def on_a_terminal(body, folder, **options):
    """All that the script writes to a terminal, which is both its stdout and its stderr."""
    progress.BAR_EVERY_S = 0
    reader, writer = pty.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, COLUMNS, 0, 0))
    with open(writer, "w", encoding="utf-8") as terminal:
        sys.stdout = sys.stderr = terminal
        try:
            play(body, folder, **options)
        finally:
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    written = b""
    with contextlib.suppress(OSError):  # how a terminal with no writer ends
        while data := os.read(reader, 4096):
            written += data
    return written.decode()


def screen(written):
    lines = []
    for line in written.split("\n"):
        shown = ""
        for piece in line.split("\r"):
            shown = piece + shown[len(piece) :]
        lines.append(shown.rstrip())
    return lines


def chatty(s):
    for batch in s.batches(2):
        s.step(batch)
        if s.run.steps == 2:
            s.run.print("two")
        if s.run.steps == 4:
            s.run.log({"a": 1})
        if s.run.steps in (6, 7):
            print("half ", end="\n" * (s.run.steps == 7), flush=True)


def test_the_bar_gives_way_to_all_output_and_stays_out_of_the_log(tmp_path):
    [written] = results(1, on_a_terminal, chatty, tmp_path, environment={"TERM": "xterm"})
    assert re.search(r"\r 30% █+░+  step 3/10  loss [\d.]+  [\d,.]+ samples/s  .* s left", written)
    assert {len(each) for each in written.split("\r") if "/10" in each} == {COLUMNS}
    assert "\x1b" not in written
    *printed, last, _ = screen(written)
    assert printed == ["two", "step 4  epoch 0  a 1", "half half"]
    assert last.startswith("samestep: 10 steps in ")
    logged = (tmp_path / "logs/process-0.log").read_text()
    assert [line.rstrip() for line in logged.splitlines()] == [*printed, last]


def test_progress_false_leaves_only_the_last_line(tmp_path):
    def script():
        return on_a_terminal(chatty, tmp_path, progress=False)

    [written] = results(1, script, environment={"TERM": "xterm"})
    assert "loss" not in written
    assert written.count("samestep: 10 steps") == 1


def test_a_scripts_own_stand_in_for_stderr_is_enough(tmp_path):
    def script():
        written = []
        sys.stderr = types.SimpleNamespace(write=written.append, flush=lambda: None)
        play(chatty, tmp_path)
        return "".join(written)

    assert results(1, script)[0].startswith("samestep: 10 steps in ")


def test_without_a_terminal_the_main_process_prints_spaced_lines(tmp_path):
    def body(s):
        s.run.set_progress(total=12, unit="tokens")
        for batch in s.train.forever():
            time.sleep(0.03)
            s.step(batch, lambda part: {"loss": s.loss(part), "tokens": samestep.Sum(7)})
            if s.run.steps == 12:
                break

    def script():
        progress.LINE_EVERY_S = 0.1
        play(body, tmp_path)

    main, other = Job(2, script).wait()
    *lines, last = main.output.splitlines()
    form = r"step \d+/12  loss [\d.]+  [\d,.]+ tokens/s(  [\d.]+ s left)?"
    assert all(re.fullmatch(form, line) for line in lines), lines
    end = rows(tmp_path, "timeline")[-1]
    assert 2 <= len(lines) <= sum(end["seconds"].values()) / 0.1
    assert "tokens/s: " in last
    assert end["count"] == 12 * 3 * 7
    samples = [row for row in rows(tmp_path, "timeline") if row["event"] == "sample"]
    assert {row["total"] for row in samples} == {12}
    assert other.output == ""


def epochs(s):
    yield from s.batches(3)


def steps(s):
    batches = s.train.forever()
    for _ in s.run.range(7):
        yield next(batches)


def steps_in_epochs(s):
    batches = s.train.forever()
    for _ in s.run.epochs(2):
        for _ in s.run.range(3):
            yield next(batches)


def two_phases(s):
    yield from steps(s)
    yield from s.batches(1)


def no_loop(s):
    yield from s.train


def unknown_length(s):
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.ones(12, 3))

    for _ in s.run.epochs(1):
        yield from s.run.loader(Rows(), 6)


def test_the_total_comes_from_the_loops_and_the_loader(tmp_path):
    def totals(s, shape):
        found = set()
        for batch in shape(s):
            s.step(batch)
            found.add(output.last_step(s.run.position, s.run._output._loaders))
        return found

    shapes = [epochs, steps, steps_in_epochs, two_phases, no_loop, unknown_length]
    [found] = results(1, lambda: [play(totals, None, shape) for shape in shapes])
    assert found == [{15}, {7}, {6}, {7, 12}, {None}, {None}]


class SlowState:
    def state_dict(self):
        time.sleep(0.1)
        return {}

    def load_state_dict(self, state):
        pass


def test_the_time_goes_to_the_phase_that_spent_it(tmp_path):
    def body(s):
        def collate(samples):
            time.sleep(0.02)
            return torch.stack(samples)

        s.run.track(slow=SlowState())
        time.sleep(0.5)  # setting up doesn't count
        began = time.perf_counter()
        for batch in s.run.loader(list(torch.ones(15, 3)), 3, collate_fn=collate):
            s.step(batch, lambda part: time.sleep(0.01) or s.loss(part))
            time.sleep(0.04)
        s.run.save()
        return began

    def script():
        began = play(body, tmp_path)
        return time.perf_counter() - began

    [outcome] = Job(1, script).wait()
    seconds = rows(tmp_path, "timeline")[-1]["seconds"]
    slept = {"data": 0.3, "compute": 0.15, "other": 0.2, "saving": 0.1}
    assert all(seconds[phase] >= least for phase, least in slept.items()), seconds
    assert sum(seconds.values()) <= outcome.value
    shares = dict(re.findall(r"(\w+) (\d+)%", outcome.output.splitlines()[-1]))
    assert int(shares["data"]) == pytest.approx(
        100 * seconds["data"] / sum(seconds.values()), abs=3
    )


@pytest.mark.parametrize("slow", [0, 2])
def test_the_last_line_names_a_process_that_is_always_last(tmp_path, slow):
    def body(s):
        for batch in s.batches(3):
            time.sleep(0.06 * (s.run.rank == slow))
            s.step(batch)

    last = Job(3, play, body, tmp_path).wait()[0].output.splitlines()[-1]
    assert f"Process {slow} was last in " in last
    assert rows(tmp_path, "timeline")[-1]["straggler"]["rank"] == slow


@pytest.mark.parametrize(
    ("busy_us", "blamed"),
    [
        ([[500, 1000, 600]] * 20, 1),
        ([[500, 1000, 990]] * 20, None),  # it is last, but hardly costs anything
        ([[500, 1000], [1000, 500]] * 10, None),
        ([[500, 1000]] * 3, None),
        ([[1000]] * 20, None),
    ],
)
def test_a_process_is_blamed_only_if_the_others_wait_for_it(monkeypatch, busy_us, blamed):
    monkeypatch.setattr(stopwatch, "perf_counter", itertools.count(0, 0.001).__next__)
    watch = stopwatch.Stopwatch()
    for each in busy_us:
        watch.met(each)
    slow = watch.straggler()
    assert (slow and slow.rank) == blamed


def test_the_advice_names_uneven_lanes_only_where_they_are_the_cause():
    first, last = (stopwatch.Straggler(rank, 1.0, 3.0) for rank in (0, 2))
    assert "hosts 2 lanes and another hosts 1" in progress.blame(first, hosted=[2, 1, 1])
    assert "host's load" in progress.blame(last, hosted=[2, 1, 1])


def test_a_failure_keeps_the_last_word(tmp_path):
    def body(s):
        for batch in s.batches(1):
            s.step(batch)
        raise ValueError("broken")

    output = failure(2, play, body, tmp_path)
    assert output.count("samestep: ") == 1
    assert "ValueError: broken" in output
    assert "5 steps in" not in output
    end = rows(tmp_path, "timeline")[-1]
    assert (end["how"], end["error"]) == ("failed", "ValueError")
