"""Exit statuses."""

FAILED = 1
BAD_USAGE = 2
# The run saved and stopped on a signal. It is EX_TEMPFAIL: "try again later".
STOPPED = 75
INTERRUPTED = 130
