"""What each process of `samestep.launch` runs. Its one argument is the parcel's folder."""

import fcntl
import os
import signal
import sys
import threading
from pathlib import Path

from samestep.launching.parcel import Parcel


def main() -> None:
    parcel = Parcel(Path(sys.argv.pop()))
    threading.Thread(target=_end_with_caller, args=(parcel.lifeline,), daemon=True).start()
    is_main = os.environ["RANK"] == "0"
    result = parcel.read_call()()
    if is_main:
        parcel.write_result(result)


def _end_with_caller(lifeline: Path) -> None:
    """The lock comes free even if the caller is killed, as a restarted kernel may be."""
    with lifeline.open() as file:
        fcntl.lockf(file, fcntl.LOCK_SH)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
