import os
from multiprocessing import forkserver
from pathlib import Path

import processes  # noqa: F401  (it says what the server imports)
import pytest

HURRIED = Path(__file__).parent / "support" / "hurried"

# On a machine with a GPU a `Run` would take it, and most tests' models are on the CPU.
if os.environ.get("TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """The watchdog's tests mostly wait for time-outs. Run last, they would leave the cores idle."""
    items.sort(key=lambda item: item.path.parent.name != "watchdog")


@pytest.fixture
def store(tmp_path_factory):
    """An S3 server with the empty bucket `runs`."""
    from object_store import object_store

    with object_store(tmp_path_factory.mktemp("cache")) as store:
        yield store


@pytest.fixture(scope="module", autouse=True)
def hurried_interpreters(request):
    """Not for the jobs' server, nor where the way in which a process exits is what is tested."""
    forkserver.ensure_running()
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "watchdog" and request.path.name != "test_launching.py":
            patch.setenv("PYTHONPATH", str(HURRIED), prepend=os.pathsep)
        yield
