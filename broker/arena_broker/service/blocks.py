"""Calls about the lifetimes and the memory of an rpc arena."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from arena_broker import wire
from arena_broker.hosted import HostedArena
from arena_broker.registry import Registry
from arena_core.errors import ArenaError
from arena_core.sizes import parse_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits

T = TypeVar("T")


class Request(Protocol):
    token: str

    @property
    def deferred(self) -> pb.Deferred: ...


class HostedCalls:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def _arena(self, token: str, *, counted: bool = True) -> HostedArena:
        if hosted := self._registry.find(token, counted=counted).hosted:
            return hosted
        raise ArenaError("this call is for an arena in rpc mode; a leased one does it locally")

    async def _do(
        self, request: Request, work: Callable[[HostedArena], T], *, quick: bool = True
    ) -> T:
        arena = self._arena(request.token)
        return await arena.call(request.deferred, lambda: work(arena), quick=quick)


class BlockCalls(HostedCalls):
    async def _reclaim(self, request: Request, work: Callable[[HostedArena], T]) -> T:
        arena = self._arena(request.token)
        return await arena.call(request.deferred, lambda: work(arena), quick=arena.few_blocks)

    async def Alloc(self, request: pb.AllocRequest) -> pb.AllocResponse:
        arena, response = self._arena(request.token), pb.AllocResponse()
        deferred = request.deferred
        if arena.can_stay_on_loop(deferred, len(request.sizes)):
            arena.apply(deferred)
            if arena.alloc(request, response, grow=False):
                return response
            deferred = pb.Deferred()
        abandoned = threading.Event()
        work = partial(arena.alloc, request, response, grow=True, abandoned=abandoned)
        try:
            await arena.call(deferred, work)
        except asyncio.CancelledError:
            abandoned.set()
            raise
        return response

    async def Free(self, request: pb.FreeRequest) -> pb.FreeResponse:
        arena, blocks = self._arena(request.token), request.block_ids
        quick = arena.can_stay_on_loop(request.deferred, len(blocks))
        work = partial(arena.free, blocks, request.site)
        return pb.FreeResponse(effects=await arena.call(request.deferred, work, quick=quick))

    async def Reset(self, request: pb.ResetRequest) -> pb.ResetResponse:
        def reset(arena: HostedArena) -> pb.ResetResponse:
            arena.require_outside(request.scope_id, "reset()")
            effects = arena.effects(arena.heap.reset(request.site, True))
            return pb.ResetResponse(effects=effects, step=arena.step)

        return await self._reclaim(request, reset)

    async def MarkStepBoundary(
        self, request: pb.MarkStepBoundaryRequest
    ) -> pb.MarkStepBoundaryResponse:
        def mark(arena: HostedArena) -> pb.MarkStepBoundaryResponse:
            arena.require_outside(request.scope_id, "mark_step_boundary()")
            arena.heap.mark_step_boundary()
            return pb.MarkStepBoundaryResponse(effects=arena.effects())

        return await self._do(request, mark)

    async def EnterScope(self, request: pb.EnterScopeRequest) -> pb.EnterScopeResponse:
        scope = await self._do(request, lambda arena: arena.enter_scope(request))
        return pb.EnterScopeResponse(scope_id=scope)

    async def ExitScope(self, request: pb.ExitScopeRequest) -> pb.ExitScopeResponse:
        def leave(arena: HostedArena) -> pb.ExitScopeResponse:
            effects = arena.exit_scope(request)
            return pb.ExitScopeResponse(effects=effects, step=arena.step)

        return await self._reclaim(request, leave)

    async def Pin(self, request: pb.PinRequest) -> pb.PinResponse:
        await self._do(request, lambda arena: arena.heap.pin(arena.live(request.block_id).id))
        return pb.PinResponse()

    async def Unpin(self, request: pb.UnpinRequest) -> pb.UnpinResponse:
        effects = await self._do(request, lambda arena: arena.unpin(request.block_id, request.site))
        return pb.UnpinResponse(effects=effects)

    async def Persist(self, request: pb.PersistRequest) -> pb.PersistResponse:
        await self._do(request, lambda arena: arena.heap.persist(arena.live(request.block_id).id))
        return pb.PersistResponse()

    async def BeginCapture(self, request: pb.BeginCaptureRequest) -> pb.BeginCaptureResponse:
        capture = await self._do(request, HostedArena.begin_capture)
        return pb.BeginCaptureResponse(capture_id=capture)

    async def EndCapture(self, request: pb.EndCaptureRequest) -> pb.EndCaptureResponse:
        def end(arena: HostedArena) -> pb.EndCaptureResponse:
            arena.heap.end_capture()
            arena.heap.collect()
            return pb.EndCaptureResponse(skipped_fills=sum(arena.heap.take_skipped()))

        return await self._do(request, end)

    async def ReleaseCapture(self, request: pb.ReleaseCaptureRequest) -> pb.ReleaseCaptureResponse:
        await self._do(request, lambda arena: arena.release_capture(request.capture_id))
        return pb.ReleaseCaptureResponse()

    async def Reserve(self, request: pb.ReserveRequest) -> pb.ReserveResponse:
        def reserve(arena: HostedArena) -> pb.ReserveResponse:
            arena.engine.reserve(parse_size(request.size), collect_garbage=False)
            return pb.ReserveResponse(effects=arena.effects())

        return await self._do(request, reserve, quick=False)

    async def Trim(self, request: pb.TrimRequest) -> pb.TrimResponse:
        def trim(arena: HostedArena) -> pb.TrimResponse:
            trimmed = arena.engine.trim(request.enough, spare_reserved=request.spare_reserved)
            return pb.TrimResponse(trimmed_bytes=trimmed, effects=arena.effects())

        return await self._do(request, trim, quick=False)

    async def GetIpcHandle(self, request: pb.GetIpcHandleRequest) -> pb.GetIpcHandleResponse:
        arena = self._arena(request.token)

        def export() -> pb.GetIpcHandleResponse:
            block = arena.live(request.block_id)
            mapping = arena.engine.supply.space.at(block.address)
            if not mapping:
                raise ValueError("an empty block has no memory to open")
            segment = arena.source.in_use[mapping.segment_id]
            if not segment.ipc_handle:
                raise ArenaError("this arena's segments are shared by descriptor, not IPC handle")
            arena.source.exposed.add(segment.id)
            return pb.GetIpcHandleResponse(
                ipc_handle=segment.ipc_handle,
                offset=block.address - mapping.address,
                segment_id=segment.id,
            )

        return await arena.call(pb.Deferred(), export, quick=True)

    async def Check(self, request: pb.CheckRequest) -> pb.CheckResponse:
        def check(arena: HostedArena) -> pb.CheckResponse:
            arena.engine.check(request.site)
            return pb.CheckResponse(effects=arena.effects())

        return await self._do(request, check, quick=False)

    async def Inspect(self, request: pb.InspectRequest) -> pb.InspectResponse:
        def inspect(arena: HostedArena) -> pb.InspectResponse:
            if request.reset_peaks:
                arena.heap.reset_peaks()
            blocks = arena.heap.live_blocks() if request.live_blocks else []
            if request.HasField("address"):
                blocks = arena.heap.blocks_at(request.address)
            return pb.InspectResponse(
                blocks=map(wire.block, blocks[: limits.BATCH]),
                leaks=[pb.Leak(**leak._asdict()) for leak in arena.heap.leaks()],
                effects=arena.effects(),
            )

        return await self._do(request, inspect, quick=False)
