"""For the interpreters that tests start. Searching torch's modules for garbage takes a third of
their time: while they import it, and again as they exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
