"""Checkpoints on disk: their format, their folder, and the writer. docs/checkpoints.md has more."""
