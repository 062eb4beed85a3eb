"""`samestep inspect`, `samestep export`, and the image recipe's --steps and --resume."""

import json
import shutil
import zipfile

import pytest
import torch
from loop_shapes import names, play, rows
from processes import Job, results
from safetensors.torch import load_file
from torch import nn

import samestep
from samestep.cli import main
from samestep.recipes.images.models import LeNet


def tied():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Conv2d(2, 2, 2))
    model[1].weight = model[0].weight
    return model.to(memory_format=torch.channels_last)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    def script(s):
        s.model = tied()
        s.optimizer = torch.optim.Adam(s.model.parameters())
        s.track(other=nn.Linear(1, 1))
        for epoch in s.run.epochs(2):
            s.step(s.random_batch(), lambda part: s.model[:2](part[0]).sum())
            s.run.evaluate(lambda _, epoch=epoch: {"error": epoch}, [s.random_batch()])
            s.log(digest=samestep.digest(s.model))

    run = tmp_path_factory.mktemp("run")
    results(2, lambda: play(script, run, best=("error", "min")))
    return run, [row["digest"] for row in rows(run) if "digest" in row]


def test_inspect_lists_and_verifies(trained, tmp_path, capsys):
    run, digests = shutil.copytree(trained[0], tmp_path / "run"), trained[1]
    assert main(["inspect", str(run), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [(row["step"], row["digests"]["model"], row["best"]) for row in found] == [
        (1, digests[0], True),
        (2, digests[1], False),
    ]
    (run / "checkpoints" / "step-000000002" / "state.json").write_text("{}")
    assert main(["inspect", str(run)]) == 1
    first, second, settings = capsys.readouterr().out.splitlines()
    assert digests[0] in first and "DAMAGED: state.json" in second
    assert "precision fp32" in settings and "None" not in settings
    assert main(["inspect", str(tmp_path / "nothing")]) == 1
    assert "doesn't exist" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["w.safetensors", "w.pth"])
@pytest.mark.parametrize("best", [False, True])
def test_export_gives_what_load_state_dict_takes(name, best, trained, tmp_path):
    path = tmp_path / name
    assert main(["export", str(trained[0]), "-o", str(path), *["--best"] * best]) == 0
    model = tied()
    model.load_state_dict(torch.load(path) if name == "w.pth" else load_file(path))
    assert samestep.digest(model) == trained[1][not best]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "absent"], "The checkpoint has: model, other"),
        (["-o", "w.bin"], "must end in"),
        (["-o", "absent/w.pth"], "Can't write"),
    ],
)
def test_export_explains_a_mistake(flags, message, trained, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["export", str(trained[0]), *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Runs the recipe, with LeNet and three batches an epoch, and gives its status and output."""
    from PIL import Image

    data, generator = tmp_path_factory.mktemp("images"), torch.Generator().manual_seed(0)
    for split, count in [("train", 24), ("test", 4)]:
        for number in range(count):
            path = data / split / f"class {number % 2}" / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = torch.randint(256, (16, 16, 3), dtype=torch.uint8, generator=generator)
            Image.fromarray(pixels.numpy()).save(path)
    cache = {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}

    def recipe(out, *flags, count=1):
        command = ["train", "images", "--data", data, "--batch-size", 8, "--log-every", 2]
        command = [*map(str, [*command, "--out", out, *flags])]
        outcome = Job(count, main, command, environment=cache).wait()[0]
        return outcome.value, outcome.output

    return recipe


def outputs(out):
    return rows(out), (out / "model.safetensors").read_bytes()


@pytest.mark.parametrize("flags", [[], ["--eval-every", 2]])
def test_more_steps_or_epochs_extend_the_recipe(flags, images, tmp_path):
    assert images(tmp_path / "whole", "--epochs", 3, *flags)[0] == 0
    for count, length in enumerate([2, 3, 4, 4, 5]):
        assert images(tmp_path / "parts", "--steps", length, *flags, count=count % 2 + 1)[0] == 0
        assert rows(tmp_path / "parts")[-1]["step"] == length
    assert images(tmp_path / "parts", "--epochs", 3, *flags)[0] == 0
    assert outputs(tmp_path / "parts") == outputs(tmp_path / "whole")
    assert "already finished" in images(tmp_path / "parts", "--epochs", 3, *flags)[1]
    assert outputs(tmp_path / "parts") == outputs(tmp_path / "whole")


def test_the_recipe_resumes_from_a_chosen_checkpoint(images, tmp_path):
    images(tmp_path, "--epochs", 2, "--save-every", 1)
    expected = outputs(tmp_path)
    chosen = tmp_path / "checkpoints" / "step-000000004"
    status, output = images(tmp_path, "--epochs", 2, "--resume", chosen, count=2)
    assert (status, outputs(tmp_path)) == (0, expected)
    assert "after step 4" in output
    assert "--lr was 0.001, and it is now 0.5" in images(tmp_path, "--lr", 0.5)[1]


def write_pth(path, prefix="", **fields):
    """As a DDP script on a GPU leaves it. With a rate of 0, training keeps these weights."""
    model = LeNet(3, 16, 16, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    model(torch.rand(2, 3, 16, 16)).sum().backward()
    optimizer.step()
    weights = {prefix + key: value for key, value in model.state_dict().items()}
    saved = {"model_state_dict": weights, "optimizer_state_dict": optimizer.state_dict()}
    torch.save({"epoch": 1, "loss": torch.tensor(0.5), **saved, **fields}, path)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    [name] = [name for name in entries if name.endswith("data.pkl")]
    assert b"\x03\0\0\0cpu" in entries[name]
    entries[name] = entries[name].replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:1")
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return samestep.digest(model)


@pytest.mark.parametrize(
    ("prefix", "fields", "steps", "message"),
    [
        ("", {}, 6, "epoch 1 starts again"),
        ("module.", {"step": 2}, 4, "after batch 2 of 3"),
        ("module._orig_mod.", {"step": 4}, 5, "after batch 1 of 3"),
    ],
)
def test_the_recipe_takes_a_pth_file(prefix, fields, steps, message, images, tmp_path):
    digest = write_pth(tmp_path / "old.pth", prefix, **fields)
    flags = "--epochs", 3, "--resume", tmp_path / "old.pth"
    assert message in images(tmp_path / "run", *flags, "--steps", 2, count=2)[1]
    status, output = images(tmp_path / "run", *flags)
    assert status == 0 and "already taken over" in output and f"digest: {digest}" in output
    assert names(tmp_path / "run")[-1] == f"step-{steps:09d}"


def test_a_typed_rate_wins_over_a_pth_file_s(images, tmp_path):
    digest = write_pth(tmp_path / "old.pth")
    flags = "--steps", 1, "--resume", tmp_path / "old.pth", "--lr", 0.01
    status, output = images(tmp_path / "run", *flags)
    assert status == 0 and "rate 0.0; --lr 0.01 wins" in output and digest not in output


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss": nn.ReLU()}, "could run code"),
        ({"model_state_dict": {"fc9.weight": torch.ones(1)}}, "doesn't fit"),
    ],
)
def test_a_pth_file_that_is_unsafe_or_unfit_is_refused(fields, message, images, tmp_path):
    write_pth(tmp_path / "old.pth", **fields)
    status, output = images(tmp_path / "run", "--resume", tmp_path / "old.pth")
    assert status == 1 and message in output
    assert names(tmp_path / "run") == []
