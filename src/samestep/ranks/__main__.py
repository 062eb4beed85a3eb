"""A rank empties this module and runs the script in it, so nothing else may live here."""

import importlib
import sys

# The present folder's files must not stand in for what torch imports. A rank adds the script's.
if not getattr(sys.flags, "safe_path", False):
    del sys.path[0]
importlib.import_module("samestep.ranks.host").main()
