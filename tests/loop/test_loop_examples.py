"""The examples of a GAN, of unfreezing and of a momentum encoder."""

import json
import math

from loop_checks import example, one_result


def column(out, name):
    return [json.loads(line)[name] for line in (out / "metrics.jsonl").read_text().splitlines()]


def test_gan_has_one_digest_even_if_stopped_between_its_two_updates(tmp_path):
    (line,) = one_result(tmp_path, example, "gan.py", "--epochs", "2", stops=[7, 60])
    assert line.startswith("digest: ")
    distances = column(tmp_path / "on 1", "distance from the ring")
    assert len(distances) == 2
    assert column(tmp_path / "resumed", "distance from the ring") == distances


def test_unfreezing_has_one_digest_with_stops_before_at_and_after_the_change(tmp_path):
    (line,) = one_result(tmp_path, example, "unfreeze.py", stops=[14, 16, 3])
    assert line.startswith("digest: ")
    accuracy = column(tmp_path / "resumed", "accuracy of the average")
    assert accuracy[5] > accuracy[2] + 0.1


def test_a_momentum_encoder_with_a_queue_has_one_digest_and_learns(tmp_path):
    (line,) = one_result(tmp_path, example, "momentum_encoder.py", stops=[21])
    assert line.startswith("digest: ")
    losses = column(tmp_path / "resumed", "loss")
    assert losses[-1] < min(losses[0], math.log(257) / 2)
