import contextlib

import pytest

from tests.support.brokers import Broker
from tests.support.processes import Job


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="package")
def host():
    """A host broker that tests may stop for a while, and must leave running."""
    with Broker("--capacity=256MiB", "--trim-wait=0") as broker:
        yield broker


@pytest.fixture
def job(host):
    with contextlib.closing(Job(host)) as started:
        yield started
