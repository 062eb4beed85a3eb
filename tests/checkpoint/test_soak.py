"""The short form of benchmarks/soak.py."""

from pathlib import Path


def test_kills_at_random_moments_change_nothing(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from soak import soak

    unbroken, killed, moments = soak(tmp_path, kills=10, seed=1)
    assert killed == unbroken
    assert len(unbroken[1]) == 21 * 6 + 1  # and the mean loss of the first 100 steps
    assert moments["in a step"] + moments["in a save"] >= 3
