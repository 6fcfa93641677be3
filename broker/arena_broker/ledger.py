"""The budget: who holds which segment, and whether there is room for another.

Bytes are counted from before a segment is made until after it is destroyed, so what exists never
exceeds the capacity. Everything here runs on the event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from arena_broker import logs
from arena_broker.errors import LimitError, NotFoundError, UnknownArenaError, check_count
from arena_broker.holdings import Holdings, HoldingsFile
from arena_broker.meters import Meters
from arena_broker.tasks import in_thread, in_thread_or_here
from arena_core.devices.base import Device, Segment
from arena_core.engine import TOP_HOLDERS, format_holders
from arena_core.errors import ArenaError, OutOfMemoryError
from arena_core.sizes import format_size, round_up
from arena_proto import limits

_ASK_AGAIN_SECONDS = 0.1
_REFUSAL_LOG_SECONDS = 5.0  # between lines about one client


@dataclass(eq=False)
class Grant:
    id: int
    size: int
    segment: Segment | None  # None if an earlier broker made it
    holds: int = 0
    published: bool = False


@dataclass(eq=False)
class Account:
    """A holder of segments: a client, a survivor of an earlier broker, or a named buffer."""

    name: str
    quota: int
    file: HoldingsFile | None = None
    ask_to_trim: Callable[[int], None] | None = None
    leased: dict[int, Grant] = field(default_factory=dict)  # these count against the quota
    attached: Counter[Grant] = field(default_factory=Counter)  # named buffers and their drafts
    leased_bytes: int = 0  # including segments that are being made
    in_flight: int = 0  # segments that are being waited for or made
    quiet_until: float = 0.0  # its refusals are not logged before then
    closed: bool = False

    @property
    def attached_bytes(self) -> int:
        return sum(grant.size for grant in self.attached)

    @property
    def grants(self) -> list[Grant]:
        return [*self.leased.values(), *self.attached.elements()]

    def save(self) -> None:
        def listed(grants: Iterable[Grant]) -> list[tuple[int, int]]:
            # Memory behind an IPC handle goes with the broker, so nobody survives with it.
            return [(g.id, g.size) for g in grants if not (g.segment and g.segment.ipc_handle)]

        if self.file:
            attached = listed(self.attached.elements())
            self.file.write(Holdings(self.name, listed(self.leased.values()), attached))


@dataclass(eq=False)
class _Waiter:
    account: Account
    size: int
    served: bool = False
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class Ledger:
    def __init__(
        self,
        device: Device,
        capacity: int,
        meters: Meters,
        *,
        zero: bool,
        trim_wait: float,
        descriptors: int,
    ) -> None:
        """Each segment keeps a descriptor open, and they may have ``descriptors`` in all."""
        self.capacity = capacity
        self.used = 0
        self.accounts: set[Account] = set()
        self.grants: dict[int, Grant] = {}
        self._device = device
        self._zero = zero
        self._trim_wait = trim_wait
        self._meters = meters
        self._descriptors = descriptors
        self._waiters: list[_Waiter] = []
        self._asking: asyncio.TimerHandle | None = None

    async def grant(
        self,
        account: Account,
        least: int,
        wanted: int,
        kind: str,
        *,
        wait: bool,
        draft: bool = False,
    ) -> Grant:
        """Make a segment of ``wanted`` bytes, or failing that ``least``.

        ``kind`` is fd, ipc or private. A ``draft`` of a named buffer is outside the quota.
        """
        self._check_counts(account)
        least, wanted = (round_up(n, self._device.granularity) for n in (least, max(least, wanted)))
        room = self.capacity if draft else account.quota - account.leased_bytes
        if least > room and not draft:
            raise self._over_quota(account, least)
        unwanted = self.capacity - self.used - sum(waiter.size for waiter in self._waiters)
        if least < wanted <= min(room, unwanted):
            with contextlib.suppress(OutOfMemoryError):  # the device has less room than the budget
                return await self._grant(account, wanted, kind, wait, draft)
        return await self._grant(account, least, kind, wait, draft)

    async def _grant(
        self, account: Account, size: int, kind: str, wait: bool, draft: bool
    ) -> Grant:
        account.in_flight += 1
        with contextlib.ExitStack() as undo:
            undo.callback(self._landed, account)
            if not draft:
                self._charge(account, size)
                undo.callback(self._charge, account, -size)
            await self._take(account, size, wait)
            undo.callback(self._put_back, size)
            segment = await self._create(size, kind, draft)
            undo.pop_all()
        self._landed(account)

        grant = self.grants[segment.id] = Grant(segment.id, size, segment, holds=1)
        if draft:
            account.attached[grant] += 1
        else:
            account.leased[grant.id] = grant
        try:
            if account.closed:
                raise UnknownArenaError("the arena was closed while its segment was being made")
            account.save()
        except (OSError, ArenaError):
            await self.release(account, [grant.id])
            raise
        return grant

    def _check_counts(self, account: Account) -> None:
        asked = account.in_flight + 1
        check_count(asked, limits.GRANTS_IN_FLIGHT, "requests for memory at once")
        held = len(account.leased) + len(account.attached)
        check_count(held + asked, limits.SEGMENTS, "segments")
        if len(self.grants) + asked > self._descriptors:
            raise LimitError(
                f"the broker has {len(self.grants)} segments, and no descriptor to spare for "
                "another; raise its hard limit on open files (ulimit -Hn)"
            )

    @staticmethod
    def _landed(account: Account) -> None:
        account.in_flight -= 1

    async def _create(self, size: int, kind: str, draft: bool) -> Segment:
        segment_id = secrets.randbits(63) | 1  # unique across brokers too
        if kind == "private":
            return Segment(segment_id, size)
        return await in_thread(
            lambda: self._device.create(segment_id, size, kind, zero=self._zero, draft=draft)
        )

    @staticmethod
    def _charge(account: Account, size: int) -> None:
        account.leased_bytes += size

    async def _take(self, account: Account, size: int, wait: bool) -> None:
        if self.used + size <= self.capacity:
            self.used += size
            return
        own = sum(grant.size for grant in account.leased.values())
        if not (wait and self._trim_wait) or account.closed or own + size > self.capacity:
            raise self._over_capacity(account, size)
        waiter = _Waiter(account, size)
        self._waiters.append(waiter)
        self._ask_after(0)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(waiter.woken.wait(), self._trim_wait)
        if not waiter.served:
            self._waiters.remove(waiter)
            raise self._over_capacity(account, size)

    def _ask_after(self, seconds: float) -> None:
        if self._asking:
            self._asking.cancel()
        self._asking = asyncio.get_running_loop().call_later(seconds, self._ask_for_idle_segments)

    def _ask_for_idle_segments(self) -> None:
        """Ask once on behalf of all who wait, and again for as long as any does."""
        for waiter in self._waiters:
            if waiter.account.closed:
                waiter.woken.set()
        waiting = [waiter for waiter in self._waiters if not waiter.account.closed]
        if not waiting:
            return
        short = self.used + sum(waiter.size for waiter in waiting) - self.capacity
        askers = {waiter.account for waiter in waiting}
        for other in self.accounts:
            if other.ask_to_trim and (other.leased or other.attached) and askers != {other}:
                self._meters.totals["trim_requests"] += 1
                other.ask_to_trim(min(max(short, 1), self.capacity))
        self._ask_after(_ASK_AGAIN_SECONDS)

    def _put_back(self, size: int) -> None:
        # Waiters are served here and now, before the client that gave way can ask again.
        self.used -= size
        for waiter in self._waiters.copy():
            if self.used + waiter.size <= self.capacity and not waiter.account.closed:
                self.used += waiter.size
                self._waiters.remove(waiter)
                waiter.served = True
                waiter.woken.set()

    def attach(self, account: Account, grant: Grant) -> None:
        check_count(sum(account.attached.values()) + 1, limits.SEGMENTS, "attachments")
        account.attached[grant] += 1
        try:
            account.save()
        except OSError:
            account.attached -= Counter([grant])
            raise
        grant.holds += 1

    def adopt(self, account: Account, holdings: Holdings) -> None:
        """Count segments of an earlier broker's, whether or not there is room for them."""
        for leased, entries in ((True, holdings.leased), (False, holdings.attached)):
            for segment_id, size in entries:
                grant = self.grants.get(segment_id)
                if grant and (leased or grant.segment or not grant.published):
                    continue  # somebody else's
                if not grant:
                    grant = Grant(segment_id, size, None, published=not leased)
                    self.grants[segment_id] = grant
                    self.used += size
                grant.holds += 1
                if leased:
                    account.leased[segment_id] = grant
                    account.leased_bytes += size
                else:
                    account.attached[grant] += 1

    @staticmethod
    def transfer(source: Account, target: Account, grants: Iterable[Grant]) -> None:
        """Move one hold for each mention of a segment."""
        for grant in grants:
            if source.leased.pop(grant.id, None):
                target.leased[grant.id] = grant
                source.leased_bytes -= grant.size
                target.leased_bytes += grant.size
            else:
                source.attached[grant] -= 1
                target.attached[grant] += 1
        source.attached = +source.attached

    def held_by(self, account: Account, segment_id: int) -> Grant:
        grant = self.grants.get(segment_id)
        if not grant or not (segment_id in account.leased or grant in account.attached):
            raise NotFoundError(f"this arena does not hold segment {segment_id}")
        return grant

    async def release(self, account: Account, segment_ids: Iterable[int]) -> None:
        """End one hold for each mention of a segment: all of them, or none."""
        counts = Counter(self.held_by(account, segment_id) for segment_id in segment_ids)
        for grant, count in counts.items():
            if count > account.attached.get(grant, 1):
                raise ValueError(f"segment {grant.id} is returned more often than it is held")
        for grant, count in counts.items():
            grant.holds -= count
            if account.leased.pop(grant.id, None):
                account.leased_bytes -= grant.size
        account.attached -= counts
        gone = [self.grants.pop(grant.id) for grant in counts if not grant.holds]
        with contextlib.suppress(OSError):  # a stale record claims too much, which is safe
            account.save()
        if any(grant.segment and not grant.segment.private for grant in gone):
            await in_thread_or_here(lambda: self._destroy(gone))
        self._put_back(sum(grant.size for grant in gone))

    async def close(self, account: Account) -> None:
        account.closed = True
        file, account.file = account.file, None
        try:
            await self.release(account, [grant.id for grant in account.grants])
        finally:
            self.accounts.discard(account)
            if file:
                file.remove()

    def _destroy(self, grants: list[Grant]) -> None:
        for grant in grants:
            if grant.segment and not grant.segment.private:
                try:
                    # A reader's forked child may still map a named buffer, and must not see zeros.
                    self._device.destroy(grant.segment, revoke=not grant.published)
                except ArenaError as error:
                    logs.error("device_error", f"a segment could not be freed: {error}")

    def _over_quota(self, account: Account, size: int) -> OutOfMemoryError:
        error = OutOfMemoryError(
            f"{account.name} holds {format_size(account.leased_bytes)} of its quota of "
            f"{format_size(account.quota)}, and needs {format_size(size)} more",
            requested=size,
            used=account.leased_bytes,
            limit=account.quota,
            over_quota=True,
            holders=[(account.name, account.leased_bytes)],
        )
        return self.refusing(account, error)

    def _over_capacity(self, account: Account, size: int) -> OutOfMemoryError:
        held = ((each.name, sum(g.size for g in set(each.grants))) for each in self.accounts)
        holders = sorted((each for each in held if each[1]), key=lambda each: -each[1])
        holders = holders[:TOP_HOLDERS]
        listed = format_holders(holders)
        error = OutOfMemoryError(
            f"the broker has granted {format_size(self.used)} of its capacity of "
            f"{format_size(self.capacity)}{f' ({listed})' if listed else ''}, and "
            f"{format_size(size)} more is needed",
            requested=size,
            used=self.used,
            limit=self.capacity,
            holders=holders,
        )
        return self.refusing(account, error)

    def refusing(self, account: Account, error: OutOfMemoryError) -> OutOfMemoryError:
        """Count and log a refusal, and return it to be raised."""
        reason = "quota" if error.over_quota else "capacity"
        self._meters.refusals[reason] += 1
        if (now := time.monotonic()) >= account.quiet_until:
            account.quiet_until = now + _REFUSAL_LOG_SECONDS
            message = f"{account.name} was refused memory: {error}"
            logs.info(
                "refused", message, client=account.name, reason=reason, nbytes=error.requested
            )
        return error
