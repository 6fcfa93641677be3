"""A client in any language: nothing here uses more than gRPC and the generated stubs."""

import ctypes
import struct

import grpc
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from grpc_status import rpc_status

from arena_proto import arena_pb2 as pb
from tests.support.rig import MIB, POISON, bits, on_cuda, on_host

Code = grpc.StatusCode


class Client:
    def __init__(self, stub):
        self.stub = stub
        self.terms = stub.OpenArena(pb.OpenArenaRequest(poison=pb.POISON_NAN))
        self.token = self.terms.token

    def __call__(self, method, **fields):
        request = getattr(pb, f"{method}Request")(token=self.token, **fields)
        return getattr(self.stub, method)(request, timeout=60)

    def alloc(self, *sizes, **fields):
        return list(self("Alloc", sizes=sizes, **fields).block_ids)

    def write(self, block, data, **extent):
        first = pb.WriteRequest(token=self.token, target=pb.Extent(block_id=block, **extent))
        rest = [pb.WriteRequest(data=data[at : at + MIB]) for at in range(0, len(data), MIB)]
        return self.stub.Write(iter([first, *rest]), timeout=60).written

    def read(self, block, **extent):
        return b"".join(x.data for x in self("Read", source=pb.Extent(block_id=block, **extent)))

    def figures(self):
        stats = self("GetStats").stats
        stats.rpcs = 0
        return stats


@pytest.fixture
def client(broker):
    opened = Client(broker.stub)
    yield opened
    opened("CloseArena")


def failure(call, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **fields)
    detail = pb.ErrorDetail()
    assert rpc_status.from_call(caught.value).details[0].Unpack(detail)
    return caught.value.code(), detail


def test_open_allocate_write_reset_and_read(client):
    data = bytes(range(256)) * 20_000
    (weights,) = client.alloc(len(data))
    assert client.write(weights, data) == len(data)
    client("MarkStepBoundary")
    activations = client.alloc(8, 0, 4096)
    client.write(activations[0], b"stale!!!")
    reply = client("Reset")
    assert (reply.step, sorted(reply.effects.dead)) == (1, sorted(activations))
    assert client.read(weights) == data
    assert client.read(weights, offset=258, length=2) == b"\2\3"
    code, detail = failure(client.read, activations[0])
    assert (code, detail.kind) == (Code.FAILED_PRECONDITION, pb.ERROR_KIND_USE_AFTER_FREE)
    assert (detail.block.fate, detail.block.died_step) == ("reset", 0)
    assert client.read(*client.alloc(8)) == struct.pack("<2I", POISON, POISON)


def test_scopes_pins_fills_copies_and_batched_frees(client):
    scope = client("EnterScope", name="step", step=True).scope_id
    kept, pinned, scratch = client.alloc(6, 6, 6, scope_id=scope)
    client("Pin", block_id=pinned)
    client("Fill", target=pb.Extent(block_id=scratch), pattern=b"abc")
    client("Copy", target=pb.Extent(block_id=kept), source=pb.Extent(block_id=scratch))
    assert client("ExitScope", scope_id=scope, keep=[kept]).effects.dead == [scratch]
    assert client.read(kept) == b"abcabc"
    assert client("Free", block_ids=[kept, pinned, scratch]).effects.dead == [kept]
    assert client("Unpin", block_id=pinned).effects.dead == [pinned]
    stats = client.figures()
    assert (stats.live_bytes, stats.stale_frees, stats.step) == (0, 1, 1)


@on_cuda
def test_an_ipc_handle_and_offset_open_the_block(client, rig):
    _, block = client.alloc(1000, 4096)
    client.write(block, struct.pack("<f", 1.5) * 1024)
    reply = client("GetIpcHandle", block_id=block)
    assert (len(reply.ipc_handle), reply.offset) == (64, 1024)

    api = rig.device.driver.api
    handle = api.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), reply.ipc_handle, 64)
    lazy = api.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    base = int(rig.call("cuIpcOpenMemHandle", handle, lazy))
    try:
        assert rig.peek(base + reply.offset, 4096) == {bits(1.5)}
        rig.call("cuMemsetD32", base + reply.offset, bits(2), 1)
        rig.finish()
        assert client.read(block, length=8) == struct.pack("<2f", 2, 1.5)
        client("Reset")
        assert rig.peek(base + reply.offset, 4096) == {POISON}
    finally:
        rig.call("cuIpcCloseMemHandle", base)


def test_unknown_and_foreign_handles_and_bad_ranges_change_nothing(client, broker):
    stranger = Client(broker.stub)
    (foreign,) = stranger.alloc(4)
    foreign_scope = stranger("EnterScope").scope_id
    (block,) = client.alloc(4)
    client.write(block, b"mine")
    outer = client("EnterScope").scope_id
    client("EnterScope", parent_id=outer)
    before = client.figures()

    def code_of(call, *arguments, **fields):
        code, detail = failure(call, *arguments, **fields)
        assert (client.figures(), client.read(block)) == (before, b"mine")
        return code, pb.ErrorKind.Name(detail.kind).removeprefix("ERROR_KIND_")

    for unknown in (foreign, 0, 12345, (1 << 64) - 1):
        assert {
            code_of(client.read, unknown),
            code_of(client.write, unknown, b"oops"),
            code_of(client, "Pin", block_id=unknown),
            code_of(client, "Free", block_ids=[block, unknown]),
        } == {(Code.NOT_FOUND, "NOT_FOUND")}
    assert {
        code_of(client.read, block, offset=5),
        code_of(client.read, block, offset=(1 << 64) - 1, length=2),
        code_of(client.write, block, b"oops", offset=1, length=4),
        code_of(client.write, block, b"too long"),
        code_of(client, "Fill", target=pb.Extent(block_id=block), pattern=b"odd"),
        code_of(client, "Fill", target=pb.Extent(block_id=block), pattern=b""),
        code_of(client, "Unpin", block_id=block),
        code_of(client.alloc, 4, 1 << 63),
    } == {(Code.INVALID_ARGUMENT, "BAD_ARGUMENT")}
    assert {
        code_of(client, "ExitScope", scope_id=outer),
        code_of(client, "ExitScope", scope_id=foreign_scope),
        code_of(client.alloc, 4, scope_id=foreign_scope),
        code_of(client, "Reset", scope_id=outer),
    } == {(Code.FAILED_PRECONDITION, "SCOPE")}
    assert code_of(client, "EndCapture") == (Code.FAILED_PRECONDITION, "CAPTURE")
    stranger("CloseArena")
    assert code_of(stranger.read, foreign) == (Code.UNAUTHENTICATED, "UNKNOWN_ARENA")


def test_a_batch_that_does_not_fit_allocates_nothing(client):
    code, detail = failure(client.alloc, 256, 1 << 40)
    assert (code, detail.out_of_memory.requested) == (Code.RESOURCE_EXHAUSTED, 1 << 40)
    assert client.figures().live_blocks == 0


@on_host
def test_standard_health(broker):
    health = health_pb2_grpc.HealthStub(broker.channel)
    for service in ("", "arena.v1.ArenaService"):
        reply = health.Check(health_pb2.HealthCheckRequest(service=service), timeout=60)
        assert reply.status == reply.SERVING


@on_host
def test_standard_reflection(broker):
    ask = reflection_pb2.ServerReflectionRequest
    questions = [ask(list_services=""), ask(file_containing_symbol="arena.v1.ArenaService")]
    stub = reflection_pb2_grpc.ServerReflectionStub(broker.channel)
    listed, described = stub.ServerReflectionInfo(iter(questions), timeout=60)
    names = {each.name for each in listed.list_services_response.service}
    assert names >= {"arena.v1.ArenaService", "grpc.health.v1.Health"}
    file = described.file_descriptor_response.file_descriptor_proto[0]
    (service,) = descriptor_pb2.FileDescriptorProto.FromString(file).service
    assert {each.name for each in service.method} >= {"OpenArena", "Alloc", "Reset", "Read"}
