"""What a client is told when the broker, or the device under it, fails."""

import os

from tests.support.brokers import Broker
from tests.support.peers import MIB, Peer, refused


def test_a_handler_that_fails_unexpectedly_answers_its_client(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from arena_core import linux\ndel linux.memfd_create\n"
    )
    with Broker(env={**os.environ, "PYTHONPATH": str(tmp_path)}) as broker, Peer(broker) as job:
        error, fds = job.link.fetch(files=True)
        assert "AttributeError" in error and "memfd_create" in error and not fds
        with refused("INTERNAL", "memfd_create"):
            job.lease(MIB)
        assert broker.status().reserved_bytes == 0
