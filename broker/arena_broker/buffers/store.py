"""Named buffers. Each version is one segment, which lives while its name or a reader holds it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from arena_broker import logs
from arena_broker.budget.accounts import Account, Grant
from arena_broker.budget.ledger import Ledger
from arena_broker.clients.client import Client
from arena_broker.errors import ForbiddenError, NotFoundError, check_count
from arena_core.errors import OutOfMemoryError
from arena_core.sizes import format_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits


@dataclass(frozen=True)
class Version:
    """One publication under a name. Its account holds the segment until it is replaced."""

    account: Account
    grant: Grant
    arrays: Sequence[pb.Array]
    uid: int


class Buffers:
    def __init__(self, ledger: Ledger, max_quota: int) -> None:
        self._ledger = ledger
        self._max_quota = max_quota
        self._named: dict[str, Version] = {}

    def __len__(self) -> int:
        return len(self._named)

    async def begin(self, client: Client, name: str, size: int) -> Grant:
        self._require_replaceable(client.require_link().uid, name)
        if size > (most := self._max_quota):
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

    async def commit(self, client: Client, request: pb.CommitPublishRequest) -> None:
        self._require_replaceable(uid := client.require_link().uid, request.name)
        grant = self._ledger.held_by(client.account, request.segment_id)
        if grant.published or not grant.segment or grant.leased:
            raise ValueError(f"segment {grant.id} is not one that BeginPublish returned")
        _check_arrays(request.arrays, grant.size)

        self._ledger.device.freeze(grant.segment)
        grant.published = True
        account = self._ledger.open(f"buffer {request.name!r}", 0)
        self._ledger.attach(account, grant)
        replaced = self._named.get(request.name)
        self._named[request.name] = Version(account, grant, request.arrays, uid)
        text = f"published {request.name!r}, {format_size(grant.size)}"
        client.log("published", text, buffer=request.name, nbytes=grant.size)
        await self._ledger.release(client.account, [grant.id])
        if replaced:
            await self._ledger.close(replaced.account)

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
            )
            for name, buffer in sorted(self._named.items())
        ]

    def _find(self, name: str) -> Version:
        if limits.check_name(name, "a buffer's name") not in self._named:
            raise NotFoundError(f"no buffer is published as {name!r}")
        return self._named[name]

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
