import contextlib

import pytest

from arena_core.devices import open_device
from tests.support.rig import rig_for


@pytest.fixture
def open_cuda(shared_broker, driver_controls, streams):
    """Opens leased arenas on CUDA."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(shared_broker("cuda-fd").connect(**options))


@pytest.fixture
def rig():
    return rig_for(open_device("0"))


@pytest.fixture
def streams():
    """Four CUDA streams that outlast the test's arenas, as a framework's do."""
    return [open_device("0").new_stream() for _ in range(4)]
