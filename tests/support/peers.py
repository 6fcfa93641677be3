"""Clients that speak the protocol directly, and so can do what the Python client never would."""

import contextlib
import mmap
import os
import socket
import struct
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import grpc
import pytest

from arena_core._native import COUNTERS
from arena_proto import addresses, limits, link_pb2
from arena_proto import arena_pb2 as pb
from tests.support.brokers import eventually

KIB, MIB = 1 << 10, 1 << 20
PATIENCE = 60
NOBODY, SOMEBODY, TEAM = 61001, 61002, 61003  # ids that no account has

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


class Link:
    def __init__(self, broker):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(str(addresses.link_path(broker.socket)))
        self.greeting = link_pb2.Greeting.FromString(self.socket.recv(limits.PACKET_BYTES))
        self.ticket = self.greeting.ticket

    def fetch(self, **what):
        self.socket.send(link_pb2.Fetch(**what).SerializeToString())
        packet, fds, _, _ = socket.recv_fds(self.socket, limits.PACKET_BYTES, 3)
        return link_pb2.Fetched.FromString(packet).error, fds

    def close(self):
        self.socket.close()


class Peer:
    """An open arena. ``peer.Alloc(sizes=[1])`` makes that call with its token."""

    def __init__(self, broker, mode="lease", *, linked=True, ticket="", **options):
        self.broker = broker
        self._files = contextlib.ExitStack()
        self.link = Link(broker) if linked and not ticket else None
        try:
            self.terms = broker.stub.OpenArena(
                pb.OpenArenaRequest(
                    mode=f"MODE_{mode.upper()}",
                    ticket=self.link.ticket if self.link else ticket,
                    **options,
                ),
                timeout=PATIENCE,
            )
        except grpc.RpcError:
            if self.link:
                self.link.close()
            raise
        self.token = self.terms.token

    def fetch_files(self):
        _, (notices, lock, page) = self.link.fetch(files=True)
        self.notices = self._files.enter_context(socket.socket(fileno=notices))
        self.notices.settimeout(PATIENCE)
        self._files.callback(os.close, lock)
        self._files.callback(os.close, page)
        self.page_fd, self.page = page, self._files.enter_context(mmap.mmap(page, 0))
        return self

    def report(self, **counters):
        struct.pack_into(
            f"={len(COUNTERS)}Q", self.page, 0, *(counters.get(c, 0) for c in COUNTERS)
        )

    def request(self, method, **fields):
        return getattr(pb, f"{method}Request")(token=self.token, **fields)

    def start(self, method, **fields):
        call = getattr(self.broker.stub, method)
        return call.future(self.request(method, **fields), timeout=PATIENCE)

    def __getattr__(self, method):
        if not method[0].isupper():
            raise AttributeError(method)
        call = getattr(self.broker.stub, method)
        return lambda **fields: call(self.request(method, **fields), timeout=PATIENCE)

    def lease(self, nbytes, **fields):
        return self.LeaseSegment(least=nbytes, **fields).segment

    def publish(self, name, size=KIB, arrays=()):
        segment = self.BeginPublish(name=name, size=size).segment
        self.CommitPublish(name=name, segment_id=segment.id, arrays=arrays)
        return segment

    @contextlib.contextmanager
    def descriptor(self, segment):
        _, (fd,) = self.link.fetch(segment_id=segment.id)
        try:
            yield fd
        finally:
            os.close(fd)

    def close(self):
        """Go as a process that dies does."""
        self._files.close()
        if self.link:
            self.link.close()
        else:
            with contextlib.suppress(grpc.RpcError):
                self.CloseArena()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@contextlib.contextmanager
def refused(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert (caught.value.code().name, words in caught.value.details()) == (code, True), caught.value


_STRANGER = """
import os, socket, sys
path, uid, gid = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
os.setgroups([]), os.setgid(gid), os.setuid(uid)
link, rpc = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), socket.socket(socket.AF_UNIX)
codes = [rpc.connect_ex(path), link.connect_ex(path + ".link")]
print(*codes, b"".hex() if codes[1] else link.recv(4096).hex(), flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def stranger(broker, uid, gid):
    """Connect as another user. Give the errno of each socket, and the link's ticket."""
    command = [sys.executable, "-S", "-c", _STRANGER, str(broker.socket), str(uid), str(gid)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        rpc, link, *greeting = child.stdout.readline().decode().split()
        yield (
            (int(rpc), int(link)),
            link_pb2.Greeting.FromString(bytes.fromhex("".join(greeting))).ticket,
        )


def get(broker, path, method="GET"):
    address = broker.status().metrics_address
    with contextlib.closing(HTTPConnection(address, timeout=PATIENCE)) as http:
        http.request(method, path)
        response = http.getresponse()
        return response.status, response.read().decode()


def footprint(broker):
    """Return the bytes and clients that a broker has, and its descriptors and worker threads."""
    status, process = broker.status(), Path(f"/proc/{broker.process.pid}")
    return {
        "bytes": status.reserved_bytes,
        "clients": len(status.clients),
        "descriptors": len(os.listdir(process / "fd")),
        "threads": _python_threads(process),
    }


def _python_threads(process):
    # gRPC names the threads of its own pool, which it grows and shrinks as it likes.
    count = 0
    for task in (process / "task").iterdir():
        with contextlib.suppress(OSError):
            count += (task / "comm").read_text().startswith(("python", "arena"))
    return count


def await_return_to(before, broker):
    def grown():
        return {key: (before[key], n) for key, n in footprint(broker).items() if n > before[key]}

    with contextlib.suppress(AssertionError):
        eventually(lambda: not grown())
    assert not grown(), f"before and after: {grown()}"
