"""Exit statuses."""

FAILED = 1
BAD_USAGE = 2
# The run saved and stopped on a signal. It is EX_TEMPFAIL: "try again later".
STOPPED = 75
# Under --min-processes: the run must start again after a loss; and it goes on without this process.
RESTART, GIVEN_UP = 76, 77
INTERRUPTED = 130
