"""Notices failures, and turns them into one report.

Each process of a run has a *daemon*: a small process beside it that shares no GIL with it, and
outlives it. Process 0's daemon is the hub that the others report to, and the only one that speaks.
The daemon's modules use the standard library alone, so it starts in milliseconds.
"""
