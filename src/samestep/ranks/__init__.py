"""`samestep run --ranks`: real ranks for an unedited script, on a process group of samestep's.

`host.py` forks a host's ranks and `supervisor.py` watches them. In a rank, a call goes from
`group.py` to the thread in `calls.py`, which runs its steps from `collectives.py`.
"""
