"""Makes all that `fn` writes in a tracked module the lane's own. `state.py` has the order."""
