import contextlib

import pytest


@pytest.fixture
def open_host(shared_broker):
    """Opens leased arenas on the host."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(shared_broker("host").connect(**options))
