"""`samestep run --min-processes`: the processes that are left take over the lanes of lost ones.

`roll_call.py` finds out who is left, and `roster.py` carries its words. `survivor.py` makes the
run's work a row of attempts that all commit or none does, and `takeover.py` deals it out anew.
"""
