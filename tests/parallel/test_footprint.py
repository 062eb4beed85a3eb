"""The short form of benchmarks/footprint.py."""

from pathlib import Path


def test_peak_memory_of_a_step_over_the_parameters(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from footprint import footprint

    # Weights, a gradient and AdamW's two moments are the least that there can be.
    assert 4 <= footprint(1, 1, layers=32) <= 1.05 * footprint(1, None, layers=32)
    assert footprint(1, 4, layers=32) <= 5.4
    assert footprint(4, 4, layers=32) <= 12
