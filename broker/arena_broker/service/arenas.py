"""Calls about arenas of either mode."""

from __future__ import annotations

from arena_broker import messages
from arena_broker.errors import check_count
from arena_broker.service.base import Calls, Context
from arena_core.errors import ArenaError
from arena_core.sizes import parse_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits


class ArenaCalls(Calls):
    async def OpenArena(self, request: pb.OpenArenaRequest, _: Context) -> pb.OpenArenaResponse:
        # If this call is cancelled, an arena with a link is closed when the link ends.
        undo = None if request.ticket else self.registry.close
        client = await self.registry.tasks.finish(self.registry.open(request), undo)
        config = self.registry.config
        return pb.OpenArenaResponse(
            token=client.token,
            name=client.name,
            device=messages.device_info(self.registry.ledger.device),
            handles=messages.HANDLE_KINDS[client.handles],
            quota=client.account.quota,
            poison=messages.POISONS[client.policy.word],
            debug=client.policy.debug,
            quarantine_bytes=client.policy.quarantine_bytes,
            ttl_seconds=0 if client.link else config.ttl,
            trim_wait_seconds=config.trim_wait,
        )

    async def CloseArena(self, request: pb.CloseArenaRequest, _: Context) -> pb.CloseArenaResponse:
        client = self.registry.find(request.token, even_closed=True)
        check_count(len(request.keep_segment_ids), limits.BATCH, "segments in one call")
        await self.registry.tasks.finish(self.registry.close(client, request.keep_segment_ids))
        return pb.CloseArenaResponse()

    async def GetStats(self, request: pb.GetStatsRequest, _: Context) -> pb.GetStatsResponse:
        client = self.registry.find(request.token)
        if client.rpc_arena:
            await client.rpc_arena.call(lambda: None, request)  # applies the deferred changes
        return pb.GetStatsResponse(stats=client.stats())

    async def LeaseSegment(
        self, request: pb.LeaseSegmentRequest, _: Context
    ) -> pb.LeaseSegmentResponse:
        client = self.registry.find(request.token)
        self.registry.require_device()
        if client.rpc_arena:
            raise ArenaError("LeaseSegment is for an arena in lease mode")
        if request.private and not self.registry.ledger.device.host_addressable:
            raise ValueError("private pages exist on the host device only")
        if not request.least:
            raise ValueError("a segment cannot be empty")
        least, wanted = parse_size(request.least), parse_size(request.wanted)
        kind = "private" if request.private else client.handles
        grant = await self.registry.tasks.finish(
            self.registry.ledger.grant(client.account, least, wanted, kind, wait=request.wait),
            undo=lambda grant: self.registry.take_back(client, grant),
        )
        return pb.LeaseSegmentResponse(segment=messages.segment(grant.segment))

    async def ReturnSegments(
        self, request: pb.ReturnSegmentsRequest, _: Context
    ) -> pb.ReturnSegmentsResponse:
        client = self.registry.find(request.token, even_closed=True)
        if request.HasField("all_except"):
            if request.segment_ids:
                raise ValueError("give segment_ids or all_except, not both")
            work = self.registry.keep_only(client, request.all_except.segment_ids)
        else:
            work = self.registry.give_back(client, request.segment_ids)
        await self.registry.tasks.finish(work)
        return pb.ReturnSegmentsResponse()
