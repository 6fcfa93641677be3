"""Seeded fuzzing of every RPC, the link and the counters page.

For a longer run: FUZZ_SEED=7 FUZZ_SCALE=20 pytest tests/unit/broker/test_fuzz.py --timeout=0
"""

import contextlib
import os
import random
import socket
from collections import Counter, defaultdict, deque

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field

from arena_broker.messages import SERVICE
from arena_proto import arena_pb2 as pb
from arena_proto import link_pb2
from tests.support.brokers import Broker
from tests.support.peers import KIB, MIB, PATIENCE, Link, Peer, await_return_to, footprint

SEED = int(os.environ.get("FUZZ_SEED", "0"))
SCALE = int(os.environ.get("FUZZ_SCALE", "1"))

CAPACITY = 48 * MIB
EDGES = [0, 1, 255, 256, 257, 2**16, 2**31, 2**32 - 1, 2**32, 2**47, 2**63 - 1, 2**63, 2**64 - 1]
TEXTS = ["", "w", "w", "v", "float32", "é" * 127, "%" * 255, "x" * 256, "a\nb", "\0", "{%s}"]
FAULTS = {grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN, grpc.StatusCode.DEADLINE_EXCEEDED}
SIZES = {"sizes", "size", "least", "wanted", "quota", "quarantine_bytes", "enough"}
RPC_CALLS = ["Alloc"] * 4 + ["EnterScope", "ExitScope", "EndCapture", "Fill", "Copy", "Write"]
LEASE_CALLS = ["LeaseSegment", "ReturnSegments", "BeginPublish", "CommitPublish", "Attach"]


def pool_of(field):
    """Name the kind of id that a field holds, so that ids from replies can be sent back."""
    name = f"{field.containing_type.name}.{field.name}".lower()
    if field.name in ("keep", "viewed", "unviewed") or "block_id" in name:
        return "block"
    if "segment_id" in name or name == "segment.id":
        return "segment"
    return {"scope_id": "scope", "parent_id": "scope", "capture_id": "capture"}.get(field.name)


def repeated(field):
    return (
        field.is_repeated if hasattr(field, "is_repeated") else field.label == Field.LABEL_REPEATED
    )


class Fuzzer:
    def __init__(self, broker, rng):
        self.broker, self.rng = broker, rng
        self.peers, self.links = [], []
        self.pools = defaultdict(lambda: deque(maxlen=6))  # by token and kind of id
        self.pending = deque()
        self.succeeded = Counter()
        self.wild = False

    def plausible(self, field, token):
        """Return what a real client might send, so that calls get past the checks at the door."""
        if known := self.pools[token, pool_of(field)]:
            return known[-1] if self.rng.random() < 0.7 else self.rng.choice(known)
        if field.name in SIZES:
            return self.rng.choice([256, 256, 256, MIB])
        usual = {"token": token, "name": "w", "pattern": b"ab", "data": b"abcd", "length": 4}
        if field.name in usual:
            return usual[field.name]
        return 0 if field.type in (Field.TYPE_UINT64, Field.TYPE_ENUM) else self.value(field, token)

    def value(self, field, token):
        rng = self.rng
        if field.name == "token":
            return token if rng.random() < 0.97 else rng.choice(["", "?" * 40, "?" * 5000])
        if field.name == "ticket" and rng.random() < 0.8:
            self.links.append(Link(self.broker))
            return self.links[-1].ticket
        if field.type == Field.TYPE_STRING:
            return rng.choice(TEXTS)
        if field.type == Field.TYPE_BYTES:
            return rng.randbytes(rng.choice([0, 1, 1, 2, 3, 4, 8, 64, 65, 256]))
        if field.type == Field.TYPE_BOOL:
            return rng.random() < 0.5
        if field.type == Field.TYPE_ENUM:
            return rng.choice([*field.enum_type.values_by_number, 99, -1])
        if (known := self.pools[token, pool_of(field)]) and rng.random() < 0.92:
            number = rng.choice([known[-1], rng.choice(known)])
        elif rng.random() < 0.15:
            number = rng.choice([*EDGES, rng.getrandbits(64)])
        elif field.name in SIZES:
            number = rng.choice([0, 256, 256, 256, 1000, 64 * KIB, MIB, 3 * MIB, 20 * MIB])
        else:
            number = rng.choice([0, 0, 0, 4, 128, 256])
        return number % 2**32 if field.type == Field.TYPE_UINT32 else number

    def fill(self, message, token):
        value = self.value if self.wild else self.plausible
        for field in message.DESCRIPTOR.fields:
            rare = field.name in ("deferred", "resume", "all_except", "length", "arrays", "keep")
            if field.name != "token" and self.rng.random() < (0.75 if rare else 0.1 * self.wild):
                continue
            slot = getattr(message, field.name)
            for _ in range(self.rng.choice([1, 1, 2, 5]) if repeated(field) and self.wild else 1):
                if field.message_type:
                    self.fill(slot.add() if repeated(field) else slot, token)
                elif repeated(field):
                    slot.append(value(field, token))
                else:
                    setattr(message, field.name, value(field, token))
        return message

    def learn(self, reply, token):
        for field, value in reply.ListFields():
            if field.containing_type.name == "GetStatusResponse":
                return
            for each in value if repeated(field) else [value]:
                if field.message_type:
                    self.learn(each, token)
                elif pool := pool_of(field):
                    self.pools[token, pool].append(each)

    def turn_over(self):
        """Replace an arena, with its calls still in flight."""
        if len(self.peers) >= 4:
            self.peers.pop(self.rng.randrange(4)).close()
        for buffer in self.broker.stub.ListBuffers(pb.ListBuffersRequest()).buffers:
            if buffer.nbytes > 2 * MIB:  # or they would soon be all that the budget holds
                self.links.append(link := Link(self.broker))
                request = pb.UnpublishRequest(name=buffer.name, ticket=link.ticket)
                self.pending.append(
                    ("Unpublish", request, "", self.broker.stub.Unpublish.future(request))
                )
        while len(self.links) > 2:
            self.links.pop(0).close()
        mode = self.rng.choice(["lease", "rpc", "rpc", "rpc"])
        options = self.rng.choice([{}, {}, {"poison": pb.POISON_WIDE}, {"debug": True}])
        linked = mode == "lease" or self.rng.random() < 0.7
        self.peers.append(Peer(self.broker, mode, linked=linked, quota=16 * MIB, **options))
        peer = self.peers[-1]
        peer.mode = mode
        if mode == "rpc":
            with contextlib.suppress(grpc.RpcError):  # the budget may be spent
                self.learn(peer.Alloc(sizes=[256, 256], persistent=True), peer.token)

    def call(self):
        rng = self.rng
        peer, self.wild = rng.choice(self.peers), rng.random() < 0.5
        names = [method.name for method in SERVICE.methods]
        names += (LEASE_CALLS * 12) if peer.mode == "lease" else RPC_CALLS * 2
        name = rng.choice(names)
        if name == "CloseArena" and rng.random() < 0.8:
            return
        method, stub = SERVICE.methods_by_name[name], getattr(self.broker.stub, name)
        make = getattr(pb, method.input_type.name)
        request = self.fill(make(), peer.token)
        if name == "OpenArena" and request.HasField("resume"):
            request.resume.token = rng.choice([peer.token, rng.randbytes(20).hex()])
        if method.client_streaming:
            more = [self.fill(make(), peer.token) for _ in range(rng.choice([0, 0, 2]))]
            request = iter([request, *more] if rng.random() < 0.95 else [])
        call = (stub if method.server_streaming else stub.future)(request, timeout=PATIENCE)
        # An arena with no link whose token is never heard lasts until its time to live ends.
        if name != "OpenArena" and rng.random() < 0.05:
            call.cancel()
        else:
            self.pending.append((name, request, peer.token, call))
        self.settle(rng.choice([0, 0, 0, 2, 8]))

    def settle(self, leave):
        while len(self.pending) > leave:
            name, request, token, call = self.pending.popleft()
            try:
                for reply in call if name == "Read" else [call.result()]:
                    self.learn(reply, token)
                    if name == "OpenArena":
                        self.broker.stub.CloseArena(pb.CloseArenaRequest(token=reply.token))
                self.succeeded[name] += 1
            except grpc.RpcError as error:
                gone = name == "OpenArena" and error.code() == grpc.StatusCode.UNAUTHENTICATED
                assert error.code() not in FAULTS, f"{name}({request}): {error.details()}"
                assert gone or error.trailing_metadata(), f"{name}: {error}"

    def close(self):
        self.settle(0)
        for each in (*self.peers, *self.links):
            each.close()


@contextlib.contextmanager
def unharmed(broker):
    """Keep a bystander's data through the block, and see the broker end as it began."""
    with Peer(broker, "rpc", debug=True) as bystander:
        (block,) = bystander.Alloc(sizes=[KIB]).block_ids
        bystander.Fill(target={"block_id": block}, pattern=b"mine")
        before = footprint(broker)
        yield
        assert b"".join(r.data for r in bystander.Read(source={"block_id": block})) == b"mine" * 256
        with Peer(broker) as janitor:
            for buffer in broker.stub.ListBuffers(pb.ListBuffersRequest()).buffers:
                janitor.Unpublish(name=buffer.name)
        await_return_to(before, broker)
    assert "Traceback" not in broker.log, broker.log[broker.log.index("Traceback") - 300 :][:3000]


def test_every_rpc(backend, cuda_env):
    device = [] if backend == "host" else ["--device=0", f"--handles={backend[5:]}"]
    with Broker(f"--capacity={CAPACITY}", "--trim-wait=0.01", *device, env=cuda_env) as broker:
        fuzzer = Fuzzer(broker, random.Random(f"{SEED}{backend}"))
        with unharmed(broker), contextlib.closing(fuzzer):
            for number in range(2000 * SCALE):
                if number < 4 or number % 60 == 0:
                    fuzzer.turn_over()
                fuzzer.call()
    # A fuzzer whose calls are all refused at the door would show nothing.
    never = {method.name for method in SERVICE.methods} - set(fuzzer.succeeded)
    assert len(never - {"GetIpcHandle"}) <= 3, never


@pytest.mark.parametrize("method", list(SERVICE.methods), ids=lambda method: method.name)
def test_bytes_that_are_no_message(host, method):
    rng = random.Random(f"{SEED}{method.name}")
    call = host.channel.stream_stream(f"/{SERVICE.full_name}/{method.name}")
    for packet in [b"\xff", *(rng.randbytes(rng.randrange(1, 40)) for _ in range(5 * SCALE))]:
        try:
            replies = list(call(iter([packet]), timeout=PATIENCE))
        except grpc.RpcError as error:
            assert error.code() not in FAULTS, (packet, error)
        else:
            assert packet != b"\xff"
            if method.name == "OpenArena":
                token = pb.OpenArenaResponse.FromString(replies[0]).token
                host.stub.CloseArena(pb.CloseArenaRequest(token=token))


def test_the_link(host):
    rng = random.Random(SEED)
    with unharmed(host), open(os.devnull) as null:
        for _ in range(60 * SCALE):
            peer = Peer(host) if rng.random() < 0.7 else None
            link = peer.link if peer else Link(host)
            ids = [peer.lease(KIB).id, *EDGES] if peer else EDGES
            packets = [
                rng.randbytes(rng.choice([1, 2, 9, 4096, 4097, 60_000])),
                link_pb2.Fetch(files=True).SerializeToString(),
                link_pb2.Fetch(files=False).SerializeToString(),
                link_pb2.Fetch(segment_id=ids[0]).SerializeToString(),
                link_pb2.Fetch(segment_id=rng.choice(ids)).SerializeToString(),
                link_pb2.Fetch(
                    watch={
                        "name": rng.choice(["w", "", "\x1b", "x" * 999]),
                        "newer_than": rng.choice(EDGES),
                    }
                ).SerializeToString(),
            ]
            reads = rng.random() < 0.8
            # The broker may hang up on a peer that asks without reading the answers.
            with contextlib.closing(link), contextlib.suppress(ConnectionError):
                for _ in range(10 if reads else 600):
                    fds = [null.fileno()] * rng.choice([0, 0, 0, 1, 200 if reads else 2])
                    socket.send_fds(link.socket, [rng.choice(packets)], fds)
                    if reads:
                        assert link.socket.recv(1 << 16)
                link.socket.shutdown(rng.choice([socket.SHUT_RD, socket.SHUT_WR]))
                link.socket.send(b"")


def test_garbage_on_the_grpc_socket(host):
    rng = random.Random(SEED)
    with unharmed(host):
        for _ in range(40 * SCALE):
            with socket.socket(socket.AF_UNIX) as peer, contextlib.suppress(ConnectionError):
                peer.connect(str(host.socket))
                preface = rng.choice([b"", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"])
                peer.sendall(preface + rng.randbytes(rng.randrange(3000)))


def test_the_counters_page(host):
    rng = random.Random(SEED)
    with unharmed(host), Peer(host) as liar:
        liar.fetch_files().lease(MIB)
        before = host.status().totals
        for _ in range(200 * SCALE):
            words = (rng.choice([*EDGES, rng.getrandbits(64)]) for _ in range(len(liar.page) // 8))
            liar.page[:] = b"".join(word.to_bytes(8, "little") for word in words)
            status = host.status()
            assert status.live_bytes <= status.reserved_bytes
            assert 0 <= status.fragmentation <= 1
            assert liar.GetStats().stats.reserved_bytes == MIB
            for field, count in before.ListFields():
                assert count <= getattr(status.totals, field.name) < 2**48
            before = status.totals
