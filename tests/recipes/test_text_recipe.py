"""`samestep train text`."""

import gzip
import json
import math
import os
import re

import numpy as np
import pytest
import torch
from loop_checks import one_result
from processes import Job, results
from safetensors.torch import load_file

import samestep
from samestep import cli
from samestep.recipes.text import corpus, models
from samestep.recipes.text.train import printable

SMALL = ["--width=32", "--block=8", "--memory=8", "--warmup=3"]
SMALL += ["--batch-size=6", "--test-batch-size=5"]


def recipe(out, data, *flags):
    if status := cli.main(
        ["train", "text", "--out", str(out), "--data", str(data), *SMALL, *flags]
    ):
        raise SystemExit(status)
    if os.environ["RANK"] != "0":
        return None
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return samestep.digest(load_file(out / "model.safetensors")), rows


def written(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("model", ["transformer", "lstm"])
def test_one_digest_and_one_log_with_layer_drop_on_any_bytes(tmp_path, model):
    data = written(tmp_path / "text", np.random.default_rng(0).bytes(300))
    flags = ["--model", model, "--epochs", "2", "--log-every", "4", "--eval-every", "5"]
    digest, rows = one_result(tmp_path, recipe, data, *flags, "--layer-drop", "0.5", stops=[3, 3])
    for split, steps in {"train": [4, 8, 12], "valid": [5, 10, 12], "test": [12]}.items():
        assert [row["step"] for row in rows if f"{split}/bpb" in row] == steps
        assert all(f"{split}/error" in row for row in rows if f"{split}/loss" in row)
    sharded = results(3, recipe, tmp_path / "sharded", data, *flags, "--layer-drop=0.5", "--shard")
    assert sharded[0] == (digest, rows)
    assert results(1, recipe, tmp_path / "no drop", data, *flags)[0][0] != digest


def test_the_test_figure_is_a_plain_loops_whatever_the_rows_and_processes(tmp_path):
    text = np.random.default_rng(0).bytes(1000)
    flags = ["--steps", "3", "--test-batch-size", "1"]
    (outcome, *_) = Job(3, recipe, tmp_path, written(tmp_path / "text", text), *flags).wait()
    model, tokens = models.Transformer(32, 2, 8), torch.tensor([[*text[-50:]]])
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    logits, past = [], None
    for block in tokens[:, :-1].split(8, 1):
        block, past = model(block, past)
        logits.append(block[0])
    loss = torch.nn.functional.cross_entropy(torch.cat(logits), tokens[0, 1:]).item()
    assert outcome.value[1][-1]["test/bpb"] == pytest.approx(loss / math.log(2), rel=1e-6)
    report = r"peak memory of a process: mean [\d,]+ MB, maximum.*bits per byte\nsample:.*tokens/s"
    assert re.search(report, outcome.output, re.DOTALL)
    end = json.loads((tmp_path / "timeline.jsonl").read_text().splitlines()[-1])
    assert (end["count"], end["unit"]) == (3 * 6 * 8, "tokens")


@pytest.mark.parametrize("model", ["transformer", "lstm"])
def test_only_memory_can_predict_a_byte_from_an_earlier_block(tmp_path, model):
    # After "a" comes "x" or "y", and only the byte before it tells which.
    data = written(tmp_path / "text", b"xaya" * 500)
    flags = ["--model", model, "--block", "1", "--layers", "1", "--lanes", "1"]
    flags += ["--steps", "100", "--warmup", "50", "--lr", "0.01", "--batch-size", "8"]
    flags += ["--test-batch-size", "1"]
    with_memory, without = (
        results(1, recipe, tmp_path / size, data, *flags, "--memory", size)[0][1][-1]["test/error"]
        for size in ("1", "0")
    )
    # Nothing comes before the first of the 99 targets.
    assert with_memory <= 1 / 99 and without >= 24 / 99


def test_the_transformer_sees_no_future_and_its_memory_stands_for_earlier_blocks():
    model, tokens = models.Transformer(32, 2, 12).double(), torch.arange(24).view(2, 12)
    first, past = model(tokens[:, :5], None)
    second, _ = model(tokens[:, 5:], past)
    torch.testing.assert_close(torch.cat([first, second], 1), model(tokens, None)[0])


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (b"", [], "is empty. Give a text of at least 40 bytes"),
        (b"x" * 39, [], "has only 39 byte"),
        (b"x" * 40, ["--width", "40"], "--width must be a multiple of 32"),
        (b"x" * 40, ["--eval-bytes", "1"], "--eval-bytes must be at least 2"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(tmp_path, text, flags, message):
    (outcome,) = Job(1, recipe, tmp_path, written(tmp_path / "text", text), *flags).wait()
    assert outcome.status == 1
    assert message in outcome.output and "Traceback" not in outcome.output


def test_the_shortest_text_trains_and_an_archive_is_pointed_out(tmp_path):
    data = written(tmp_path / "text", gzip.compress(bytes(range(99)))[:40])
    (outcome, _) = Job(2, recipe, tmp_path, data, "--steps", "2", "--batch-size", "99").wait()
    assert math.isfinite(outcome.value[1][-1]["test/bpb"])
    assert "looks like a gzip file" in outcome.output


def parts(source, scratch):
    text = corpus.load(source and str(source), scratch)
    return [bytes(each) for each in (text.train, text.valid, text.test)]


@pytest.mark.parametrize("names", [["all.txt"], ["train.txt", "valid.txt", "test.txt"], ["a", "b"]])
def test_a_gzipped_corpus_is_read_as_a_plain_one(tmp_path, names):
    for name in names:
        written(tmp_path / "plain" / name, text := name.encode() + bytes(range(200)))
        written(tmp_path / "packed" / f"{name}.gz", gzip.compress(text))
    plain, packed = ("", "") if len(names) > 1 else ("all.txt", "all.txt.gz")
    expected = parts(tmp_path / "plain" / plain, tmp_path / "out")
    assert parts(tmp_path / "packed" / packed, tmp_path / "out") == expected


@pytest.mark.parametrize(
    "content", [gzip.compress(bytes(range(200)))[:90], b"plain text" * 9], ids=["cut", "plain"]
)
def test_a_damaged_gzip_file_is_named_and_leaves_nothing(tmp_path, content):
    with pytest.raises(samestep.SamestepError, match=r"Can't unpack .*text\.gz"):
        parts(written(tmp_path / "text.gz", content), tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_a_file_is_split_90_5_5(tmp_path):
    text = bytes(range(200))
    assert parts(written(tmp_path / "text", text), tmp_path) == [
        text[:180],
        text[180:190],
        text[190:],
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["train.txt", "valid.txt", "test.txt"],
        ["wiki.train.tokens", "wiki.validation.tokens", "wiki.test.tokens"],
        ["TRAIN", "Dev", "Test"],
        ["code_train.txt", "code-val.txt", "test_code.txt"],
        ["train/a.txt", "valid/a.txt", "test/deep/a.txt"],
    ],
)
def test_a_folder_of_three_splits(tmp_path, names):
    for name in [*names, "README.md", "train.py", "._train.txt"]:
        written(tmp_path / "data" / name, name.encode())
    assert parts(tmp_path / "data", tmp_path / "out") == [name.encode() for name in names]


def test_a_folder_of_text_is_joined_in_order_and_again_when_it_changes(tmp_path):
    files = {"a.txt": b"a" * 30, "sub/b": b"b" * 20, "test.py": b"t" * 5, "train.py": b"r" * 5}
    ignored = [".git/x", ".DS_Store", "Thumbs.db", "out/.lock", "out/metrics.jsonl"]
    for name, data in (dict.fromkeys(ignored, b"!") | files).items():
        written(tmp_path / name, data)
    assert b"".join(parts(tmp_path, tmp_path / "out")) == b"".join(files.values())
    written(tmp_path / "z", b"z")
    assert b"".join(parts(tmp_path, tmp_path / "out")) == b"".join(files.values()) + b"z"


@pytest.mark.parametrize(
    ("names", "source", "message"),
    [
        (["train.txt", "test.txt"], ".", "has no valid file"),
        (["train.txt", "train.raw", "val", "test"], ".", r"several train files \(train.raw, train"),
        (["train", "valid", "test"], ".", "train has only 1 byte"),
        ([".hidden"], ".", "is empty"),
        ([], "missing.txt", "No such file or directory. --data takes"),
        ([], os.devnull, "is a pipe or a device"),
    ],
)
def test_unusable_data_is_named(tmp_path, names, source, message):
    for name in names:
        written(tmp_path / "data" / name, b"x")
    with pytest.raises(samestep.SamestepError, match=message):
        parts(tmp_path / "data" / source, tmp_path / "out")


def test_the_default_is_the_standard_library(tmp_path):
    with open(json.__file__, "rb") as module:
        assert module.read() in b"".join(parts(None, tmp_path))


def test_a_sample_cannot_steer_the_terminal():
    assert printable(b"a\tb\n\x1b[2J\r\xff") == "a\tb\n\\x1b[2J\\r\\xff"
