"""The script's state: the tracked objects, what their modules hold, and the generators."""
