import pytest

from tests.support.node import Node


@pytest.fixture(scope="package")
def node():
    with Node(0, 1, "host") as running:
        yield running
