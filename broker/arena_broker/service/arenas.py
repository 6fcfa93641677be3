"""Calls about arenas of either mode."""

from __future__ import annotations

from arena_broker import wire
from arena_broker.errors import check_count
from arena_broker.registry import Registry
from arena_core.errors import ArenaError
from arena_core.sizes import parse_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits


class ArenaCalls:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._ledger = registry.ledger
        self._tasks = registry.tasks
        self._device = registry.terms.device

    async def OpenArena(self, request: pb.OpenArenaRequest) -> pb.OpenArenaResponse:
        # An arena with a link needs no undoing: it ends with the link.
        undo = None if request.ticket else self._registry.close
        client = await self._tasks.finish(self._registry.open(request), undo)
        config = self._registry.terms.config
        return pb.OpenArenaResponse(
            token=client.token,
            name=client.name,
            device=wire.device_info(self._device),
            handles=wire.HANDLE_KINDS[client.handles],
            quota=client.account.quota,
            poison=wire.poison(client.policy),
            debug=client.policy.debug,
            quarantine_bytes=client.policy.quarantine_bytes,
            ttl_seconds=0 if client.link else config.ttl,
            trim_wait_seconds=config.trim_wait,
        )

    async def CloseArena(self, request: pb.CloseArenaRequest) -> pb.CloseArenaResponse:
        client = self._registry.find(request.token, even_closed=True)
        check_count(len(request.keep_segment_ids), limits.BATCH, "segments in one call")
        await self._tasks.finish(self._registry.close(client, request.keep_segment_ids))
        return pb.CloseArenaResponse()

    async def GetStats(self, request: pb.GetStatsRequest) -> pb.GetStatsResponse:
        client = self._registry.find(request.token)
        if client.hosted:
            await client.hosted.call(request.deferred, lambda: None, quick=True)
        return pb.GetStatsResponse(stats=client.stats())

    async def LeaseSegment(self, request: pb.LeaseSegmentRequest) -> pb.LeaseSegmentResponse:
        client = self._registry.find(request.token)
        self._registry.require_device()
        if client.hosted:
            raise ArenaError("LeaseSegment is for an arena in lease mode")
        if request.private and self._device.ordinal is not None:
            raise ValueError("private pages exist on the host device only")
        if not request.least:
            raise ValueError("a segment cannot be empty")
        least, wanted = parse_size(request.least), parse_size(request.wanted)
        kind = "private" if request.private else client.handles
        grant = await self._tasks.finish(
            self._ledger.grant(client.account, least, wanted, kind, wait=request.wait),
            undo=lambda grant: self._registry.take_back(client, grant),
        )
        return pb.LeaseSegmentResponse(segment=wire.segment(grant.segment))

    async def ReturnSegments(self, request: pb.ReturnSegmentsRequest) -> pb.ReturnSegmentsResponse:
        client = self._registry.find(request.token, even_closed=True)
        if request.HasField("all_except"):
            if request.segment_ids:
                raise ValueError("give segment_ids or all_except, not both")
            work = self._registry.keep_only(client, request.all_except.segment_ids)
        else:
            work = self._registry.give_back(client, request.segment_ids)
        await self._tasks.finish(work)
        return pb.ReturnSegmentsResponse()
