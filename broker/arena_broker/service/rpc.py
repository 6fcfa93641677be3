"""Calls on an arena in rpc mode.

A read or a write locks the arena for one chunk at a time, so a client that stalls in the middle
does not hold up the arena's other calls.
"""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from arena_broker.clients.registry import Registry
from arena_broker.rpc.arena import RpcArena
from arena_broker.rpc.operations import Operations
from arena_core.access import Extent
from arena_core.errors import ArenaError
from arena_proto import arena_pb2 as pb
from arena_proto import limits
from arena_proto.arena_pb2_grpc import ArenaServiceServicer

T = TypeVar("T")


def _handler(operation: Callable[..., Any], cost: float | Callable[..., int] = 0) -> Any:
    """Make the handler for an operation. ``cost`` is as for ``RpcArena.call``, or computes it."""

    async def handle(self: RpcCalls, request: Any, _: Any) -> Any:
        arena = self._arena(request.token)
        blocks = cost(arena.operations, request) if callable(cost) else cost
        return await arena.call(partial(operation, arena.operations, request), request, blocks)

    return handle


@dataclass(eq=False)
class RpcCalls(ArenaServiceServicer):
    registry: Registry

    Free = _handler(Operations.free, cost=lambda _, request: len(request.block_ids))
    Reset = _handler(Operations.reset, cost=Operations.reclaim_cost)
    MarkStepBoundary = _handler(Operations.mark_step_boundary)
    EnterScope = _handler(Operations.enter_scope)
    ExitScope = _handler(Operations.exit_scope, cost=Operations.reclaim_cost)
    Pin = _handler(Operations.pin)
    Unpin = _handler(Operations.unpin)
    Persist = _handler(Operations.persist)
    BeginCapture = _handler(Operations.begin_capture)
    EndCapture = _handler(Operations.end_capture)
    ReleaseCapture = _handler(Operations.release_capture)
    GetIpcHandle = _handler(Operations.get_ipc_handle)
    Reserve = _handler(Operations.reserve, cost=math.inf)
    Trim = _handler(Operations.trim, cost=math.inf)
    Check = _handler(Operations.check, cost=math.inf)
    Inspect = _handler(Operations.inspect, cost=math.inf)
    Fill = _handler(Operations.fill, cost=math.inf)
    Copy = _handler(Operations.copy, cost=math.inf)

    async def Alloc(self, request: pb.AllocRequest, _: Any) -> pb.AllocResponse:
        arena, response = self._arena(request.token), pb.AllocResponse()
        alloc = partial(arena.operations.alloc, request, response)
        if arena.can_stay_on_loop(request.deferred.ByteSize() + len(request.sizes)):
            arena.operations.apply(request.deferred)
            if alloc(grow=False):
                return response
            request.ClearField("deferred")
        abandoned = threading.Event()
        try:
            await arena.call(partial(alloc, grow=True, abandoned=abandoned), request, math.inf)
        except asyncio.CancelledError:
            abandoned.set()
            raise
        return response

    async def Read(self, request: pb.ReadRequest, _: Any) -> AsyncIterator[pb.ReadResponse]:
        block, offset, nbytes = await self._locate(request, request.source)
        for done in range(0, nbytes, limits.CHUNK_BYTES):
            chunk = Extent(block, offset + done, min(limits.CHUNK_BYTES, nbytes - done))
            yield await self._move(request.token, Operations.read, chunk)

    async def Write(self, requests: AsyncIterator[pb.WriteRequest], _: Any) -> pb.WriteResponse:
        first, written = None, 0
        async for request in requests:
            if not first:
                first, target = request, await self._locate(request, request.target)
            data = request.data
            if written + len(data) > target.nbytes:
                raise ValueError(f"more than the target's {target.nbytes} bytes were sent")
            chunk = Extent(target.block, target.offset + written, len(data))
            await self._move(first.token, Operations.write, chunk, data)
            written += len(data)
        if not first:
            raise ValueError("a write needs at least one message")
        if first.target.HasField("length") and written < target.nbytes:
            raise ValueError(f"only {written} of the target's {target.nbytes} bytes were sent")
        return pb.WriteResponse(written=written)

    async def _locate(self, request: pb.ReadRequest | pb.WriteRequest, given: pb.Extent) -> Extent:
        arena = self._arena(request.token)
        return await arena.call(partial(arena.operations.extent, given), request)

    async def _move(self, token: str, operation: Callable[..., T], *chunk: object) -> T:
        arena = self._arena(token, counted=False)
        # On the host a chunk is one memcpy, which costs less than gRPC's own handling of it.
        cost = 0 if arena.engine.device.host_addressable else math.inf
        return await arena.call(partial(operation, arena.operations, *chunk), cost=cost)

    def _arena(self, token: str, *, counted: bool = True) -> RpcArena:
        if arena := self.registry.find(token, counted=counted).rpc_arena:
            return arena
        raise ArenaError("this call is for an arena in rpc mode; a leased one does it locally")
