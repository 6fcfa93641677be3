"""Calls that are cancelled, or that meet a close, a replacement or a restart on the way."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from arena_proto import arena_pb2 as pb
from arena_proto import limits, link_pb2
from tests.support.brokers import Broker, eventually
from tests.support.peers import MIB, Peer, await_return_to, footprint, refused


def calls_ended(broker, method):
    return sum(sum(each.counts) for each in broker.status().methods if each.method == method)


def asked_for(hog):
    """Wait until another client's call is waiting for the hog's memory."""
    return link_pb2.Notice.FromString(hog.notices.recv(limits.PACKET_BYTES)).trim_bytes


@pytest.fixture
def hog(host):
    with Peer(host) as peer:
        peer.segment = peer.fetch_files().lease(64 * MIB)
        yield peer


@pytest.mark.parametrize(
    ("mode", "method", "fields"),
    [
        ("lease", "LeaseSegment", {"least": MIB, "wait": True}),
        ("lease", "BeginPublish", {"name": "w", "size": MIB}),
        ("rpc", "Alloc", {"sizes": [0, MIB], "persistent": True}),
    ],
)
def test_a_cancelled_call_keeps_nothing(host, hog, mode, method, fields):
    with Peer(host, mode) as job:
        ended, call = calls_ended(host, method), job.start(method, **fields)
        assert asked_for(hog) == MIB
        call.cancel()
        eventually(lambda: calls_ended(host, method) > ended)
        hog.ReturnSegments(segment_ids=[hog.segment.id])
        if mode == "rpc":
            assert job.GetStats().stats.live_blocks == 0
            job.Trim()
        eventually(lambda: host.status().reserved_bytes == 0)


@pytest.mark.parametrize("mode", ["lease", "rpc"])
def test_a_client_that_dies_while_waiting_stops_waiting(host, hog, mode):
    with Peer(host, mode) as job:
        if mode == "rpc":
            call = job.start("Alloc", sizes=[MIB])
        else:
            call = job.start("LeaseSegment", least=MIB, wait=True)
        asked_for(hog)
    eventually(lambda: call.done() and len(host.status().clients) == 1)  # it may wait 30 s
    assert host.status().reserved_bytes == 64 * MIB


def test_memory_given_up_goes_to_the_client_that_waited(host, hog):
    with Peer(host) as job:
        call = job.start("LeaseSegment", least=MIB, wait=True)
        asked_for(hog)
        hog.ReturnSegments(segment_ids=[hog.segment.id])
        with refused("RESOURCE_EXHAUSTED"):
            hog.lease(64 * MIB)
        assert call.result().segment.size == MIB


def test_a_stalled_read_or_write_holds_up_nothing(host):
    stop = threading.Event()
    with Peer(host, "rpc") as job:
        extent = {"block_id": job.Alloc(sizes=[48 * MIB]).block_ids[0]}

        def half_a_write():
            yield job.request("Write", target=extent, data=b"x")
            stop.wait()
            yield pb.WriteRequest(data=b"y")

        write, read = host.stub.Write.future(half_a_write()), job.Read(source=extent)
        try:
            next(read)
            job.CloseArena()
            assert host.status().reserved_bytes == 0
        finally:
            stop.set()
        assert write.exception().code() == grpc.StatusCode.UNAUTHENTICATED
        read.cancel()


def test_a_reader_that_hangs_up_is_not_logged_as_an_error(host):
    logged = len(host.log)
    with Peer(host, "rpc") as job:
        extent = {"block_id": job.Alloc(sizes=[48 * MIB]).block_ids[0]}
        for _ in range(60):  # gRPC logs it only if the send fails before the cancellation arrives
            next(read := job.Read(source=extent))
            job.GetStats()
            read.cancel()
    assert "Traceback" not in host.log[logged:]


def test_an_old_version_is_charged_until_its_last_reader_lets_go(host):
    with Peer(host) as owner, Peer(host) as reader:
        old = owner.publish("w", MIB)
        reader.Attach(name="w"), reader.Attach(name="w")
        owner.publish("w", 2 * MIB)
        owner.Unpublish(name="w")
        with refused("INVALID_ARGUMENT", "more often"):
            reader.ReturnSegments(segment_ids=[old.id] * 3)
        for _ in range(2):  # this form is safe to repeat
            reader.ReturnSegments(all_except={"segment_ids": [old.id]})
            assert host.status().reserved_bytes == MIB
        with refused("INVALID_ARGUMENT", "BeginPublish"):
            reader.CommitPublish(name="mine", segment_id=old.id)
        reader.ReturnSegments(segment_ids=[old.id])
        assert host.status().reserved_bytes == 0


def test_publish_attach_unpublish_and_close_all_at_once(host):
    def work(seed):
        rng = random.Random(seed)
        for _ in range(25):
            with Peer(host) as job:
                draft = job.BeginPublish(name="w", size=MIB).segment
                calls = [
                    ("CommitPublish", {"name": "w", "segment_id": draft.id}),
                    ("CommitPublish", {"name": "v", "segment_id": draft.id}),
                    ("ReturnSegments", {"segment_ids": [draft.id]}),
                    ("LeaseSegment", {"least": MIB}),
                    ("Attach", {"name": "w"}),
                    ("Unpublish", {"name": "w"}),
                    ("CloseArena", {"keep_segment_ids": [draft.id]}),
                ]
                rng.shuffle(calls)
                started = [(name, job.start(name, **fields)) for name, fields in calls]
                if rng.random() < 0.3:
                    job.close()
                failures = {call.exception().code() for _, call in started if call.exception()}
                assert grpc.StatusCode.INTERNAL not in failures
                commits = [call for name, call in started if name == "CommitPublish"]
                assert any(call.exception() for call in commits)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    eventually(lambda: not host.status().clients)
    named = host.stub.ListBuffers(pb.ListBuffersRequest()).buffers
    eventually(lambda: host.status().reserved_bytes == len(named) * MIB)
    assert not any(buffer.readers for buffer in named)


def test_a_closed_rpc_arena_leaves_no_descriptor_even_if_its_calls_failed(host):
    before = footprint(host)
    for _ in range(5):
        with Peer(host, "rpc", quota=MIB) as job, refused("RESOURCE_EXHAUSTED"):
            job.Alloc(sizes=[2 * MIB])
    with Peer(host, "rpc"):  # the last client that a sweep sees
        opened = host.status().uptime_seconds
        eventually(lambda: host.status().uptime_seconds > opened + 0.3)
    await_return_to(before, host)


def held(broker):
    return sorted((client.state, client.held_bytes) for client in broker.status().clients)


def test_a_survivor_is_counted_once_however_its_resumes_go():
    with Broker("--capacity=8MiB", "--max-clients=1") as broker, Peer(broker) as old:
        kept, dropped = old.fetch_files().lease(4 * MIB), old.lease(2 * MIB)
        resume = {"token": old.token, "leased": [kept, dropped]}
        broker.kill()
        broker.start()
        assert held(broker) == [("absent", 6 * MIB)]

        Peer(broker, resume=resume).close()  # as when the answer came too late
        eventually(lambda: held(broker) == [("absent", 6 * MIB)])

        def try_to_resume(_):
            with contextlib.suppress(grpc.RpcError):
                return Peer(broker, resume={"token": old.token, "leased": [kept]})

        with Peer(broker) as newcomer:  # it fills the broker, but a survivor has a place
            with refused("RESOURCE_EXHAUSTED", "capacity"):
                newcomer.lease(4 * MIB)
            with ThreadPoolExecutor(4) as pool:
                (resumed,) = filter(None, pool.map(try_to_resume, range(4)))
            assert held(broker) == [("open", 0), ("open", 4 * MIB)]
        resumed.close()
        old.close()
        eventually(lambda: not held(broker) and not broker.status().reserved_bytes)
        eventually(lambda: not any((broker.directory / "broker.sock.held").iterdir()))


def test_an_arena_with_no_link_gives_way_without_being_asked(host):
    with Peer(host, "rpc", linked=False) as idle, Peer(host) as job:
        idle.Free(block_ids=idle.Alloc(sizes=[60 * MIB]).block_ids)
        assert job.lease(60 * MIB, wait=True).size == 60 * MIB
