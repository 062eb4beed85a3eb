"""`run.stream`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from processes import results
from torch import nn

import samestep
from samestep.comm.membership import Membership
from samestep.data.stream import Stream


def stream(tokens, rows=2, block=3, lanes=2):
    return Stream(tokens, Membership(lanes, [range(1)], 0, torch.device("cpu")), rows, block)


@given(st.integers(2, 90), st.integers(1, 100), st.integers(1, 12), st.integers(1, 7))
def test_rows_are_consecutive_and_each_token_is_a_target_once(size, rows, block, lanes):
    source = stream(np.arange(size), rows, block, lanes)
    batches = [(parts().parts, whole()) for _, parts, whole, *_ in source.batches(0, 0, 0)]
    assert len(batches) == source.length
    for parts, whole in batches:
        assert all(torch.equal(torch.cat([part[i] for part in parts]), whole[i]) for i in (0, 1))
    # Joining a lane's blocks works only if it keeps its rows.
    by_lane = zip(*(parts for parts, _ in batches), strict=True)
    joined = [torch.cat([torch.stack(part) for part in blocks], 2) for blocks in by_lane]
    inputs, targets = torch.cat(joined, 1)
    scored = targets != -100
    assert targets[scored].tolist() == list(range(1, size))
    assert torch.equal(inputs[scored] + 1, targets[scored])
    assert len(targets) == min(rows, size - 1)


def evaluated(path, rows):
    """samestep's loss and count, and the loss of a plain pass over each row."""
    run = samestep.Run(lanes=4)
    embed, rnn, head = nn.Embedding(256, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 256)
    run.track(model=nn.ModuleList([embed, rnn, head]).double())
    hidden = run.carry()

    def score(part):
        inputs, targets = part
        outputs, hidden.value = rnn(embed(inputs), hidden.value)
        losses = F.cross_entropy(head(outputs).transpose(1, 2), targets, reduction="none")
        return {"loss": losses[targets >= 0], "count": samestep.Sum(targets >= 0)}

    tokens = torch.tensor(list(path.read_bytes()))
    total = sum(
        F.cross_entropy(head(rnn(embed(inputs))[0]), targets, reduction="sum").item()
        for inputs, targets in zip(
            *(t.tensor_split(rows) for t in (tokens[:-1], tokens[1:])), strict=True
        )
    )
    return run.evaluate(score, run.stream(path, rows, 16)), total / (len(tokens) - 1)


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_evaluation_on_three_processes_equals_a_plain_loop(tmp_path, rows):
    path = tmp_path / "text"
    path.write_bytes(np.random.default_rng(0).bytes(227))
    for scores, plain in results(3, evaluated, path, rows):
        assert scores == {"loss": pytest.approx(plain, rel=1e-12), "count": 226}


def test_files_arrays_and_tensors_give_the_same_blocks(tmp_path):
    tokens = np.array([0, 255, 13, 10, 26, 200, 7])
    (tmp_path / "bytes").write_bytes(bytes(tokens.tolist()))
    np.save(tmp_path / "wide.npy", tokens.astype(np.uint16))
    files = [tmp_path / "bytes", str(tmp_path / "wide.npy")]
    for each in [*files, bytes(tokens.tolist()), tokens.tolist(), torch.tensor(tokens)]:
        inputs, targets = next(stream(each).batches(0, 0, 0))[2]()
        assert inputs.tolist() == [[0, 255, 13], [10, 26, 200]]
        assert targets.tolist() == [[255, 13, 10], [26, 200, 7]]
        assert inputs.dtype == targets.dtype == torch.int64


def test_a_file_is_mapped_and_not_read(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(b"abcdefg")
    source = stream(path, rows=1)
    with path.open("r+b") as file:
        file.write(b"xyz")
    assert bytes(next(source.batches(0, 0, 0))[2]()[0][0].tolist()) == b"xyz"


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ("empty", "empty has 0 token"),
        ("missing", "Can't read missing: No such file"),
        (".", "Can't read .: Is a directory"),
        ("text.npy", "Can't map text.npy"),
        ([], "has 0 token"),
        (b"a", "has 1 token"),
        (torch.zeros(5), "not float32"),
        (np.zeros((2, 3), int), r"shape \[2, 3\]"),
    ],
)
def test_what_is_no_stream_is_refused(tmp_path, monkeypatch, tokens, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "text.npy").write_text("not an array")
    with pytest.raises(samestep.SamestepError, match=message):
        stream(tokens)
