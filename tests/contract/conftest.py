import pytest

from arena_core.devices import open_device
from tests.support.rig import rig_for, spread_streams

spread_streams()


@pytest.fixture
def rig(backend):
    return rig_for(open_device("host" if backend == "host" else "0"))


@pytest.fixture
def poisoned(open_arena):
    return open_arena(poison=True)
