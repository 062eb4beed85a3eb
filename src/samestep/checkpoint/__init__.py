"""All of saving and loading. `manager` drives it, and docs/checkpoints.md has the format."""
