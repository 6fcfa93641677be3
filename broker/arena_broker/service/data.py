"""Calls that move an rpc arena's bytes.

A read or a write takes the arena's turn for one chunk at a time, so a client that stalls in the
middle holds nothing.
"""

from __future__ import annotations

import ctypes
from collections.abc import AsyncIterator
from functools import partial

from arena_broker.errors import check_count
from arena_broker.hosted import HostedArena
from arena_broker.service.blocks import HostedCalls
from arena_core.access import Extent
from arena_proto import arena_pb2 as pb
from arena_proto import chunks, limits


class DataCalls(HostedCalls):
    async def Fill(self, request: pb.FillRequest) -> pb.FillResponse:
        def fill(arena: HostedArena) -> None:
            check_count(len(request.pattern), limits.PATTERN_BYTES, "bytes of pattern")
            arena.engine.access.fill(arena.extent(request.target), request.pattern)

        await self._do(request, fill, quick=False)
        return pb.FillResponse()

    async def Copy(self, request: pb.CopyRequest) -> pb.CopyResponse:
        def copy(arena: HostedArena) -> None:
            arena.engine.access.copy(arena.extent(request.target), arena.extent(request.source))

        await self._do(request, copy, quick=False)
        return pb.CopyResponse()

    async def Read(self, request: pb.ReadRequest) -> AsyncIterator[bytes]:
        block, offset, nbytes = await self._do(request, lambda arena: arena.extent(request.source))
        for done in range(0, nbytes, limits.CHUNK_BYTES):
            chunk = Extent(block, offset + done, min(limits.CHUNK_BYTES, nbytes - done))
            arena = self._arena(request.token, counted=False)
            work = partial(_read, arena, chunk)
            yield await arena.call(pb.Deferred(), work, quick=_on_host(arena))

    async def Write(self, requests: AsyncIterator[pb.WriteRequest]) -> pb.WriteResponse:
        first, written = None, 0
        async for request in requests:
            if not first:
                first = request
                target = await self._do(first, partial(HostedArena.extent, given=first.target))
            data = request.data
            if written + len(data) > target.nbytes:
                raise ValueError(f"more than the target's {target.nbytes} bytes were sent")
            chunk = Extent(target.block, target.offset + written, len(data))
            arena = self._arena(first.token, counted=False)
            work = partial(_write, arena, chunk, data)
            await arena.call(pb.Deferred(), work, quick=_on_host(arena))
            written += len(data)
        if not first:
            raise ValueError("a write needs at least one message")
        if first.target.HasField("length") and written < target.nbytes:
            raise ValueError(f"only {written} of the target's {target.nbytes} bytes were sent")
        return pb.WriteResponse(written=written)


def _on_host(arena: HostedArena) -> bool:
    """There a chunk is one memcpy, which costs less than gRPC's own handling of it."""
    return arena.engine.device.ordinal is None


def _read(arena: HostedArena, chunk: Extent) -> bytes:
    arena.live(chunk.block)
    access = arena.engine.access
    if not _on_host(arena):
        return pb.ReadResponse(data=access.read_bytes(chunk)).SerializeToString()
    with access.held(chunk) as address:
        access.settle(chunk.block)
        return chunks.encode(address, chunk.nbytes)


def _write(arena: HostedArena, chunk: Extent, data: bytes) -> None:
    arena.live(chunk.block)
    arena.engine.access.write(chunk, ctypes.cast(data, ctypes.c_void_p).value or 0)  # type: ignore[arg-type]
