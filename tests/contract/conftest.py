import os

import pytest

from arena_core.devices import open_device
from tests.contract.rig import rig_for

# A real GPU spreads streams over this many queues, and a stalled stream holds up its whole queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@pytest.fixture
def rig(backend):
    return rig_for(open_device("host" if backend == "host" else "0"))


@pytest.fixture
def poisoned(open_arena):
    return open_arena(poison=True)
