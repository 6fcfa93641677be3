"""The broker's heap, as the client sees it.

The broker cannot see this process's streams, so nothing is handed back to it while one of them
may still use it: a call that reclaims drains them first, and a free waits in the outbox.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from itertools import filterfalse
from typing import Any, cast

from arena_client.runtime.block_records import BlockRecords, Entry
from arena_client.runtime.rpc.mirror import Mirror
from arena_client.runtime.rpc.outbox import Outbox, Release
from arena_client.runtime.rpc.watchdog import Watchdog
from arena_client.transport.channel import Reply
from arena_client.transport.errors import NoAnswerError
from arena_client.transport.session import Session
from arena_core._native import COUNTERS, PERSISTENT
from arena_core.devices.base import Device
from arena_core.errors import ArenaError, CaptureError
from arena_core.records import BlockInfo, Corruption
from arena_core.sizes import ALIGNMENT, round_up
from arena_proto import arena_pb2 as pb

_CHANGES_LAYOUT = (pb.AllocResponse, pb.ReserveResponse, pb.TrimResponse)
_POISON_SECONDS, _POISON_BYTES_PER_SECOND = 0.5, 1e9  # how long a free waits for its poison
_UNDECLARED = "in rpc mode, a capture must be declared with arena.capture()"


class RemoteHeap(BlockRecords):
    def __init__(
        self, session: Session, device: Device, wake: Callable[[], None], *, poisoned: bool
    ) -> None:
        super().__init__(session, device, wake)
        self._session = session
        self._poisoned = poisoned
        self._answering = True  # false after a free that got no answer, until a call gets one
        self.caller = Watchdog(session)
        self.mirror = Mirror(session, device)
        self.corruptions: list[Corruption] = []
        self.step = 0
        # One call at a time, so that replies are applied in the order in which they were made.
        self.call_lock = threading.RLock()
        self._calling = False
        self.outbox = Outbox(self.entries)
        # Each stream's live or viewed blocks. This saves scanning `entries`, which has dead ones.
        self._users: dict[int, set[int]] = {}
        self.open_scopes: dict[int, tuple[str, int, bool]] = {}  # name, depth, whether it is a step
        self.declared_capture = False
        # The streams of blocks that died during that capture, which could not be waited for.
        self.undrained: set[int] = set()
        self.skipped: list[int] = []

    # Calls.

    @contextlib.contextmanager
    def calling(self, deferred: pb.Deferred) -> Iterator[None]:
        """Take the call lock, and fill a request's ``deferred``."""
        with self.call_lock:
            self._life.raise_failure()
            if not self.usable:
                raise ArenaError("the arena is closed")
            outer, self._calling = self._calling, True
            try:
                for _ in range(self.outbox.surplus_batches):
                    surplus = pb.GetStatsRequest()
                    self.outbox.take(surplus.deferred, self._done)
                    self.caller.call(surplus, pb.GetStatsResponse)
                self.outbox.take(deferred, self._done)
                yield
                self._answering = True
            except BaseException as error:
                refused = isinstance(error, ArenaError | ValueError)
                if refused and not isinstance(error, NoAnswerError):
                    raise
                # The call may have reclaimed blocks, and this side cannot tell which.
                cause = error if isinstance(error, NoAnswerError) else "a call was interrupted"
                self._life.lose(f"this rpc arena is lost: {cause}")
                self._wake()
                raise
            finally:
                self._calling = outer

    def call(self, request: Any, kind: type[Reply], **options: Any) -> Reply:
        with self.call_lock:
            # Its segments would be mapped before those of the call that it has interrupted.
            if self._calling and kind in _CHANGES_LAYOUT:
                raise ArenaError(
                    "in rpc mode, a finalizer or signal handler cannot allocate or trim while it "
                    "interrupts another call of the same arena"
                )
            return self._call(request, kind, **options)

    def _call(self, request: Any, kind: type[Reply], **options: Any) -> Reply:
        with self.calling(request.deferred):
            reply: Any = self.caller.call(request, kind, **options)
            if hasattr(reply, "effects") and reply.HasField("effects"):
                while reply.effects.more:
                    rest = pb.InspectRequest(more_effects=True)
                    reply.effects.more = False
                    reply.effects.MergeFrom(self.caller.call(rest, pb.InspectResponse).effects)
                self.corruptions += map(self._corruption, reply.effects.corruptions)
                try:
                    self.mirror.apply(reply.effects.layout)
                except (ArenaError, OSError) as error:
                    raise NoAnswerError(f"a new segment could not be mapped: {error}") from error
            return cast(Reply, reply)

    @property
    def _cannot_wait(self) -> bool:
        return self.declared_capture and self.device.queues_work

    def _done(self, streams: tuple[int, ...]) -> bool:
        if self._cannot_wait:
            self.undrained.update(streams)
            return True
        try:
            device = self.device
            return not any(map(device.capturing, streams)) and all(map(device.idle, streams))
        except ArenaError:
            return False

    def drain(self) -> None:
        """Wait for this process's work on the arena. Never called with the call lock held."""
        if self._cannot_wait:
            return
        streams = self.known_streams()
        if any(map(self.device.capturing, streams)):
            raise CaptureError(_UNDECLARED)
        self.device.synchronize(streams, check=False)

    def awaited_streams(self) -> set[int]:
        waiting = self.outbox.waiting.copy().values()
        return self.undrained.union(*(entry.streams for entry in waiting))

    def known_streams(self) -> list[int]:
        with self._counting:
            for stream, blocks in self._users.copy().items():
                if not blocks:
                    self._users.pop(stream, None)
            return list({*self._users} | self.awaited_streams())

    def record_stream(self, block: int, stream: int) -> None:
        super().record_stream(block, stream)
        with self._counting:
            self._users.setdefault(stream, set()).add(block)

    def end(self, block: int, fate: str, site: int, step: int, **more: str | int) -> None:
        super().end(block, fate, site, step, **more)
        if entry := self.entries.get(block):
            self._leave_streams(entry)

    def _leave_streams(self, entry: Entry) -> None:
        if entry.info.fate != "live" and not entry.views:
            for stream in entry.streams:
                self._users.get(stream, set()).discard(entry.info.id)

    def reclaim(self, request: Any, kind: type[Any], fate: str, **more: str | int) -> list[int]:
        self.drain()
        with self.call_lock:
            nbytes = sum(each.size for each in self.mirror.space.all()) if self._poisoned else 0
            reply = self.call(request, kind, nbytes=nbytes)
            for block in reply.effects.dead:
                if self._cannot_wait and (entry := self.entries.get(block)):
                    self.undrained.update(entry.streams)
                self.outbox.waiting.pop(block, None)
                self.end(block, fate, request.site, self.step, **more)
            self.step = getattr(reply, "step", self.step)
        return list(reply.effects.dead)

    # Blocks.

    def alloc(self, size: int, stream: int, scope: int, site: int, flags: int) -> tuple[int, int]:
        persistent = bool(flags & PERSISTENT)
        request = pb.AllocRequest(sizes=[size], scope_id=scope, persistent=persistent, site=site)
        if not self.declared_capture and self.device.capturing(stream):
            raise CaptureError(_UNDECLARED)
        with self.call_lock:
            reply = self.call(request, pb.AllocResponse, nbytes=size, waits=True)
            block, address = reply.block_ids[0], self.mirror.local(reply.addresses[0])
            info = BlockInfo(
                block, address, size, persistent=persistent, born_step=self.step, born_site=site
            )
            self.entries[block] = Entry(info, [])
            self.record_stream(block, stream)
            if self.undrained:  # it may have been given one of those blocks' memory
                self.device.order([stream], after=self.undrained.copy())
        return block, address

    def free(self, block: int, site: int) -> None:
        if not self.usable:
            return
        entry = self.entries[block]
        release = self._release(entry, site, dropped=False)
        # The release goes with the next call. Only poison, which a raw view can see, cannot wait.
        if self._poisoned and self._answering and self.call_lock.acquire(blocking=False):
            try:
                if not self._calling and self._done(release.streams):
                    self._send_early(release, entry)
            finally:
                self.call_lock.release()

    def _send_early(self, release: Release, entry: Entry) -> None:
        """Send one release. It is safe to repeat, so with no prompt answer it stays queued."""
        request = pb.GetStatsRequest()
        seconds = _POISON_SECONDS + entry.info.size / _POISON_BYTES_PER_SECOND
        try:
            self._calling = True
            with self.outbox.sending(release, request.deferred):
                self._session.call_within(seconds, request, pb.GetStatsResponse)
        except ArenaError:
            self._answering = False
        finally:
            self._calling = False

    def drop(self, block: int, site: int) -> None:
        if self.alive(block):
            self._release(self.entries[block], site, dropped=True)
        self.disown(block)

    def _release(self, entry: Entry, site: int, *, dropped: bool) -> Release:
        block, outbox = entry.info.id, self.outbox
        if self.alive(block) and not entry.pins:
            outbox.waiting[block] = entry
            self.end(block, "dropped" if dropped else "freed", site, self.step)
        streams = tuple(entry.streams) if self.alive(block) or block in outbox.waiting else ()
        outbox.releases.append(release := Release(block, dropped, site, streams))
        return release

    def add_view(self, block: int, site: int) -> bool:
        if not self.usable:
            return False
        with self.call_lock:  # so that the broker learns of the view before any later reclaim
            if added := super().add_view(block, site):
                self.outbox.views_changed.add(block)
        return added

    def drop_view(self, block: int) -> None:
        entry = self.entries[block]
        super().drop_view(block)
        self._leave_streams(entry)
        if self.usable:
            self.outbox.views_changed.add(block)

    def pin(self, block: int) -> None:
        with self.call_lock:
            self.call(pb.PinRequest(block_id=block), pb.PinResponse)
            self.entries[block].pins += 1

    def unpin(self, block: int, site: int) -> None:
        self.reclaim(pb.UnpinRequest(block_id=block, site=site), pb.UnpinResponse, "freed")
        with self.call_lock:
            self.entries[block].pins -= 1

    def persist(self, block: int) -> None:
        self.call(pb.PersistRequest(block_id=block), pb.PersistResponse)

    def capturing(self, stream: int) -> bool:
        return self.declared_capture or super().capturing(stream)

    def collect(self) -> None:
        """Nothing to do: the broker collects before it replies."""

    # These parts are made on demand, because as members they would form a reference cycle.

    @property
    def scopes(self) -> RemoteScopes:
        return RemoteScopes(self)

    @property
    def captures(self) -> RemoteCaptures:
        return RemoteCaptures(self)

    @property
    def reports(self) -> RemoteReports:
        return RemoteReports(self)

    def _corruption(self, message: pb.Corruption) -> Corruption:
        found = self.mirror.corruption(message)
        return found._replace(block=found.block and self.with_views(found.block))

    def with_views(self, block: BlockInfo) -> BlockInfo:
        """Add the block's raw views, which the broker does not record."""
        own = self.info(block.id)
        return block._replace(viewed=own.viewed, view_site=own.view_site) if own else block


class _Part:
    def __init__(self, heap: RemoteHeap) -> None:
        self._heap = heap


class RemoteScopes(_Part):
    def enter(self, parent: int, name: str, step: bool, reclaim: bool) -> int:
        request = pb.EnterScopeRequest(parent_id=parent, name=name, step=step)
        scope = self._heap.call(request, pb.EnterScopeResponse).scope_id
        scopes = self._heap.open_scopes
        scopes[scope] = name, scopes[parent][1] + 1 if parent else 0, step
        return scope

    def keep(self, scope: int, block: int) -> None:
        self._heap.live(block)
        self._heap.outbox.keeps.append((scope, block))

    def exit(self, scope: int, failed: bool, site: int, list_dead: bool) -> list[int]:
        name, depth, step = self._heap.open_scopes[scope]
        request = pb.ExitScopeRequest(scope_id=scope, failed=failed, site=site)
        fate = "step" if step else "scope"
        dead = self._heap.reclaim(request, pb.ExitScopeResponse, fate, scope=name, depth=depth)
        del self._heap.open_scopes[scope]
        return dead

    def reset(self, site: int, list_dead: bool) -> list[int]:
        return self._heap.reclaim(pb.ResetRequest(site=site), pb.ResetResponse, "reset")

    def mark_step_boundary(self) -> None:
        self._heap.call(pb.MarkStepBoundaryRequest(), pb.MarkStepBoundaryResponse)


class RemoteCaptures(_Part):
    def begin(self) -> int:
        with contextlib.suppress(CaptureError):  # a framework began it, after its own wait
            self._heap.drain()
        with self._heap.call_lock:
            reply = self._heap.call(pb.BeginCaptureRequest(), pb.BeginCaptureResponse)
            self._heap.declared_capture = True
        return reply.capture_id

    def end(self) -> None:
        # The broker is about to poison and reissue what died, and a stream outside the graph may
        # still be using that.
        with contextlib.suppress(ArenaError):
            device = self._heap.device
            device.synchronize(list(filterfalse(device.capturing, self._heap.awaited_streams())))
        with self._heap.call_lock:
            reply = self._heap.call(pb.EndCaptureRequest(), pb.EndCaptureResponse)
            self._heap.declared_capture = False
            self._heap.undrained.clear()
        if reply.skipped_fills:
            self._heap.skipped.append(reply.skipped_fills)

    def release(self, capture: int) -> None:
        self._heap.drain()
        self._heap.call(pb.ReleaseCaptureRequest(capture_id=capture), pb.ReleaseCaptureResponse)

    def take_skipped(self) -> list[int]:
        skipped, self._heap.skipped = self._heap.skipped, []
        return skipped


class RemoteReports(_Part):
    def blocks_at(self, address: int) -> list[BlockInfo]:
        with self._heap.call_lock:
            return self._blocks(pb.InspectRequest(address=self._heap.mirror.remote(address)))

    def live_blocks(self) -> list[BlockInfo]:
        return self._blocks(pb.InspectRequest(live_blocks=True))

    def _blocks(self, request: pb.InspectRequest) -> list[BlockInfo]:
        heap, found = self._heap, list[BlockInfo]()
        with heap.call_lock:
            while True:
                reply = heap.call(request, pb.InspectResponse)
                found += (heap.with_views(heap.mirror.block(each)) for each in reply.blocks)
                if not reply.next_page:
                    return found
                request.page = reply.next_page
                request.ClearField("deferred")

    def stale_blocks(self) -> list[BlockInfo]:
        entries = self._heap.entries.copy().values()
        return [each.describe() for each in entries if each.views and each.info.fate != "live"]

    def counters(self) -> dict[str, int]:
        with self._heap.call_lock:
            stats = self._heap.call(pb.GetStatsRequest(), pb.GetStatsResponse).stats
            waiting = self._heap.outbox.waiting.copy().values()
        counters = {name: int(getattr(stats, name)) for name in COUNTERS}
        counters["live_bytes"] -= sum(round_up(each.info.size, ALIGNMENT) for each in waiting)
        counters["live_blocks"] -= len(waiting)
        return counters

    def reset_peaks(self) -> None:
        self._heap.call(pb.InspectRequest(reset_peaks=True), pb.InspectResponse)
