"""`samestep train images`, from its flags to its files."""

import contextlib
import fcntl
import json
import os
import pty
import re
import shutil
import struct
import subprocess
import sys
import termios

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from processes import Job
from safetensors.torch import load_file
from torch import nn

import samestep
from samestep import cli
from samestep.recipes.images.models import LeNet, TunedLeNet


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return {"SAMESTEP_CACHE": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture
def train(environment):
    def train(out, *flags, count=1, main=cli.main):
        arguments = ["train", "images", "--device", "cpu", "--out", *map(str, (out, *flags))]
        outcomes = Job(count, lambda: sys.exit(main(arguments)), environment=environment).wait()
        return [each.status for each in outcomes], "".join(each.output for each in outcomes)

    return train


@pytest.fixture
def folder(tmp_path):
    """Ten classes of 32×32 colour images, as in CIFAR-10."""
    generator = np.random.default_rng(0)
    for split, count in [("train", 3), ("test", 1)]:
        for label in range(10):
            home = tmp_path / "set" / split / f"class{label}"
            home.mkdir(parents=True)
            for number in range(count):
                pixels = generator.integers(256, size=(32, 32, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(home / f"{number}.png")
    return tmp_path / "set"


def rows(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def digest_in(output):
    [digest] = re.findall(r"^digest: (\w{16})$", output, re.MULTILINE)
    return digest


def test_lenet_is_the_tutorials_network():
    model = LeNet(3, 32, 32, 10)
    pooled = nn.ReLU(), nn.MaxPool2d(2)
    convolutions = nn.Conv2d(3, 6, 5), *pooled, nn.Conv2d(6, 16, 5), *pooled
    dense = nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
    tutorial = nn.Sequential(*convolutions, nn.Flatten(), *dense)
    tutorial.load_state_dict(dict(zip(tutorial.state_dict(), model.parameters(), strict=True)))
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(model(images), tutorial(images))
    assert sum(each.numel() for each in model.parameters()) == 62_006
    assert LeNet(1, 19, 30, 7)(torch.zeros(2, 1, 19, 30)).shape == (2, 7)


@pytest.mark.parametrize("count", [1, 4, 5])
def test_the_tuned_lenet_has_the_plain_ones_outputs_and_gradients(count):
    plain, tuned = LeNet(3, 32, 29, 10).double(), TunedLeNet(3, 32, 29, 10).double()
    tuned.load_state_dict(plain.state_dict())
    images, found = torch.randn(count, 3, 32, 29, dtype=torch.float64), []
    for model in (plain, tuned):
        logits = model(images)
        found.append([logits, *torch.autograd.grad(logits.square().sum(), [*model.parameters()])])
    torch.testing.assert_close(*found, rtol=0, atol=1e-10)


def test_the_digits_pass_95_percent_with_no_flags(train, tmp_path):
    statuses, output = train(tmp_path, count=2)
    assert statuses == [0, 0], output
    tests = [row for row in rows(tmp_path) if "test/accuracy" in row]
    assert [row["epoch"] for row in tests] == list(range(10))
    assert tests[-1]["test/accuracy"] > 0.95
    assert tests[-1]["test/loss"] < tests[0]["test/loss"]
    assert "device: cpu, processes: 2, lanes: 4, transport: shared" in output
    assert re.search(r"^samestep: 230 steps in .* [\d,]+ samples/s: ", output, re.MULTILINE)
    assert len(re.findall(r"^  \d +[\d.]+%$", output, re.MULTILINE)) == 10
    last = [row["test/confusion"] for row in rows(tmp_path) if "test/confusion" in row][-1]
    matrix = json.loads((tmp_path / last["confusion"]).read_text())
    assert matrix["classes"] == list("0123456789")
    right = sum(count for true, predicted, count in matrix["cells"] if true == predicted)
    assert right / sum(cell[2] for cell in matrix["cells"]) == tests[-1]["test/accuracy"]
    grid = tmp_path / rows(tmp_path)[0]["train/batch"]["image"]
    assert grid.read_bytes() == (tmp_path / "batch.png").read_bytes()
    assert "\r" not in output
    assert "drew different" not in output
    assert digest_in(output) == samestep.digest(load_file(tmp_path / "model.safetensors"))


def test_one_two_and_three_processes_write_the_same_files(train, folder, tmp_path):
    written = set()
    for count in (1, 2, 3):
        out = tmp_path / str(count)
        flags = "--data", folder, "--epochs", 2, "--batch-size", 7, "--log-every", 1
        statuses, output = train(out, *flags, count=count)
        assert statuses == [0] * count, output
        assert "model: lenet, 62,006 parameters" in output
        files = ("model.safetensors", "metrics.jsonl", "batch.png")
        written.add((digest_in(output), *((out / name).read_bytes() for name in files)))
    assert len(written) == 1


def test_the_recipe_trains_as_the_tutorials_loop_does(train, folder, tmp_path):
    flags = "--data", folder, "--batch-size", 30
    train(tmp_path / "start", *flags, "--epochs", 1, "--lr", 0)
    train(tmp_path / "end", *flags, "--epochs", 3)
    model = LeNet(3, 32, 32, 10)
    model.load_state_dict(load_file(tmp_path / "start/model.safetensors"))
    pixels = np.stack([Image.open(path) for path in sorted(folder.glob("train/*/*"))])
    images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.5
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(images), torch.arange(30) // 3).backward()
        optimizer.step()
    found = load_file(tmp_path / "end/model.safetensors")
    torch.testing.assert_close(found, dict(model.state_dict()), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("flags", "logged", "tested"),
    [
        ("--steps 11 --log-every 3 --eval-every 5", [3, 6, 9], [5, 10, 11]),
        ("--steps 8 --log-every 4", [4, 8], [4, 8]),
        ("--steps 6 --epochs 1 --eval-every 2", [], [2, 4]),
        ("--steps 1", [], [1]),
    ],
)
def test_steps_and_intervals_count_steps(train, folder, tmp_path, flags, logged, tested):
    statuses, output = train(tmp_path / "out", "--data", folder, "--batch-size", 8, *flags.split())
    assert statuses == [0], output
    assert [row["step"] for row in rows(tmp_path / "out") if "train/loss" in row] == logged
    assert [row["step"] for row in rows(tmp_path / "out") if "test/loss" in row] == tested


def test_a_terminal_gets_a_bar(train, folder, tmp_path):
    def on_a_terminal(arguments):
        reader, writer = pty.openpty()
        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
        with open(writer, "w") as sys.stderr:
            status = cli.main(arguments)
        sys.stderr = sys.__stderr__
        # With no writer left, a terminal ends in an error and not in an empty read.
        with open(tmp_path / "terminal", "wb") as file, contextlib.suppress(OSError):
            while data := os.read(reader, 4096):
                file.write(data)
        return status

    statuses, output = train(tmp_path / "out", "--data", folder, "--steps", 3, main=on_a_terminal)
    assert statuses == [0], output
    assert re.search(
        r"\r.*3/3.*loss [\d.]+ +[\d,]+ samples/s", (tmp_path / "terminal").read_bytes().decode()
    )
    assert "samples/s" not in output


def missing(folder):
    return folder / "nowhere", "nowhere"


def empty_class(folder):
    (folder / "train/hollow").mkdir()
    return folder, "hollow"


def corrupt_image(folder):
    (folder / "train/class4/1.png").write_bytes(b"no image")
    return folder, "class4/1.png"


def truncated_archive(folder):
    archive = shutil.make_archive(folder, "gztar", folder)
    os.truncate(archive, os.path.getsize(archive) // 2)
    return archive, "set.tar.gz"


def assert_one_message(output, name):
    assert "Traceback" not in output
    lines = [line for line in output.splitlines() if "cores" not in line]
    assert len(lines) == 1, output
    assert name in lines[0]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("damage", [missing, empty_class, corrupt_image, truncated_archive])
def test_bad_data_gets_one_message_that_names_the_file(train, folder, tmp_path, damage, count):
    path, name = damage(folder)
    statuses, output = train(tmp_path / "out", "--data", path, count=count)
    assert all(statuses)
    assert_one_message(output, name)


def test_several_processes_list_every_corrupt_image(train, folder, tmp_path):
    for number in range(50):
        (folder / f"train/class4/bad{number}.png").write_bytes(b"no image")
    statuses, output = train(tmp_path / "out", "--data", folder, count=2)
    assert all(statuses)
    assert output.count("is a corrupt image") == 50


def test_n_starts_the_processes_and_adds_nothing_to_the_message(folder, tmp_path, environment):
    path, name = corrupt_image(folder)
    flags = ["-n", "2", "--device", "cpu", "--data", path, "--out", tmp_path / "out"]
    done = subprocess.run(
        [sys.executable, "-m", "samestep", "train", "images", *flags],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert_one_message(done.stderr, name)


def test_the_fast_model_has_one_digest_across_process_counts_and_a_stop(train, folder, tmp_path):
    flags = ["--data", folder, "--model", "fast", "--batch-size", 8, "--epochs", 2]
    _, whole = train(tmp_path / "whole", *flags)
    _, stopped = train(tmp_path / "parts", *flags, "--steps", 4, count=2)
    _, resumed = train(tmp_path / "parts", *flags, count=3)
    assert digest_in(resumed) == digest_in(whole) != digest_in(stopped)
    assert "schedule" not in resumed
    assert "schedule now spans 9 steps" in train(tmp_path / "parts", *flags, "--epochs", 3)[1]
