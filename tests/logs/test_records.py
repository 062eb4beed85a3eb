"""The rows of the loss, the timeline, pictures and TensorBoard's events."""

import io
import json
import math
import signal
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from processes import Job, results
from watched import play, rows, signal_after

import samestep
from samestep.logs import pictures


def training(s, stop=None, number=signal.SIGTERM):
    s.run.log_image("start", torch.eye(3))
    losses = []
    for batch in s.batches(4):
        losses.append(s.step(batch).loss)
        s.run.log({"nested": {"step squared": s.run.steps**2}, "note": "text"}, show=False)
        signal_after(s.run, stop, number)
    s.run.log_image("end", s.model.weight)
    return losses


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """An unbroken run; and one that was stopped after step 4, killed after 13, and finished."""
    root = tmp_path_factory.mktemp("runs")

    def script(name, *arguments, **options):
        return lambda: play(training, root / name, *arguments, log_every=3, **options)

    [losses] = results(1, script("whole", tensorboard=True))
    stopped = Job(2, script("broken", 4)).wait()
    assert [each.status for each in stopped] == [75, 75]
    [killed] = Job(1, script("broken", 13, signal.SIGKILL, tensorboard=True)).wait()
    assert killed.status == -signal.SIGKILL
    with (root / "broken/timeline.jsonl").open("a") as file:
        file.write('{"event": "sam')
    results(3, script("broken", tensorboard=True))
    return root / "whole", root / "broken", losses, stopped[0].output


def test_the_mean_loss_is_logged_and_the_same_after_any_resume(runs):
    whole, broken, losses, _ = runs
    means = {row["step"]: row["loss/mean"] for row in rows(whole) if "loss/mean" in row}
    assert means == pytest.approx({n: np.mean(losses[n - 3 : n]) for n in range(3, 21, 3)})
    assert (broken / "metrics.jsonl").read_bytes() == (whole / "metrics.jsonl").read_bytes()


def test_the_mean_counts_each_call_and_no_skipped_one(tmp_path):
    def body(s):
        for batch in s.batches(1):
            first = math.nan if s.run.steps == 2 else s.run.steps + 1.0
            for value in (first, 10.0):
                s.step(batch, lambda part, value=value: 0 * s.loss(part) + value)

    def script():
        play(body, tmp_path / "on", log_every=2, skip_nonfinite=True)
        play(body, tmp_path / "off", log_every=None, skip_nonfinite=True)
        play(body, tmp_path / "named", log_every=2, loss_name="train/loss", skip_nonfinite=True)

    results(1, script)
    found = [(row["step"], row["loss/mean"]) for row in rows(tmp_path / "on")]
    assert found == [(2, pytest.approx((1 + 10 + 2) / 3)), (4, pytest.approx((10 + 10 + 4) / 3))]
    assert rows(tmp_path / "off") == []
    assert [(row["step"], row["train/loss"]) for row in rows(tmp_path / "named")] == found


def test_the_timeline_has_each_start_and_end(runs):
    _, broken, _, output = runs
    lines = (broken / "timeline.jsonl").read_text().splitlines()
    lines.remove('{"event": "sam')
    events = [row for row in map(json.loads, lines) if row["event"] in ("start", "end")]
    found = [(row["step"], row.get("how") or row["processes"]) for row in events]
    # The kill may come before the background write of step 10 has ended.
    resumed_at = found[3][0]
    assert resumed_at in (5, 10)
    assert found == [(0, 2), (5, "stopped"), (5, 1), (resumed_at, 3), (20, "finished")]
    assert events[-1]["count"] == 6 * (20 - resumed_at)
    assert 50e6 < events[-1]["memory_bytes"] < 5e9
    assert output.splitlines()[-1].startswith("samestep: 5 steps in ")


def test_tensorboard_reads_each_row_once_after_a_stop_and_a_kill(runs):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

    whole, broken, _, _ = runs
    means = [row["loss/mean"] for row in rows(whole) if "loss/mean" in row]
    for folder in (whole, broken):
        reader = event_accumulator.EventAccumulator(str(folder / "tensorboard")).Reload()
        assert sorted(reader.Tags()["scalars"]) == ["loss/mean", "nested/step squared"]
        squares = [(each.step, each.value) for each in reader.Scalars("nested/step squared")]
        assert squares == [(step, step**2) for step in range(1, 21)]
        assert [each.value for each in reader.Scalars("loss/mean")] == pytest.approx(means)
        [image] = reader.Images("start")
        assert (image.step, image.width, image.height) == (0, 3, 3)
        assert pixels(image.encoded_image_string).tolist() == (255 * np.eye(3)).tolist()
        # The server has a reader of its own.
        served = plugin_event_accumulator.EventAccumulator(str(folder / "tensorboard")).Reload()
        assert [each.step for each in served.Tensors("nested/step squared")] == [*range(1, 21)]


def test_wrong_options_name_the_fix(tmp_path, monkeypatch):
    with pytest.raises(samestep.SamestepError, match="log_every, if not None, must be"):
        samestep.Run(tmp_path, log_every=0)
    with pytest.raises(samestep.SamestepError, match="tensorboard needs a folder"):
        samestep.Run(tensorboard=True)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(samestep.SamestepError, match=r"pip install '\.\[tensorboard\]'"):
        samestep.Run(tmp_path, tensorboard=True)


def pixels(data):
    return np.array(Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_pillow_reads_back_an_image_and_a_grid(channels):
    images = torch.randint(256, (10, channels, 32, 16), dtype=torch.uint8)
    wanted = images[9].movedim(0, -1).squeeze(-1).numpy()
    assert np.array_equal(pixels(pictures.png(images[9].numpy())), wanted)
    assert np.array_equal(pixels(pictures.png(images[9] / 255)), wanted)
    sheet = pixels(pictures.png(images))
    assert sheet.shape[:2] == (2 * 68 + 4, 8 * 36 + 4)
    assert np.array_equal(sheet[72:136:2, 40:72:2], wanted)


def test_floats_outside_0_to_1_are_clipped():
    image = torch.tensor([[-1, 2, math.nan, math.inf]], requires_grad=True)
    assert pixels(pictures.png(image)).tolist() == [[0, 255, 0, 255]]


def test_a_confusion_matrix_lists_the_pairs_that_occur():
    stored = json.loads(pictures.confusion([0, 2, 2, 2], torch.tensor([0, 1, 2, 1]), "abc"))
    assert stored == {"classes": ["a", "b", "c"], "cells": [[0, 0, 1], [2, 1, 2], [2, 2, 1]]}


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (pictures.png, [torch.zeros(8, 8, 3)], "movedim"),
        (pictures.png, [torch.zeros(0, 3, 8, 8)], r"shape \[0, 3, 8, 8\]"),
        (pictures.png, ["cat.png"], "this str"),
        (pictures.confusion, [[0, 1], torch.zeros(2, 2), "ab"], "argmax"),
        (pictures.confusion, [[0, -100], [0, 1], "ab"], "class number -100, but 2"),
    ],
)
def test_a_wrong_picture_names_the_fix(make, arguments, message):
    with pytest.raises(samestep.SamestepError, match=message):
        make(*arguments)
