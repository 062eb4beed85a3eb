"""Watching a process must not keep its tensors alive."""

import gc
import time
import weakref

import torch
from processes import results

import samestep


def test_a_look_at_the_stack_keeps_no_local_alive():
    def script():
        samestep.Run(lanes=2)
        gc.disable()

        def long_step():
            activations = torch.ones(3)
            time.sleep(1.2)  # two of the watcher's pulses
            return weakref.ref(activations)

        reference = long_step()
        time.sleep(0.1)
        return reference() is None

    assert results(2, script) == [True, True]
