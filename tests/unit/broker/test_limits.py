"""Every stated limit is refused by name, and leaves the arena working."""

import contextlib
import subprocess
import sys

import pytest

from arena_proto import limits
from tests.support.brokers import Broker, eventually
from tests.support.peers import KIB, MIB, Link, Peer, refused

OVER = "RESOURCE_EXHAUSTED"
LONG = "é" * (limits.NAME_BYTES // 2 + 1)  # the limit counts bytes
MANY = [0] * (limits.BATCH + 1)


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("Alloc", {"sizes": MANY}),
        ("Free", {"block_ids": MANY}),
        ("ExitScope", {"keep": MANY}),
        ("ReturnSegments", {"segment_ids": MANY}),
        ("ReturnSegments", {"all_except": {"segment_ids": MANY}}),
        ("CloseArena", {"keep_segment_ids": MANY}),
        ("GetStats", {"deferred": {"viewed": MANY}}),
        ("GetStats", {"deferred": {"releases": [{}] * len(MANY)}}),
    ],
)
def test_batches(host, method, fields):
    with Peer(host, "rpc") as job:
        with refused(OVER, f"limit of {limits.BATCH}"):
            getattr(job, method)(**fields)
        assert job.Alloc(sizes=[1]).block_ids


@pytest.mark.parametrize(("name", "words"), [(LONG, "limit of 255"), ("\x1b[2J", "printable")])
def test_names(host, name, words):
    with Peer(host, "rpc", name="x" * limits.NAME_BYTES) as job:
        for attempt in (
            lambda: Peer(host, name=name),
            lambda: job.EnterScope(name=name),
            lambda: job.BeginPublish(name=name),
            lambda: job.Attach(name=name),
            lambda: job.publish("w", arrays=[{"key": name}]),
            lambda: job.publish("w", arrays=[{"key": "k", "dtype": name}]),
        ):
            with refused("INVALID_ARGUMENT", words):
                attempt()


def test_messages_patterns_and_chunks(host):
    with Peer(host, "rpc") as job:
        extent = {"block_id": job.Alloc(sizes=[65 * 64 * KIB]).block_ids[0]}
        with refused(OVER, str(limits.MESSAGE_BYTES)):
            job.Fill(target=extent, pattern=bytes(limits.MESSAGE_BYTES))
        with refused(OVER, f"limit of {limits.PATTERN_BYTES}"):
            job.Fill(target=extent, pattern=bytes(limits.PATTERN_BYTES + 1))
        assert max(len(reply.data) for reply in job.Read(source=extent)) == limits.CHUNK_BYTES


def test_scopes_and_captures(host):
    with Peer(host, "rpc") as job:
        scope = 0
        for _ in range(limits.SCOPE_DEPTH):
            scope = job.EnterScope(parent_id=scope).scope_id
        with refused("FAILED_PRECONDITION", f"{limits.SCOPE_DEPTH} deep"):
            job.EnterScope(parent_id=scope)
        for _ in range((limits.OPEN_SCOPES - limits.SCOPE_DEPTH) // 128):
            for call in [job.start("EnterScope") for _ in range(128)]:
                call.result()
        with refused(OVER, f"limit of {limits.OPEN_SCOPES}"):
            job.EnterScope()
        for _ in range(limits.CAPTURES):
            job.BeginCapture()
            job.EndCapture()
        with refused(OVER, f"limit of {limits.CAPTURES}"):
            job.BeginCapture()


def test_blocks_that_take_no_memory(host):
    with Peer(host, "rpc") as job:
        for _ in range(limits.BLOCKS // limits.BATCH):
            job.Alloc(sizes=[0] * limits.BATCH)
        with refused(OVER, f"limit of {limits.BLOCKS}"):
            job.Alloc(sizes=[0])


def test_segments(host):
    claimed = [{"id": 2 * n, "size": 1} for n in range(limits.SEGMENTS)]
    resume = {"token": "t" * 32, "leased": claimed}
    with Peer(host, resume=resume) as job, refused(OVER, f"limit of {limits.SEGMENTS}"):
        job.lease(KIB)
    with Peer(host, resume={"token": "u" * 32, "attached": claimed}) as job, Peer(host) as owner:
        owner.publish("w")
        with refused(OVER, f"limit of {limits.SEGMENTS}"):
            job.Attach(name="w")


def test_a_resume_cannot_claim_more_than_there_is(host):
    twice = [{"id": 2, "size": 2**64 - 1}, {"id": 2, "size": 1}]
    for kind in ("leased", "attached"):
        with refused("INVALID_ARGUMENT", "claimed"):
            Peer(host, resume={"token": "t" * 32, kind: twice})


@pytest.mark.parametrize(
    ("arrays", "code", "words"),
    [
        ([{"key": str(n)} for n in range(limits.ARRAYS + 1)], OVER, f"limit of {limits.ARRAYS}"),
        ([{"shape": [1] * (limits.DIMENSIONS + 1)}], OVER, f"limit of {limits.DIMENSIONS}"),
        ([{"key": "k"}, {"key": "k"}], "INVALID_ARGUMENT", "same key"),
        ([{"offset": 2**64 - 1, "nbytes": 2}], "INVALID_ARGUMENT", "does not fit"),
    ],
    ids=["arrays", "dimensions", "keys", "extent"],
)
def test_arrays(host, arrays, code, words):
    with Peer(host) as job, refused(code, words):
        job.publish("w", arrays=arrays)


def test_buffers():
    with Broker() as broker, Peer(broker) as job:
        late = job.BeginPublish(name="late").segment
        for number in range(limits.BUFFERS):
            job.publish(str(number))
        with refused(OVER, f"limit of {limits.BUFFERS}"):
            job.CommitPublish(name="late", segment_id=late.id)
        job.publish("0")  # replacing one adds none


def first_done(calls):
    return eventually(lambda: next((call for call in calls if call.done()), None))


def test_requests_for_memory_at_once(host):
    with Peer(host) as hog, Peer(host) as job:
        hog.lease(64 * MIB)
        count = limits.GRANTS_IN_FLIGHT + 1
        calls = [job.start("LeaseSegment", least=KIB, wait=True) for _ in range(count)]
        with refused(OVER, f"limit of {limits.GRANTS_IN_FLIGHT}"):
            first_done(calls).result()
        hog.close()
        assert sum(not call.exception() for call in calls) == limits.GRANTS_IN_FLIGHT


def test_calls_queued_behind_one_that_waits(host):
    with Peer(host) as hog, Peer(host, "rpc") as job:
        hog.fetch_files().lease(64 * MIB)
        waiting = job.start("Alloc", sizes=[KIB])
        hog.notices.recv(limits.PACKET_BYTES)
        calls = [job.start("Reset") for _ in range(limits.QUEUED_CALLS)]
        with refused(OVER, f"limit of {limits.QUEUED_CALLS}"):
            first_done(calls).result()
        hog.close()
        assert waiting.result().block_ids
        assert sum(not call.exception() for call in calls) == limits.QUEUED_CALLS - 1


_CONNECT = """
import socket, sys
link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
link.connect(sys.argv[1] + ".link")
sys.exit(b"limit" in link.recv(4096))
"""


def test_clients_and_a_process_that_hoards_links():
    with Broker("--max-clients=2") as broker, contextlib.ExitStack() as stack:
        first = stack.enter_context(Peer(broker))
        for _ in range(100):
            stack.callback(Link(broker).close)
        subprocess.run([sys.executable, "-S", "-c", _CONNECT, broker.socket], check=True)
        stack.enter_context(Peer(broker))
        with refused(OVER, "limit of 2 clients"):
            Peer(broker, "rpc", linked=False)
        first.CloseArena()
        Peer(broker).close()
