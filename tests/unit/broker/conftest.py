import shutil
import tempfile
from pathlib import Path

import pytest

from arena_proto import arena_pb2 as pb
from tests.support.brokers import Broker, eventually
from tests.support.peers import Peer


@pytest.fixture(scope="package")
def _running_host():
    flags = ["--capacity=64MiB", "--trim-wait=30", "--metrics=127.0.0.1:0", "--log-format=json"]
    with Broker(*flags) as broker:
        yield broker


@pytest.fixture
def host(_running_host):
    """An idle host broker of 64 MiB. Each test must leave it with no client and no bug logged."""
    broker, logged = _running_host, len(_running_host.log)
    yield broker
    with Peer(broker) as janitor:
        for buffer in broker.stub.ListBuffers(pb.ListBuffersRequest()).buffers:
            janitor.Unpublish(name=buffer.name)
    eventually(lambda: not (status := broker.status()).clients and not status.reserved_bytes)
    assert '"level": "error"' not in broker.log[logged:]


@pytest.fixture
def folder():
    """A directory whose path is short enough for a socket."""
    path = Path(tempfile.mkdtemp(prefix="arena-test-", dir="/tmp"))
    yield path
    shutil.rmtree(path)
