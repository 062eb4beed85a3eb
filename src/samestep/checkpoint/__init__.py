"""All of saving and loading. `manager` drives it, and docs/checkpoint-format.md has the format."""
