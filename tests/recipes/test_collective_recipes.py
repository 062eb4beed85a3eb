"""The recipes and the example that use collectives."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from processes import Job, failure
from safetensors.torch import load_file

from samestep import cli

EXAMPLE = Path(__file__).parents[2] / "examples" / "contrastive.py"


def command(*arguments):
    raise SystemExit(cli.main([str(each) for each in arguments]))


def printed_by(count, function, *arguments):
    outcomes = Job(count, function, *arguments).wait()
    assert all(each.status == 0 for each in outcomes), outcomes
    return outcomes[0].output


def relu(out, *flags, count=1):
    return printed_by(count, command, "train", "relu", "--out", out, "--steps", 20, *flags)


def digest_in(output):
    return re.search(r"digest: (\w{16})", output)[1]


def logged(out, name):
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


@pytest.mark.parametrize("first_sum", ["used", "shown"])
@pytest.mark.parametrize("inputs", ["random", "ones"])
def test_relu_shows_its_sums_checks_its_gradient_and_trains(tmp_path, first_sum, inputs):
    flags = ["--first-sum", first_sum, "--inputs", inputs, "--log-every", 10]
    output = relu(tmp_path / "two", *flags, count=2)
    assert digest_in(output) == digest_in(relu(tmp_path / "one", *flags))

    rows = [[*map(float, re.findall(r"\d+\.\d+", row))] for row in re.findall("before.*", output)]
    before, after = torch.tensor(rows).view(2, 2, 2, 5).unbind(2)  # sum, lane, unit
    assert after.sum() > 0
    total = before.sum(1, keepdim=True).expand_as(after)
    torch.testing.assert_close(after, total, rtol=0, atol=0.002)
    assert torch.equal(before[0, 0], before[0, 1]) == (inputs == "ones")
    # Lanes that both feed on the first sum compute the same from there on.
    assert torch.equal(before[1, 0], before[1, 1]) == (inputs == "ones" or first_sum == "used")

    assert float(re.search(r"whole batch: (\S+)", output)[1]) < 1e-5
    first, middle, last = logged(tmp_path / "two", "train/loss")
    assert first > middle > last


def test_relu_resumes_on_another_process_count(tmp_path):
    flags = ["--lanes", 3, "--batch-size", 12, "--lr", 0.01]
    relu(tmp_path / "stopped", *flags, "--steps", 7, count=3)
    resumed = relu(tmp_path / "stopped", *flags, count=2)
    assert "before" not in resumed
    assert digest_in(resumed) == digest_in(relu(tmp_path / "straight", *flags))


def test_relu_refuses_lanes_of_unequal_size(tmp_path):
    printed = failure(1, command, "train", "relu", "--out", tmp_path, "--batch-size", 7)
    assert "--batch-size a multiple of 2" in printed


def test_images_with_sync_batchnorm_keeps_the_statistics_of_the_whole_batch(tmp_path):
    def after_one_step(name, count, *flags):
        out = tmp_path / name
        printed_by(count, command, "train", "images", "--out", out, "--steps", 1, *flags)
        weights = load_file(out / "model.safetensors")
        # The gradient passes through dropout, which differs with the lanes; these don't.
        return {key: value for key, value in weights.items() if "running" in key}

    synchronised = after_one_step("synchronised", 2, "--sync-batchnorm")
    assert len(synchronised) == 4
    torch.testing.assert_close(synchronised, after_one_step("whole", 1, "--lanes", 1))


def test_the_contrastive_example_learns_the_same_on_any_process_count():
    one, three = (printed_by(n, lambda: runpy.run_path(EXAMPLE) and None) for n in (1, 3))
    assert digest_in(one) == digest_in(three)
    accuracies = [float(each) for each in re.findall(r"accuracy\W+([\d.]+)", one)]
    assert accuracies[0] < 0.2
    assert accuracies[-1] > 0.9
