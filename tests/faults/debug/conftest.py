import pytest


@pytest.fixture
def arena(open_arena):
    """In this folder, every arena is in debug mode unless a test opens its own."""
    return open_arena(debug=True)


@pytest.fixture
def open_host(shared_broker):
    opened = []

    def open_one(**options):
        opened.append(shared_broker("host").connect(**{"debug": True, **options}))
        return opened[-1]

    yield open_one
    for each in opened:
        each.close()
