"""Maps a named buffer into this process, read-only."""

from __future__ import annotations

import contextlib
import functools
import math

from arena_client.memory.storage import Storage
from arena_client.runtime import shapes
from arena_client.runtime.base import Runtime
from arena_client.runtime.block_records import BlockRecords, Entry
from arena_client.runtime.owner import Owner
from arena_core.access import Access
from arena_core.address_space import AddressSpace
from arena_core.devices.base import Segment
from arena_core.engine import await_streams
from arena_core.errors import ArenaError, CaptureError
from arena_core.records import BlockInfo
from arena_proto import arena_pb2 as pb
from arena_proto import limits


class _AttachedBlocks(BlockRecords):
    """One version of a buffer, mapped for as long as a storage or a raw view needs it."""

    def __init__(self, runtime: Runtime, segment: Segment) -> None:
        super().__init__(runtime.session, runtime.device, runtime.resources.alarm.ring)
        self.segment_id = segment.id
        self._space = AddressSpace(runtime.device)
        self.mapping = self._space.map_alone(segment, writable=False)
        self.unfreed: set[int] = set()
        self._used_streams = {runtime.stream.handle}
        self.stream_owners: list[object] = [runtime.stream]  # kept alive, as unmap() waits for them

    @property
    def idle(self) -> bool:
        return self._closed and not self._views

    def captured(self) -> bool:
        with contextlib.suppress(ArenaError):  # a failed device captures nothing
            return any(map(self.device.capturing, self.known_streams()))
        return False

    def free(self, block: int, site: int) -> None:
        if self.usable:
            self.end(block, "freed", site, 0)
            self.unfreed.discard(block)
            if not self.unfreed:
                self.close(site, 0)
                self._wake()

    def drop(self, block: int, site: int) -> None:
        self.free(block, site)
        self.disown(block)

    def record_stream(self, block: int, stream: int) -> None:
        super().record_stream(block, stream)
        self._used_streams.add(stream)

    def known_streams(self) -> list[int]:
        return list(self._used_streams)

    def pin(self, block: int, site: int = 0) -> None:
        """Nothing to do: no scope or reset reclaims an attached array."""

    unpin = persist = pin

    def unmap(self) -> None:
        await_streams(self.device, self.known_streams())
        self._space.discard(self._space.all())


class _Attachment(Owner):
    writable = False

    def __init__(self, runtime: Runtime, blocks: _AttachedBlocks) -> None:
        access, stream = Access(blocks, runtime.device), runtime.stream.handle
        super().__init__(blocks, access, stream, runtime.session, runtime.log)
        self._runtime = runtime  # a runtime that is collected closes its arena
        blocks.stream_owners.append(access.streams)


def attach(runtime: Runtime, name: str) -> dict[str, Storage]:
    runtime.require_open()
    request = pb.AttachRequest(name=limits.check_name(name, "a buffer's name"))
    if runtime.heap.capturing(runtime.stream.handle):
        raise CaptureError("nothing can be attached during a capture")
    with runtime.session.acquire(request, pb.AttachResponse) as acquired:
        entries = acquired.reply.arrays
        layouts = [_layout(name, entry) for entry in entries]
        blocks = _AttachedBlocks(runtime, acquired.segment)
    found: dict[str, Storage] = {}
    try:
        owner = _Attachment(runtime, blocks)
        for number, (entry, (shape, dtype)) in enumerate(zip(entries, layouts, strict=True), 1):
            address = blocks.mapping.address + entry.offset
            info = BlockInfo(number, address, entry.nbytes, persistent=True)
            blocks.entries[number] = Entry(info, [runtime.stream.handle])
            found[entry.key] = owner.wrap(number, address, entry.nbytes, shape, dtype)
            blocks.unfreed.add(number)
    finally:
        runtime.resources.attachments.add(blocks)
        if not blocks.unfreed or not runtime.life.open:
            blocks.close(0, 0)
            runtime.resources.alarm.ring()
    runtime.require_open()
    return found


def _layout(name: str, entry: pb.Array) -> tuple[tuple[int, ...], shapes.Dtype]:
    """Validate an array's shape and dtype. The broker checks only that it fits the segment."""
    try:
        shape, dtype, nbytes = _parse(tuple(entry.shape), entry.dtype)
        if nbytes != entry.nbytes or entry.offset % dtype.alignment:
            raise ValueError("its size or alignment does not match its shape and dtype")
    except (TypeError, ValueError) as error:
        raise ArenaError(f"array {entry.key!r} of buffer {name!r} is malformed: {error}") from None
    return shape, dtype


@functools.lru_cache(256)  # a model's layers repeat a few shapes
def _parse(extents: tuple[int, ...], spelling: str) -> tuple[tuple[int, ...], shapes.Dtype, int]:
    dtype = shapes.as_dtype(spelling)
    shape = shapes.as_shape(extents, dtype.itemsize)
    return shape, dtype, math.prod(shape) * dtype.itemsize
