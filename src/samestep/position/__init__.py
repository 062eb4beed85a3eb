"""Where a run stands: its steps, its loops, its passes, and the record of the script's way.

That is all that a resume needs, because every seed is derived from it. See docs/checkpoints.md.
A *context* names the loop iterations that are open, as in `"epochs"=3/"inner"=7/`.
"""
