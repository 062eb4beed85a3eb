"""Runs a process's lanes in turn, keeps their state apart, and lets them meet in collectives."""
