"""The watchdog's look at the other threads."""

import gc
import threading

import pytest
from processes import Job

from samestep.watchdog import activity


def test_a_collection_during_the_look_is_no_deadlock():
    def look_amid_garbage():
        for threshold in range(1, 200):
            gc.set_threshold(threshold % 20 + 1)
            for _ in range(20):
                cycle = [threading.local()]  # to free it takes the lock that the look holds
                cycle.append(cycle)
                del cycle
                activity.stacks()

    assert Job(1, look_amid_garbage).wait(20)[0].status == 0


@pytest.mark.parametrize("is_enabled", [False, True])
def test_the_look_leaves_the_collector_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        activity.stacks()
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
