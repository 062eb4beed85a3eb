"""Runs a batch in lanes: a training step, or an evaluation.

It knows nothing of checkpoints, logs or the loop's position. Start at `engine.py` and `step.py`.
"""
