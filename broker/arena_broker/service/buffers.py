"""Calls about named buffers."""

from __future__ import annotations

from arena_broker import messages
from arena_broker.buffers.store import uid_of
from arena_broker.service.base import Calls, Context
from arena_proto import arena_pb2 as pb


class BufferCalls(Calls):
    async def BeginPublish(
        self, request: pb.BeginPublishRequest, _: Context
    ) -> pb.BeginPublishResponse:
        client = self.registry.find(request.token)
        self.registry.require_serving()
        grant = await self.registry.tasks.finish(
            self.buffers.begin(client, request.name, request.size),
            undo=lambda grant: self.registry.take_back(client, grant),
        )
        return pb.BeginPublishResponse(segment=messages.segment(grant.segment))

    async def CommitPublish(
        self, request: pb.CommitPublishRequest, _: Context
    ) -> pb.CommitPublishResponse:
        client = self.registry.find(request.token)
        await self.registry.tasks.finish(self.buffers.commit(client, request))
        return pb.CommitPublishResponse()

    async def Attach(self, request: pb.AttachRequest, _: Context) -> pb.AttachResponse:
        found = self.buffers.attach(self.registry.find(request.token), request.name)
        return pb.AttachResponse(segment=messages.segment(found.grant.segment), arrays=found.arrays)

    async def Unpublish(self, request: pb.UnpublishRequest, _: Context) -> pb.UnpublishResponse:
        if request.ticket:
            uid = self.registry.links.find(request.ticket).uid
        else:
            uid = uid_of(self.registry.find(request.token))
        await self.registry.tasks.finish(self.buffers.remove(uid, request.name))
        return pb.UnpublishResponse()

    async def ListBuffers(self, *_: object) -> pb.ListBuffersResponse:
        return pb.ListBuffersResponse(buffers=self.buffers.listing())
