"""Runs a process's lanes in turn, keeps their state apart, and carries out their collectives."""
