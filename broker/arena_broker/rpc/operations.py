"""What each call does to an rpc arena's engine, with checks on all that a client can send."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections import deque
from collections.abc import Sequence
from typing import Protocol, TypeVar

from arena_broker.errors import DeadBlockError, NotFoundError, check_count
from arena_broker.rpc.replies import PendingEffects, list_blocks
from arena_broker.rpc.segments import LedgerSource
from arena_core import _native
from arena_core.access import Extent
from arena_core.engine import Engine
from arena_core.errors import ArenaError, CaptureError, ScopeError, UseAfterFreeError
from arena_core.records import BlockInfo
from arena_core.sizes import parse_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits

_REMEMBERED_DEAD = 4096  # this many dead blocks keep their records, so an error can give the cause


class _HasEffects(Protocol):
    @property
    def effects(self) -> pb.Effects: ...


Reply = TypeVar("Reply", bound=_HasEffects)


class Operations:
    """Not thread-safe: ``RpcArena`` runs these methods one at a time."""

    def __init__(self, engine: Engine, source: LedgerSource, *, paged: bool) -> None:
        self.engine = engine
        self.heap = engine.heap
        self._source = source
        self._pending = PendingEffects(paged=paged)
        self._owned: set[int] = set()  # blocks whose owner reference the broker holds
        self._viewed: set[int] = set()  # blocks that the client has a view of
        self._recently_dead: deque[int] = deque()
        self._depths: dict[int, int] = {}  # by open scope
        self._captures: set[int] = set()

    def reclaim_cost(self, _: object) -> int:
        """Estimate how many blocks a reset or a scope's exit may reclaim."""
        return max(len(self._owned) - _REMEMBERED_DEAD, 0)

    def apply(self, deferred: pb.Deferred) -> None:
        if not deferred.ByteSize():
            return
        for entries in (deferred.viewed, deferred.keeps, deferred.releases, deferred.unviewed):
            check_count(len(entries), limits.BATCH, "deferred entries")
        for block in deferred.viewed:
            if block not in self._viewed and self.heap.hold(block):
                self._viewed.add(block)
        for keep in deferred.keeps:
            with contextlib.suppress(ScopeError, UseAfterFreeError):
                self.heap.scopes.keep(keep.scope_id, keep.block_id)
        for release in deferred.releases:
            if not release.dropped:
                if self._free(release.block_id, release.site):
                    self._remember_dead([release.block_id])
            elif release.block_id in self._owned:
                self._owned.remove(release.block_id)
                self.heap.drop(release.block_id, release.site)
        for block in self._viewed.intersection(deferred.unviewed):
            self._viewed.remove(block)
            self.heap.drop_view(block)

    def _with_effects(self, reply: Reply, dead: Sequence[int] = ()) -> Reply:
        if self.engine.policy.debug:
            self._pending.corruptions += self.engine.corruptions()
        if dead or self._pending.corruptions:
            self._remember_dead(dead)
            self._pending.first_page(reply.effects, dead)
        if self._source.has_changes:
            reply.effects.layout.CopyFrom(self._source.take_changes(self.engine.segments.space))
        return reply

    def _remember_dead(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._recently_dead.append(block)
            if len(self._recently_dead) <= _REMEMBERED_DEAD:
                continue
            if (oldest := self._recently_dead.popleft()) in self._owned:
                self._owned.remove(oldest)
                self.heap.drop(oldest, 0)

    def alloc(
        self,
        request: pb.AllocRequest,
        response: pb.AllocResponse,
        *,
        grow: bool,
        abandoned: threading.Event | None = None,
    ) -> bool:
        """Add blocks to the response until it is complete, or until one needs a new segment."""
        sizes, ids, addresses = request.sizes, [], []
        if not response.block_ids:
            self._check_alloc(request)
        scope, site = request.scope_id, request.site
        flags = _native.PERSISTENT if request.persistent else 0
        alloc, stream = self.heap.alloc, self.engine.stream.handle
        try:
            for size in sizes[len(response.block_ids) :]:
                block, address = alloc(size, stream, scope, site, flags, False)
                if not block:
                    if not grow:
                        break
                    block, address = self.engine.alloc(
                        size, stream, scope, site, flags, collect_garbage=False
                    )
                ids.append(block)
                addresses.append(address)
            if abandoned and abandoned.is_set():
                raise ArenaError("the caller has given up, and would never learn of its blocks")
        except Exception:
            for block in (*response.block_ids, *ids):
                self._owned.discard(block)
                self.heap.drop(block, site)
            raise
        self._owned.update(ids)
        response.block_ids.extend(ids)
        response.addresses.extend(addresses)
        complete = len(response.block_ids) == len(sizes)
        if complete:
            self._with_effects(response)
        return complete

    def _check_alloc(self, request: pb.AllocRequest) -> None:
        count = len(request.sizes)
        check_count(count, limits.BATCH, "blocks in one call")
        if len(self._owned) + len(self._viewed) + count > limits.BLOCKS:
            check_count(
                len(self._owned) + len(self._viewed - self._owned) + count, limits.BLOCKS, "blocks"
            )
        if (largest := max(request.sizes, default=0)) > _native.MAX_BLOCK_BYTES:
            parse_size(largest)  # raises
        if request.scope_id and request.scope_id not in self._depths:
            raise ScopeError("the scope is not open in this arena")

    def free(self, request: pb.FreeRequest) -> pb.FreeResponse:
        check_count(len(request.block_ids), limits.BATCH, "blocks in one call")
        for block in request.block_ids:
            self._require_issued(block)
        dead = [block for block in request.block_ids if self._free(block, request.site)]
        return self._with_effects(pb.FreeResponse(), dead)

    def _free(self, block: int, site: int) -> bool:
        """Free a block, and return whether it was alive until now."""
        was_alive = self.heap.alive(block)
        return self.heap.free(block, site) and was_alive

    def pin(self, request: pb.PinRequest) -> pb.PinResponse:
        self.heap.pin(self._live(request.block_id).id)
        return pb.PinResponse()

    def unpin(self, request: pb.UnpinRequest) -> pb.UnpinResponse:
        self.heap.unpin(block := self._live(request.block_id).id, request.site)
        return self._with_effects(pb.UnpinResponse(), [] if self.heap.alive(block) else [block])

    def persist(self, request: pb.PersistRequest) -> pb.PersistResponse:
        self.heap.persist(self._live(request.block_id).id)
        return pb.PersistResponse()

    def reset(self, request: pb.ResetRequest) -> pb.ResetResponse:
        self._require_outside(request.scope_id, "reset()")
        dead = self.heap.scopes.reset(request.site, True)
        return self._with_effects(pb.ResetResponse(step=self.heap.reports.counters()["step"]), dead)

    def mark_step_boundary(
        self, request: pb.MarkStepBoundaryRequest
    ) -> pb.MarkStepBoundaryResponse:
        self._require_outside(request.scope_id, "mark_step_boundary()")
        self.heap.scopes.mark_step_boundary()
        return self._with_effects(pb.MarkStepBoundaryResponse())

    def enter_scope(self, request: pb.EnterScopeRequest) -> pb.EnterScopeResponse:
        name = limits.check_name(request.name, "a scope's name")
        if request.parent_id and request.parent_id not in self._depths:
            raise ScopeError("the parent scope is not open in this arena")
        depth = self._depths.get(request.parent_id, 0) + 1
        if depth > limits.SCOPE_DEPTH:
            raise ScopeError(f"scopes nest at most {limits.SCOPE_DEPTH} deep")
        check_count(len(self._depths) + 1, limits.OPEN_SCOPES, "open scopes")
        scope = self.heap.scopes.enter(request.parent_id, name, request.step, False)
        self._depths[scope] = depth
        return pb.EnterScopeResponse(scope_id=scope)

    def exit_scope(self, request: pb.ExitScopeRequest) -> pb.ExitScopeResponse:
        check_count(len(request.keep), limits.BATCH, "blocks in one call")
        for block in [self._live(each) for each in request.keep]:
            self.heap.scopes.keep(request.scope_id, block.id)
        dead = self.heap.scopes.exit(request.scope_id, request.failed, request.site, True)
        del self._depths[request.scope_id]
        reply = pb.ExitScopeResponse(step=self.heap.reports.counters()["step"])
        return self._with_effects(reply, dead)

    def begin_capture(self, _: pb.BeginCaptureRequest) -> pb.BeginCaptureResponse:
        check_count(len(self._captures) + 1, limits.CAPTURES, "unreleased captures")
        self._captures.add(capture := self.heap.captures.begin())
        return pb.BeginCaptureResponse(capture_id=capture)

    def end_capture(self, _: pb.EndCaptureRequest) -> pb.EndCaptureResponse:
        self.heap.captures.end()
        self.heap.collect()
        return pb.EndCaptureResponse(skipped_fills=sum(self.heap.captures.take_skipped()))

    def release_capture(self, request: pb.ReleaseCaptureRequest) -> pb.ReleaseCaptureResponse:
        if request.capture_id not in self._captures:
            raise CaptureError(f"this arena has no capture {request.capture_id} to release")
        self.heap.captures.release(request.capture_id)
        self._captures.remove(request.capture_id)
        return pb.ReleaseCaptureResponse()

    def reserve(self, request: pb.ReserveRequest) -> pb.ReserveResponse:
        self.engine.reserve(parse_size(request.size), collect_garbage=False)
        return self._with_effects(pb.ReserveResponse())

    def trim(self, request: pb.TrimRequest) -> pb.TrimResponse:
        trimmed = self.engine.trim(request.enough, spare_reserved=request.spare_reserved)
        return self._with_effects(pb.TrimResponse(trimmed_bytes=trimmed))

    def get_ipc_handle(self, request: pb.GetIpcHandleRequest) -> pb.GetIpcHandleResponse:
        block = self._live(request.block_id)
        mapping = self.engine.segments.space.at(block.address)
        if not mapping:
            raise ValueError("an empty block has no memory to open")
        segment = self._source.in_use[mapping.segment_id]
        if not segment.ipc_handle:
            raise ArenaError("this arena's segments are shared by descriptor, not IPC handle")
        self._source.exposed.add(segment.id)
        offset = block.address - mapping.address
        return pb.GetIpcHandleResponse(
            ipc_handle=segment.ipc_handle, offset=offset, segment_id=segment.id
        )

    def check(self, request: pb.CheckRequest) -> pb.CheckResponse:
        self.engine.check(request.site)
        return self._with_effects(pb.CheckResponse())

    def inspect(self, request: pb.InspectRequest) -> pb.InspectResponse:
        reply, page = pb.InspectResponse(), request.page
        if request.more_effects:
            self._pending.next_page(reply.effects)
            return reply
        if request.reset_peaks:
            self.heap.reports.reset_peaks()
        reply.leaks.extend(pb.Leak(**leak._asdict()) for leak in self.heap.checks.leaks())
        self._with_effects(reply)
        if request.HasField("address"):
            found = self.heap.reports.blocks_at(request.address)
            list_blocks(reply, enumerate(found[page:], page + 1))
        elif request.live_blocks:
            list_blocks(reply, ((block.id, block) for block in self.engine.live_blocks(page)))
        return reply

    def fill(self, request: pb.FillRequest) -> pb.FillResponse:
        check_count(len(request.pattern), limits.PATTERN_BYTES, "bytes of pattern")
        self.engine.access.fill(self.extent(request.target), request.pattern)
        return pb.FillResponse()

    def copy(self, request: pb.CopyRequest) -> pb.CopyResponse:
        self.engine.access.copy(self.extent(request.target), self.extent(request.source))
        return pb.CopyResponse()

    def read(self, chunk: Extent) -> pb.ReadResponse:
        self._live(chunk.block)
        return pb.ReadResponse(data=self.engine.access.read_bytes(chunk))

    def write(self, chunk: Extent, data: bytes) -> None:
        self._live(chunk.block)
        address = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value
        self.engine.access.write(chunk, address or 0)

    def extent(self, given: pb.Extent) -> Extent:
        size = self._live(given.block_id).size
        length = given.length if given.HasField("length") else max(size - given.offset, 0)
        if given.offset + length > size:
            raise ValueError(
                f"{length} bytes at offset {given.offset} do not fit in a block of {size} bytes"
            )
        return Extent(given.block_id, given.offset, length)

    def _live(self, block_id: int) -> BlockInfo:
        self._require_issued(block_id)
        block = self.heap.info(block_id)
        if not block or block.fate != "live":
            raise DeadBlockError(block_id, block)
        return block

    def _require_issued(self, block: int) -> None:
        if not self.heap.ever_issued(block):
            raise NotFoundError(f"block {block} was never allocated in this arena")

    def _require_outside(self, scope: int, operation: str) -> None:
        if scope in self._depths:
            raise ScopeError(f"{operation} cannot be called inside a scope")
