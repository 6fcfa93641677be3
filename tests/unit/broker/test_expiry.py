"""The time to live of an arena with no link, on a clock that the test moves."""

import asyncio
import contextlib
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from arena_broker.budget.descriptors import Descriptors
from arena_broker.budget.ledger import Ledger
from arena_broker.buffers.numbering import Numbering
from arena_broker.buffers.store import Buffers
from arena_broker.clients.link import Links
from arena_broker.clients.registry import Registry
from arena_broker.config import Config
from arena_broker.errors import UnknownArenaError, to_status
from arena_broker.service.servicer import Service
from arena_broker.telemetry.counters import Counters
from arena_core.devices import open_device
from arena_proto import arena_pb2 as pb
from arena_proto import limits, link_pb2
from tests.support.peers import KIB, MIB


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@contextlib.asynccontextmanager
async def handlers(clock, folder, device="host", handles="fd"):
    """A broker's handlers in this process, with a time to live of 2 s and one linked client."""
    device, loop = open_device(device), asyncio.get_running_loop()
    ledger = Ledger(
        device, 64 * MIB, Counters(), zero=True, trim_wait=0, descriptors=Descriptors(1 << 20)
    )
    listener, link = (socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(2))
    with listener, link:
        listener.bind(str(folder / "link"))
        listener.listen()
        link.connect(listener.getsockname())
        link.setblocking(False)
        links = Links(listener, 1, ledger.descriptors)
        registry = Registry(Config(ttl=2), ledger, links, folder, [handles], lambda: clock.now)
        service = Service(registry, Buffers(ledger, registry.max_quota, Numbering(None)))
        greeting = await loop.sock_recv(link, limits.PACKET_BYTES)
        service.ticket = link_pb2.Greeting.FromString(greeting).ticket
        yield service
        loop.remove_reader(listener)
        for client in list(registry.clients.values()):
            await registry.close(client)


@pytest.fixture
async def service(clock, folder):
    async with handlers(clock, folder) as service:
        yield service


async def test_an_arena_with_no_link_expires_unless_it_calls(service, clock):
    async def stats(arena):
        return await service.GetStats(pb.GetStatsRequest(token=arena.token), None)

    linked, busy, idle = [
        await service.OpenArena(pb.OpenArenaRequest(mode=pb.MODE_RPC, ticket=ticket), None)
        for ticket in (service.ticket, "", "")
    ]
    assert (idle.ttl_seconds, linked.ttl_seconds) == (2, 0)
    await service.Alloc(pb.AllocRequest(token=idle.token, sizes=[KIB]), None)

    clock.now = 2.0
    service.registry.sweep()
    assert [client.state for client in service.status().clients] == ["open"] * 3
    await stats(busy)

    clock.now = 2.1
    service.registry.sweep()
    with pytest.raises(UnknownArenaError, match="expired") as caught:
        await stats(idle)
    assert to_status(caught.value).code == grpc.StatusCode.UNAUTHENTICATED
    while service.status().reserved_bytes:  # the engine is closed on a thread
        await asyncio.sleep(0.001)
    assert await stats(busy) and await stats(linked)


def test_expiry_keeps_memory_that_may_be_open_by_ipc_handle(cuda_env, folder):
    command = [sys.executable, "-m", __name__, folder]  # the driver is chosen as a process starts
    subprocess.run(command, env=cuda_env, cwd=Path(__file__).parents[3], check=True, timeout=120)


async def expire_with_an_open_ipc_handle(folder):
    def held():
        return [(client.state, client.held_bytes) for client in service.status().clients]

    clock = SimpleNamespace(now=0.0)
    async with handlers(clock, folder, "0", "ipc") as service:
        token = (await service.OpenArena(pb.OpenArenaRequest(mode=pb.MODE_RPC), None)).token
        blocks = await service.Alloc(pb.AllocRequest(token=token, sizes=[2 * MIB] * 2), None)
        request = pb.GetIpcHandleRequest(token=token, block_id=blocks.block_ids[0])
        shown = (await service.GetIpcHandle(request, None)).segment_id
        assert held() == [("open", 4 * MIB)]
        clock.now = 2.1
        service.registry.sweep()
        while held() == [("closed", 4 * MIB)]:  # the engine is closed on a thread
            await asyncio.sleep(0.001)
        assert held() == [("closed", 2 * MIB)]
        await service.ReturnSegments(
            pb.ReturnSegmentsRequest(token=token, segment_ids=[shown]), None
        )
        assert held() == []


if __name__ == "__main__":
    asyncio.run(expire_with_an_open_ipc_handle(Path(sys.argv[1])))
