"""The handlers for pauses and turns."""

from __future__ import annotations

from typing import Any

from arena_broker.clients.client import Client
from arena_broker.clients.registry import Registry
from arena_core.errors import ArenaError
from arena_core.sizes import parse_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits


class ClaimCalls:
    registry: Registry

    def _leased(self, token: str) -> Client:
        client = self.registry.find(token)
        if client.mode != pb.MODE_LEASE:
            raise ArenaError("pauses and turns are for an arena in lease mode")
        return client

    async def Claim(self, request: pb.ClaimRequest, _: Any) -> pb.ClaimResponse:
        client = self._leased(request.token)
        self.registry.require_device()
        return self.registry.claims.claim(client, request.room, request.wait)

    async def ReleaseClaim(
        self, request: pb.ReleaseClaimRequest, _: Any
    ) -> pb.ReleaseClaimResponse:
        self.registry.claims.release(self._leased(request.token))
        return pb.ReleaseClaimResponse()

    async def ReportSpill(self, request: pb.ReportSpillRequest, _: Any) -> pb.ReportSpillResponse:
        client = self._leased(request.token)
        self.registry.claims.report_spill(client, parse_size(request.nbytes), request.paused)
        return pb.ReportSpillResponse()

    async def AskToPause(self, request: pb.AskToPauseRequest, _: Any) -> pb.AskToPauseResponse:
        uid = self.registry.links.find(request.ticket).uid
        name = limits.check_name(request.name, "an arena's name")
        ids = self.registry.claims.ask_to_pause(uid, name, not request.resume)
        return pb.AskToPauseResponse(ids=ids)
