"""Where a run stands: its steps, its loops and its place in each loader.

That position is all that a resume needs, because every seed is derived from it. A *context* names
the loop iterations that are open, as in `"epochs"=3/"inner"=7/`. It is empty outside all loops.
"""
