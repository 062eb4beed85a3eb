"""Files past the stated limits, read under a cap on memory and on processor time."""

import hashlib
import json
import os
import resource
import shutil

import pytest
import torch
from processes import Job, results

import samestep
from samestep.cli import main

NESTED = b"[" * 100_000 + b"]" * 100_000
HUGE = 20 << 30  # such files are sparse
LIMIT = "limit"


def train(folder, steps):
    with samestep.Run(folder, lanes=1, threads=1, save_every=2, progress=False) as run:
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        run.track(model=model, optimizer=optimizer)
        began = run.steps
        for _ in run.range(steps):
            batch = run.split(torch.randn(4, 2))
            run.log({"loss": run.step(lambda x: model(x).square().mean(), batch, optimizer).loss})
    return samestep.digest(model), began


def capped(function, *arguments):
    def script():
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        return function(*arguments)

    (end,) = Job(1, script).wait()
    assert end.status in (0, 1, 2), end.output
    assert "MemoryError" not in end.output
    assert "RecursionError" not in end.output
    return end


def signed(checkpoint, name, data):
    """Replaces a file, with checksums that are right."""
    (checkpoint / name).write_bytes(data)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"][name] |= {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    del manifest["sha256"]
    total = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (checkpoint / "manifest.json").write_text(json.dumps(manifest | {"sha256": total}))


def header(length, text=b""):
    return length.to_bytes(8, "little") + text


HARMS = {
    "a huge manifest": lambda c: os.truncate(c / "manifest.json", HUGE),
    "a deep manifest": lambda c: (c / "manifest.json").write_bytes(NESTED),
    "a manifest just too deep": lambda c: (c / "manifest.json").write_text("[" * 201 + "]" * 201),
    "a deep state": lambda c: signed(c, "state.json", NESTED),
    "a huge header": lambda c: signed(c, "tensors.safetensors", header(HUGE)),
    "a deep header": lambda c: signed(c, "tensors.safetensors", header(len(NESTED), NESTED)),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    results(1, train, folder := tmp_path_factory.mktemp("trained"), 4)
    return folder, results(1, train, tmp_path_factory.mktemp("unbroken"), 6)[0][0]


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run")


@pytest.mark.parametrize("harm", HARMS)
def test_a_resume_falls_back_and_the_commands_say_why(run, trained, harm):
    HARMS[harm](newest := run / "checkpoints/step-000000004")
    assert LIMIT in capped(main, ["inspect", str(run)]).output
    refused = capped(main, ["export", str(newest)])
    assert refused.value
    assert LIMIT in refused.output
    resumed = capped(train, run, 6)
    assert resumed.value == (trained[1], 2)
    assert LIMIT in resumed.output


@pytest.mark.parametrize("name", ["state.json", "tensors.safetensors"])
def test_a_bloated_file_is_passed_over_unread(run, trained, name):
    os.truncate(run / "checkpoints/step-000000004" / name, HUGE)
    assert capped(train, run, 6).value == (trained[1], 2)


@pytest.mark.parametrize("is_huge", [True, False])
def test_a_row_past_the_limits_is_refused_by_a_report_and_costs_no_resume(run, trained, is_huge):
    with (run / "metrics.jsonl").open("ab") as file:
        file.truncate(HUGE) if is_huge else file.write(NESTED + b"\n")
    refused = capped(main, ["report", str(run)])
    assert refused.value
    assert LIMIT in refused.output
    assert capped(train, run, 6).value == (trained[1], 4)


@pytest.mark.parametrize(
    "text", [None, b"lr = " + NESTED, b"a." * 100_000 + b"a = 1", b"a = " + b"{a = " * 5000],
    ids=["huge", "lists", "dotted key", "tables"],
)  # fmt: skip
def test_a_config_past_the_limits_is_refused(tmp_path, text):
    with (path := tmp_path / "config.toml").open("wb") as file:
        file.write(text) if text else file.truncate(HUGE)
    end = capped(main, ["train", "text", "--config", str(path)])
    assert end.status or end.value
    assert LIMIT in end.output or "MB" in end.output


@pytest.mark.parametrize("is_huge", [True, False])
def test_an_index_of_pretrained_weights_past_the_limits_is_refused(tmp_path, is_huge):
    def script():
        with samestep.Run(lanes=1) as run:
            with torch.device("meta"):
                model = torch.nn.Linear(2, 2)
            run.shard(model, weights=tmp_path)

    with (tmp_path / "model.safetensors.index.json").open("wb") as file:
        file.truncate(HUGE) if is_huge else file.write(NESTED)
    assert LIMIT in capped(script).output


def test_what_could_not_be_read_again_is_not_written(tmp_path):
    def script():
        row = 1
        for _ in range(5000):
            row = [row]
        with samestep.Run(tmp_path, lanes=1) as run:
            run.log({"row": row})

    assert "nested deeper than the limit" in capped(script).output
