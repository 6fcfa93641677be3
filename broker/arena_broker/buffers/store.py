"""Named buffers. Each version is one segment, which lives while its name or a reader holds it."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from dataclasses import dataclass

from arena_broker import logs
from arena_broker.budget.accounts import Account, Grant
from arena_broker.budget.ledger import Ledger
from arena_broker.buffers.numbering import Numbering
from arena_broker.buffers.watches import Watches
from arena_broker.clients.client import Client
from arena_broker.errors import ForbiddenError, NotFoundError, check_count
from arena_core.errors import OutOfMemoryError, VersionError
from arena_core.sizes import format_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits, link_pb2


@dataclass(frozen=True)
class Version:
    """One publication under a name. Its account holds the segment until it is replaced."""

    account: Account
    grant: Grant
    arrays: Sequence[pb.Array]
    structure: str
    uid: int
    number: int


class Buffers:
    def __init__(self, ledger: Ledger, max_quota: int, numbering: Numbering) -> None:
        self._ledger = ledger
        self._max_quota = max_quota
        self._numbering = numbering
        self._watches = Watches()
        self._named: dict[str, Version] = {}

    def __len__(self) -> int:
        return len(self._named)

    async def begin(self, client: Client, request: pb.BeginPublishRequest) -> Grant:
        self._require_replaceable(client.require_link().uid, request.name)
        self._require_version(request)
        if (size := request.size) > (most := self._max_quota):
            error = OutOfMemoryError(
                f"a buffer of {format_size(size)} is more than the {format_size(most)} that this "
                "broker grants to one client",
                requested=size,
                limit=most,
                over_quota=most < self._ledger.capacity,
            )
            raise self._ledger.note_refusal(client.account, error)
        size, kind = max(size, 1), client.handles
        return await self._ledger.grant(client.account, size, size, kind, wait=True, draft=True)

    async def commit(self, client: Client, request: pb.CommitPublishRequest) -> int:
        """Make a draft the name's current version, and return its number."""
        self._require_replaceable(uid := client.require_link().uid, request.name)
        grant = self._ledger.held_by(client.account, request.segment_id)
        if grant.published or not grant.segment or grant.leased:
            raise ValueError(f"segment {grant.id} is not one that BeginPublish returned")
        _check_arrays(request.arrays, grant.size)
        self._require_version(request)

        self._ledger.device.freeze(grant.segment)
        grant.published = True
        account = self._ledger.open(f"buffer {request.name!r}", 0)
        self._ledger.attach(account, grant)
        replaced = self._named.get(request.name)
        number = self._numbering.advance(request.name, self._current(request.name))
        version = Version(account, grant, request.arrays, request.structure, uid, number)
        self._named[request.name] = version
        self._watches.wake(request.name, number)
        text = f"published {request.name!r}, {format_size(grant.size)}, as version {number}"
        client.log("published", text, buffer=request.name, nbytes=grant.size, version=number)
        await self._ledger.release(client.account, [grant.id])
        if replaced:
            await self._ledger.close(replaced.account)
        return number

    def watch(self, client: Client, request: link_pb2.Watch) -> socket.socket:
        name = limits.check_name(request.name, "a buffer's name")
        return self._watches.open(client, request, self._current(name))

    def attach(self, client: Client, name: str) -> Version:
        client.require_link()  # descriptors travel only over a link
        buffer = self._find(name)
        self._ledger.attach(client.account, buffer.grant)
        return buffer

    async def remove(self, uid: int, name: str) -> None:
        self._find(name)
        self._require_replaceable(uid, name)
        logs.info("unpublished", f"user {uid} removed buffer {name!r}", buffer=name, uid=uid)
        await self._ledger.close(self._named.pop(name).account)

    def listing(self) -> list[pb.ListBuffersResponse.Buffer]:
        return [
            pb.ListBuffersResponse.Buffer(
                name=name,
                nbytes=buffer.grant.size,
                arrays=len(buffer.arrays),
                uid=buffer.uid,
                readers=buffer.grant.holds - 1,
                version=buffer.number,
            )
            for name, buffer in sorted(self._named.items())
        ]

    def _find(self, name: str) -> Version:
        if limits.check_name(name, "a buffer's name") not in self._named:
            raise NotFoundError(f"no buffer is published as {name!r}")
        return self._named[name]

    def _current(self, name: str) -> int:
        return self._named[name].number if name in self._named else 0

    def _require_version(self, request: pb.BeginPublishRequest | pb.CommitPublishRequest) -> None:
        current = self._current(request.name)
        if request.HasField("if_version") and current != request.if_version:
            state = f"is at version {current}" if current else "is not published"
            raise VersionError(
                f"buffer {request.name!r} {state}, and if_version is {request.if_version}"
            )

    def _require_replaceable(self, uid: int, name: str) -> None:
        if not limits.check_name(name, "a buffer's name"):
            raise ValueError("a buffer's name must not be empty")
        existing = self._named.get(name)
        if not existing:
            check_count(len(self._named) + 1, limits.BUFFERS, "named buffers")
        elif uid not in (existing.uid, 0):
            raise ForbiddenError(f"buffer {name!r} belongs to user {existing.uid}")


def _check_arrays(arrays: Sequence[pb.Array], size: int) -> None:
    check_count(len(arrays), limits.ARRAYS, "arrays in one buffer")
    for array in arrays:
        limits.check_name(array.key, "an array's key")
        limits.check_name(array.dtype, "an array's dtype")
        check_count(len(array.shape), limits.DIMENSIONS, "dimensions")
        if array.offset + array.nbytes > size:
            raise ValueError(f"array {array.key!r} does not fit in its segment")
    if len({array.key for array in arrays}) < len(arrays):
        raise ValueError("two arrays have the same key")
