"""Calls about named buffers."""

from __future__ import annotations

from arena_broker import wire
from arena_broker.buffers import Buffers, uid_of
from arena_broker.registry import Registry
from arena_proto import arena_pb2 as pb


class BufferCalls:
    def __init__(self, registry: Registry, buffers: Buffers) -> None:
        self._registry = registry
        self._tasks = registry.tasks
        self._buffers = buffers

    async def BeginPublish(self, request: pb.BeginPublishRequest) -> pb.BeginPublishResponse:
        client = self._registry.find(request.token)
        self._registry.require_serving()
        grant = await self._tasks.finish(
            self._buffers.begin(client, request.name, request.size),
            undo=lambda grant: self._registry.take_back(client, grant),
        )
        return pb.BeginPublishResponse(segment=wire.segment(grant.segment))

    async def CommitPublish(self, request: pb.CommitPublishRequest) -> pb.CommitPublishResponse:
        client = self._registry.find(request.token)
        await self._tasks.finish(self._buffers.commit(client, request))
        return pb.CommitPublishResponse()

    async def Attach(self, request: pb.AttachRequest) -> pb.AttachResponse:
        buffer = self._buffers.attach(self._registry.find(request.token), request.name)
        return pb.AttachResponse(segment=wire.segment(buffer.grant.segment), arrays=buffer.arrays)

    async def Unpublish(self, request: pb.UnpublishRequest) -> pb.UnpublishResponse:
        if request.ticket:
            uid = self._registry.links.find(request.ticket).uid
        else:
            uid = uid_of(self._registry.find(request.token))
        await self._tasks.finish(self._buffers.remove(uid, request.name))
        return pb.UnpublishResponse()

    async def ListBuffers(self, request: pb.ListBuffersRequest) -> pb.ListBuffersResponse:
        return pb.ListBuffersResponse(buffers=self._buffers.listing())
