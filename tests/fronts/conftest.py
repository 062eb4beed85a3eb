"""A module's `on_one_process` and `on_several` yield what its tests compare."""

import pytest
from front_jobs import by_name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("front")


@pytest.fixture(scope="module")
def alone(request, folder):
    return by_name(1, request.module.on_one_process, folder)[0]


@pytest.fixture(scope="module")
def several(request, folder, alone):
    """Two processes and then three. They go on from the checkpoints of those before."""
    return [each for n in (2, 3) for each in by_name(n, request.module.on_several, folder, n)]
