"""The figures, over HTTP and over gRPC, and the listener that offers them."""

import contextlib
import random
import socket
from collections import Counter

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from arena_broker.telemetry.counters import ArenaTally
from arena_broker.telemetry.prometheus import Metrics
from arena_core._native import COUNTERS
from arena_proto import arena_pb2 as pb
from arena_proto import arena_pb2_grpc
from tests.support.brokers import eventually
from tests.support.peers import KIB, MIB, PATIENCE, Peer, await_return_to, footprint, get, refused


def parse(text):
    return {
        (sample.name.removeprefix("arena_broker_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def scrape(broker):
    return Counter(parse(get(broker, "/metrics")[1]))


def dial(broker):
    host, _, port = broker.status().metrics_address.rpartition(":")
    return socket.create_connection((host, int(port)), PATIENCE)


def test_gauges_show_the_budget(host):
    with Peer(host, "rpc") as job:
        blocks = job.Alloc(sizes=[512 * KIB] * 4).block_ids
        job.Free(block_ids=blocks[::2])
        job.publish("w", 64 * KIB)
        seen = scrape(host)
    assert seen["capacity_bytes",] == 64 * MIB
    assert seen["reserved_bytes",] == 2 * MIB + 64 * KIB
    assert seen["live_bytes",] == MIB
    assert seen["published_bytes",] == 64 * KIB
    assert seen["fragmentation_ratio",] == 0.5  # two holes of one size
    assert seen["clients", "open"] == seen["buffers",] == seen["serving",] == 1


def test_counters_keep_what_a_client_did_after_it_leaves(host, mode):
    before = scrape(host)
    with host.connect(mode=mode, poison=True) as arena:
        for _ in range(3):
            with arena.step():
                stale = arena.alloc(KIB)
        stale.free()
        with arena.capture():
            arena.alloc(KIB).free()
        stats = arena.stats()
    eventually(lambda: not host.status().clients)
    gained = scrape(host) - before
    assert gained["steps_total",] == 3
    assert gained["allocations_total",] == 4
    assert gained["stale_frees_total",] == 1
    assert gained["poison_fills_total",] >= stats.poison_fills > 0
    assert gained["skipped_fills_total",] == stats.skipped_fills > 0


def test_a_client_that_dies_unobserved_is_still_counted(host):
    before = host.status().totals.steps
    with Peer(host) as job:
        job.fetch_files().report(step=41)
    eventually(lambda: '"event": "left"' in host.log.splitlines()[-1])
    assert host.status().totals.steps == before + 41


def test_a_counter_that_falls_takes_nothing_back_and_is_not_counted_twice(host):
    before = host.status().totals.steps
    with Peer(host) as liar:
        liar.fetch_files()
        for reported, counted in [(10, 10), (0, 10), (10, 10), (12, 12)]:
            liar.report(step=reported)
            assert host.status().totals.steps == before + counted


def test_a_survivor_adds_only_what_it_does_under_this_broker():
    totals, zeros = Counter(), dict.fromkeys(COUNTERS, 0)
    tally = ArenaTally(totals, resumed=True)
    for step in (0, 5000, 5007):
        tally.update(zeros | {"step": step})
    assert totals == {"steps": 7}


def test_refusals_and_latency_are_counted_by_reason_and_method(host):
    before = scrape(host)
    with Peer(host, quota=MIB) as small, Peer(host) as large:
        small.lease(MIB)
        with refused("RESOURCE_EXHAUSTED", "quota"):
            small.lease(MIB)
        with refused("RESOURCE_EXHAUSTED", "capacity"):
            large.lease(64 * MIB)
        with refused("UNAUTHENTICATED"):
            host.stub.Alloc(pb.AllocRequest(token="?"))
    gained = scrape(host) - before
    reasons = {key[1]: n for key, n in gained.items() if key[0] == "refusals_total"}
    assert reasons == {"quota": 1, "capacity": 1, "token": 1}
    assert gained["rpc_duration_seconds_count", "LeaseSegment"] == 3
    assert gained["rpc_duration_seconds_bucket", "+Inf", "LeaseSegment"] == 3
    assert gained["rpc_duration_seconds_sum", "LeaseSegment"] > 0
    assert gained["rpc_errors_total", "LeaseSegment"] == 2


def test_grpc_gives_the_same_figures(host):
    def own(figures):
        kept = (key for key in figures if "GetStatus" not in key and "process" not in key[0])
        return {key: figures[key] for key in kept}

    with Peer(host, "rpc") as job:
        job.Alloc(sizes=[KIB])
        assert own(parse(Metrics(host.status).render().decode())) == own(scrape(host))


def test_clients_add_no_series(host):
    def use(name):
        with Peer(host, name=name) as job:
            job.publish(name)
            with refused("UNIMPLEMENTED"):
                host.channel.unary_unary(f"/arena.v1.ArenaService/{name}")(b"")
            return set(scrape(host))

    assert use("first") == use("second")


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/healthz", 200),
        ("HEAD", "/metrics?x=1", 200),
        ("GET", "/", 404),
        ("GET", "/metrics/more", 404),
        ("POST", "/metrics", 405),
    ],
)
def test_the_listener_has_two_pages(host, method, path, status):
    assert get(host, path, method)[0] == status


def test_the_listener_does_not_speak_grpc(host):
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(host.status().metrics_address, options) as channel:
        stub = arena_pb2_grpc.ArenaServiceStub(channel)
        with refused("UNAVAILABLE"):
            stub.GetStatus(pb.GetStatusRequest(), timeout=PATIENCE)


def test_stalled_and_garbled_peers_delay_nobody(host):
    rng, before = random.Random(0), footprint(host)
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            peer = stack.enter_context(dial(host))
            garbage = rng.randbytes(rng.choice([10, 20_000])) + rng.choice([b"", b"\r\n\r\n"])
            with contextlib.suppress(ConnectionError):
                peer.sendall(rng.choice([b"", b"GET /metr", b"GET /metrics HTTP/1.1\r\n", garbage]))
        assert get(host, "/healthz") == (200, "serving\n")
        assert scrape(host)["serving",] == 1
        assert footprint(host)["descriptors"] <= before["descriptors"] + 70
    await_return_to(before, host)


@pytest.mark.parametrize(
    ("head", "status", "body"),
    [
        (b"GET /healthz HTTP/1.0", b"200 OK", b"serving\n"),
        (b"HEAD /healthz HTTP/1.1\r\nHost: x", b"200 OK", b""),
        (b"GET /healthz HTTP/1.1", b"200 OK", b"serving\n"),
        (b"hello", b"400 Bad Request", b"this port speaks HTTP/1.1\n"),
    ],
)
def test_a_request_typed_by_hand_is_answered_and_closed(host, head, status, body):
    with dial(host) as peer:
        peer.sendall(head + b"\r\n\r\n")
        answer = peer.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 " + status)
    assert answer.partition(b"\r\n\r\n")[2] == body
