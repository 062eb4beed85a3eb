"""What a checkpoint can hold, and the one of version 1 that must open for ever."""

import json
import math
import shutil
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import results
from safetensors.torch import load
from torch import nn

import samestep
from samestep.base import codec
from samestep.base.codec import DTYPES
from samestep.base.seeds import CPU
from samestep.checkpoint import files, reading
from samestep.checkpoint.tensor_file import Image

VERSION_1 = Path(__file__).parent / "version-1"


def stored(value):
    """`value` after a trip through strict JSON and the safetensors library's reader."""
    encoder, image = codec.Encoder(), Image()
    text = json.dumps(encoder.encode(value, "value"), allow_nan=False)
    for key, view in image.lay_out(encoder.tensors).items():
        view.copy_(encoder.tensors[key])
    return codec.decode(json.loads(text), load(bytes(image.data())).__getitem__, CPU)


_KEYS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("$")
_VALUES = st.recursive(
    _KEYS | st.binary() | st.complex_numbers(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_KEYS, inner),
    max_leaves=10,
)


@settings(deadline=None)
@given(_VALUES)
def test_plain_values_come_back_as_they_were(value):
    assert repr(stored(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        Counter({3: 2, "a": 1}),
        OrderedDict(b=-math.inf, a=(1, [2])),
        defaultdict(list, {(1, 2): [3]}),
        deque([1.5], maxlen=4),
        {1, 2},
        torch.Size([2, 3]),
        [torch.bfloat16, torch.device("cpu"), Path("a/b")],
        [np.float32(0.1), np.float64(0.1), np.bool_(True), np.arange(6, dtype=np.int16)[::-2]],
        [torch.tensor(1 + 2j), torch.tensor(3), torch.empty(0, 2), torch.arange(2).expand(3, 2)],
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_types_come_back_as_they_were(value):
    assert repr(stored(value)) == repr(value)


def test_tensors_keep_their_type_their_order_in_memory_and_their_repeated_entries():
    tensors = [torch.tensor([0, 1, 2]).to(dtype) for dtype in DTYPES if dtype.itemsize > 1]
    tensors += [torch.tensor([True]), torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)]
    for was, now in zip(tensors, stored(tensors), strict=True):
        assert (now.dtype, now.stride(), now.tolist()) == (was.dtype, was.stride(), was.tolist())
    sparse = torch.sparse_coo_tensor([[1, 1]], [0.25, 0.5], (3,), check_invariants=True)
    assert stored(sparse)._values().tolist() == [0.25, 0.5]


def version_1_script(folder, steps):
    """It wrote version-1/ with steps=4. Its numbers are exact in float32, so on any machine."""
    with samestep.Run(folder, seed=7, lanes=2, threads=1, keep=1, device="cpu") as run:
        model = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], gamma=0.5)
        train = run.loader(torch.arange(24.0).view(12, 2), 4, shuffle=True)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler, train=train)
        run.state.setdefault("odd", {1: (math.inf, b"x")})
        for _ in run.epochs(3):
            for batch in train:
                if run.steps == steps:
                    return run.state
                run.log({"loss": run.step(lambda x: model(x).mean(), batch, optimizer).loss})
            scheduler.step()
    return run.state, model.weight.tolist(), (folder / "metrics.jsonl").read_text()


def test_the_version_1_checkpoint_opens_and_resumes(tmp_path):
    [row] = reading.inspect(VERSION_1)
    assert (row["ok"], row["step"], row["digests"]) == (True, 4, {"model": "340d51a786025218"})
    resumed = results(2, version_1_script, shutil.copytree(VERSION_1, tmp_path / "old"), None)[0]
    assert resumed == results(1, version_1_script, tmp_path / "new", None)[0]


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT", 3)
        files.write(tmp_path / "newer", {}, memoryview(b""))
    with pytest.raises(samestep.SamestepError, match="format version 3"):
        reading.inspect(tmp_path / "newer")
