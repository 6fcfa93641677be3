"""Named buffers. Each version is one segment, which lives while its name or a reader holds it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from arena_broker.client import Client
from arena_broker.errors import ForbiddenError, NotFoundError, check_count
from arena_broker.ledger import Account, Grant, Ledger
from arena_broker.terms import Terms
from arena_core.errors import ArenaError, OutOfMemoryError
from arena_core.sizes import format_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits


@dataclass(frozen=True)
class Buffer:
    account: Account
    grant: Grant
    arrays: Sequence[pb.Array]
    uid: int


class Buffers:
    def __init__(self, ledger: Ledger, terms: Terms) -> None:
        self._ledger = ledger
        self._terms = terms
        self._named: dict[str, Buffer] = {}

    async def begin(self, client: Client, name: str, size: int) -> Grant:
        self._require_replaceable(client, name)
        if size > (most := self._terms.max_quota):
            raise OutOfMemoryError(
                f"a buffer of {format_size(size)} is more than the {format_size(most)} that this "
                "broker grants to one client",
                requested=size,
                limit=most,
            )
        size = max(size, 1)
        return await self._ledger.grant(
            client.account, size, size, client.handles, wait=True, draft=True
        )

    async def commit(self, client: Client, request: pb.CommitPublishRequest) -> None:
        uid = self._require_replaceable(client, request.name)
        grant = self._ledger.held_by(client.account, request.segment_id)
        if grant.published or not grant.segment or grant not in client.account.attached:
            raise ValueError(f"segment {grant.id} is not one that BeginPublish returned")
        check_count(len(request.arrays), limits.ARRAYS, "arrays in one buffer")
        for array in request.arrays:
            limits.check_name(array.key, "an array's key")
            if array.offset + array.nbytes > grant.size:
                raise ValueError(f"array {array.key!r} does not fit in its segment")

        self._terms.device.freeze(grant.segment)
        grant.published = True
        account = Account(f"buffer {request.name!r}", 0)
        self._ledger.accounts.add(account)
        self._ledger.attach(account, grant)
        replaced = self._named.get(request.name)
        self._named[request.name] = Buffer(account, grant, request.arrays, uid)
        await self._ledger.release(client.account, [grant.id])
        if replaced:
            await self._ledger.close(replaced.account)

    def attach(self, client: Client, name: str) -> Buffer:
        _uid_of(client)
        buffer = self._find(name)
        self._ledger.attach(client.account, buffer.grant)
        return buffer

    async def remove(self, client: Client, name: str) -> None:
        self._find(name)
        self._require_replaceable(client, name)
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

    def _find(self, name: str) -> Buffer:
        if limits.check_name(name, "a buffer's name") not in self._named:
            raise NotFoundError(f"no buffer is published as {name!r}")
        return self._named[name]

    def _require_replaceable(self, client: Client, name: str) -> int:
        uid = _uid_of(client)
        if not limits.check_name(name, "a buffer's name"):
            raise ValueError("a buffer's name must not be empty")
        existing = self._named.get(name)
        if not existing:
            check_count(len(self._named) + 1, limits.BUFFERS, "named buffers")
        elif uid not in (existing.uid, 0):
            raise ForbiddenError(f"buffer {name!r} belongs to user {existing.uid}")
        return uid


def _uid_of(client: Client) -> int:
    if not client.link:
        raise ArenaError("named buffers need an arena opened with a ticket from the link socket")
    return client.link.uid
