"""The handlers for arenas of either mode, named buffers and the broker's status."""

from __future__ import annotations

import math
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

from arena_broker import messages
from arena_broker.budget.accounts import Grant
from arena_broker.buffers.store import Buffers
from arena_broker.clients.client import Client
from arena_broker.errors import check_count
from arena_broker.service.claims import ClaimCalls
from arena_broker.service.rpc import RpcCalls
from arena_broker.service.status import broker_status
from arena_core.errors import ArenaError
from arena_core.sizes import parse_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits

_REPLY_SECONDS = 1.0  # a refusal has to reach the client before its call's deadline


@dataclass(eq=False)
class Service(ClaimCalls, RpcCalls):
    """A handler reports a failure by raising. The interceptor turns that into a gRPC status."""

    buffers: Buffers
    metrics_address: str = ""

    def status(self) -> pb.GetStatusResponse:
        return broker_status(self.registry, len(self.buffers), self.metrics_address)

    async def GetStatus(self, *_: object) -> pb.GetStatusResponse:
        return self.status()

    async def OpenArena(self, request: pb.OpenArenaRequest, _: Any) -> pb.OpenArenaResponse:
        # If this call is cancelled, an arena with a link is closed when the link ends.
        undo = None if request.ticket else self.registry.close
        client = await self.registry.tasks.finish(self.registry.open(request), undo)
        client.open_watch = partial(self.buffers.watch, client)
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
            spill=pb.OpenArenaResponse.Spill(directory=str(config.spill_dir or "")),
        )

    async def CloseArena(self, request: pb.CloseArenaRequest, _: Any) -> pb.CloseArenaResponse:
        client = self.registry.find(request.token, even_closed=True)
        check_count(len(request.keep_segment_ids), limits.BATCH, "segments in one call")
        await self.registry.tasks.finish(self.registry.close(client, request.keep_segment_ids))
        return pb.CloseArenaResponse()

    async def GetStats(self, request: pb.GetStatsRequest, _: Any) -> pb.GetStatsResponse:
        client = self.registry.find(request.token)
        if client.rpc_arena:
            await client.rpc_arena.call(lambda: None, request)  # applies the deferred changes
        return pb.GetStatsResponse(stats=client.stats())

    async def LeaseSegment(
        self, request: pb.LeaseSegmentRequest, context: Any
    ) -> pb.LeaseSegmentResponse:
        client = self.registry.find(request.token)
        self.registry.require_device()
        if client.rpc_arena:
            raise ArenaError("LeaseSegment is for an arena in lease mode")
        if request.private and not (
            request.counted or self.registry.ledger.device.host_addressable
        ):
            raise ValueError("private pages exist on the host device only")
        if not request.least:
            raise ValueError("a segment cannot be empty")
        least, wanted = parse_size(request.least), parse_size(request.wanted)
        kind = "private" if request.private else client.handles
        patience = (context.time_remaining() or math.inf) - _REPLY_SECONDS
        granting = self.registry.ledger.grant(
            client.account, least, wanted, kind, request.wait, patience=patience
        )
        segment = await self._deliver(client, granting)
        left = self.registry.ledger.descriptors.segments_left if kind == "fd" else None
        return pb.LeaseSegmentResponse(segment=segment, segments_left=left)

    async def _deliver(self, client: Client, granting: Coroutine[Any, Any, Grant]) -> pb.Segment:
        """Wait for a segment. If the call is cancelled, the client never sees it, so release it."""

        async def take_back(grant: Grant) -> None:
            if grant in client.account.holds:
                await self.registry.give_back(client, [grant.id])

        return messages.segment((await self.registry.tasks.finish(granting, take_back)).segment)

    async def ReturnSegments(
        self, request: pb.ReturnSegmentsRequest, _: Any
    ) -> pb.ReturnSegmentsResponse:
        client = self.registry.find(request.token, even_closed=True)
        if (all_except := request.HasField("all_except")) and request.segment_ids:
            raise ValueError("give segment_ids or all_except, not both")
        ids = request.segment_ids or request.all_except.segment_ids
        await self.registry.tasks.finish(self.registry.give_back(client, ids, all_except))
        return pb.ReturnSegmentsResponse()

    async def BeginPublish(
        self, request: pb.BeginPublishRequest, _: Any
    ) -> pb.BeginPublishResponse:
        client = self.registry.find(request.token)
        self.registry.require_serving()
        granting = self.buffers.begin(client, request)
        return pb.BeginPublishResponse(segment=await self._deliver(client, granting), numbered=True)

    async def CommitPublish(
        self, request: pb.CommitPublishRequest, _: Any
    ) -> pb.CommitPublishResponse:
        client = self.registry.find(request.token)
        version = await self.registry.tasks.finish(self.buffers.commit(client, request))
        return pb.CommitPublishResponse(version=version)

    async def Attach(self, request: pb.AttachRequest, _: Any) -> pb.AttachResponse:
        found = self.buffers.attach(self.registry.find(request.token), request.name)
        return pb.AttachResponse(
            segment=messages.segment(found.grant.segment),
            arrays=found.arrays,
            version=found.number,
            structure=found.structure,
        )

    async def Unpublish(self, request: pb.UnpublishRequest, _: Any) -> pb.UnpublishResponse:
        links, ticket = self.registry.links, request.ticket
        link = links.find(ticket) if ticket else self.registry.find(request.token).require_link()
        await self.registry.tasks.finish(self.buffers.remove(link.uid, request.name))
        return pb.UnpublishResponse()

    async def ListBuffers(self, *_: object) -> pb.ListBuffersResponse:
        return pb.ListBuffersResponse(buffers=self.buffers.listing(), numbered=True)
