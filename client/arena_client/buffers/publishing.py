"""Named buffers: sets of arrays that the broker keeps, for any process to map."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from arena_client import arrays
from arena_client.owner import Owner
from arena_client.shadow import Entry, Shadow
from arena_client.storage import Storage, require_live
from arena_client.transport.session import Grant, Session
from arena_core.access import Access
from arena_core.address_space import AddressSpace
from arena_core.address_space import Mapping as SegmentMapping
from arena_core.devices.base import Segment
from arena_core.engine import await_streams
from arena_core.errors import ArenaError, CaptureError, DeviceError, OutOfMemoryError
from arena_core.records import BlockInfo
from arena_core.sizes import ALIGNMENT, round_up
from arena_proto import arena_pb2 as pb
from arena_proto import limits

if TYPE_CHECKING:
    from arena_client.arena import Arena


class _Placed(NamedTuple):
    entry: pb.Array
    source: arrays.Source


def publish(arena: Arena, name: str, contents: Mapping[str, Any]) -> None:
    limits.check_name(name, "a buffer's name")
    if not isinstance(contents, Mapping):
        raise TypeError(f"publish() takes a mapping of arrays, not {type(contents).__name__}")
    if len(contents) > limits.ARRAYS:
        raise ValueError(f"a buffer holds at most {limits.ARRAYS} arrays, not {len(contents)}")
    if arena._engine.capturing(arena.stream.handle):
        raise CaptureError("nothing can be published during a capture")
    device, session = arena._device, arena._session
    device.hooks.run()
    device.synchronize(None)

    with contextlib.ExitStack() as held:
        placed, size = [], 0
        for key, array in contents.items():
            source = _source(arena, key, array, held)
            entry = pb.Array(
                key=key,
                dtype=source.dtype.name,
                shape=source.shape,
                offset=size,
                nbytes=source.nbytes,
            )
            placed.append(_Placed(entry, source))
            size += round_up(source.nbytes, ALIGNMENT)
        space = AddressSpace(device)
        try:
            grant, mapping = _begin(session, space, name, size)
        except OutOfMemoryError:
            # The broker has asked every client for its idle memory but this one.
            if not arena._backend.trim(spare_reserved=True):
                raise
            grant, mapping = _begin(session, space, name, size)
        draft = grant.segment.id
        try:
            try:
                _copy(arena, mapping.address, placed)
            finally:
                space.unmap(mapping)
            require_live(**{key: x for key, x in contents.items() if isinstance(x, Storage)})
            entries = [each.entry for each in placed]
            commit = pb.CommitPublishRequest(name=name, segment_id=draft, arrays=entries)
            arena._require_open()
            session.call("CommitPublish", commit, nbytes=size, channel=grant.channel)
        except BaseException as error:
            session.abandon(draft, error)
            raise
        session.forget(draft)


def _begin(
    session: Session, space: AddressSpace, name: str, size: int
) -> tuple[Grant, SegmentMapping]:
    request = pb.BeginPublishRequest(name=name, size=size)
    with session.acquire("BeginPublish", request, size) as grant:
        return grant, space.map_alone(grant.segment)


def _source(arena: Arena, key: str, array: Any, held: contextlib.ExitStack) -> arrays.Source:
    limits.check_name(key, "an array's key")
    if not isinstance(array, Storage):
        return arrays.as_source(array, arena._device)
    if array._owner._device is not arena._device:
        return arrays.as_source(array.read(), arena._device)
    extent = held.enter_context(array._using("publish()"))
    address = held.enter_context(array._owner._access.held(extent))
    return arrays.Source(address, array.shape, array.dtype, True, None, array)


def _copy(arena: Arena, base: int, placed: list[_Placed]) -> None:
    device, stream = arena._device, arena.stream.handle
    try:
        for entry, source in placed:
            if entry.nbytes and source.on_device:
                if source.stream is not None:
                    device.order([stream], after=[device.handle_of(source.stream)])
                device.copy(base + entry.offset, source.address, entry.nbytes, stream)
            elif entry.nbytes:
                device.write(base + entry.offset, source.address, entry.nbytes)
    finally:
        device.synchronize([stream])


class _AttachedBlocks(Shadow):
    """One version of a buffer, mapped for as long as a storage or a raw view needs it."""

    def __init__(self, arena: Arena, segment: Segment) -> None:
        super().__init__(arena._session, arena._device, arena._tenancy.alarm.ring)
        self.segment_id = segment.id
        self._space = AddressSpace(arena._device)
        self.mapping = self._space.map_alone(segment, writable=False)
        self.wanted: set[int] = set()
        self._used_streams = {arena.stream.handle}
        self._kept_alive: list[object] = [arena.stream]

    def keep_alive(self, thing: object) -> None:
        self._kept_alive.append(thing)

    @property
    def idle(self) -> bool:
        return self._closed and not self._views

    def captured(self) -> bool:
        with contextlib.suppress(ArenaError):  # a failed device captures nothing
            return any(map(self._device.capturing, self.known_streams()))
        return False

    def free(self, block: int, site: int) -> None:
        if self.usable:
            self.end(block, "freed", site, 0)
            self.wanted.discard(block)
            if not self.wanted:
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

    def pin(self, block: int) -> None:
        """No scope or reset takes an attached array, so there is nothing to hold off."""

    persist = pin

    def unpin(self, block: int, site: int) -> None:
        pass

    def unmap(self) -> None:
        await_streams(self._device, self.known_streams())
        if self._space.mappings:  # unless an interrupted call got this far
            with contextlib.suppress(DeviceError):
                self._space.unmap(self.mapping)


class _Attachment(Owner):
    _writable = False

    def __init__(self, arena: Arena, blocks: _AttachedBlocks) -> None:
        access, stream = Access(blocks, arena._device), arena.stream.handle
        super().__init__(
            blocks, access, arena._device, stream, arena._session, arena._reporter, arena._debug
        )
        self._arena = arena  # an arena that is collected closes itself
        blocks.keep_alive(self._streams)


def attach(arena: Arena, name: str) -> dict[str, Storage]:
    request = pb.AttachRequest(name=limits.check_name(name, "a buffer's name"))
    if arena._engine.capturing(arena.stream.handle):
        raise CaptureError("nothing can be attached during a capture")
    with arena._session.acquire("Attach", request) as grant:
        entries = grant.reply.arrays
        layouts = [_layout(name, entry) for entry in entries]
        blocks = _AttachedBlocks(arena, grant.segment)
    found: dict[str, Storage] = {}
    try:
        owner = _Attachment(arena, blocks)
        for number, (entry, (shape, dtype)) in enumerate(zip(entries, layouts, strict=True), 1):
            address = blocks.mapping.address + entry.offset
            info = BlockInfo(number, address, entry.nbytes, persistent=True)
            blocks.entries[number] = Entry(info, [arena.stream.handle])
            found[entry.key] = owner._wrap(number, address, entry.nbytes, shape, dtype)
            blocks.wanted.add(number)
    finally:
        arena._tenancy.attachments.add(blocks)
        if not blocks.wanted or arena._tenancy.closed:
            blocks.close(0, 0)
            arena._tenancy.alarm.ring()
    arena._require_open()
    return found


def _layout(name: str, entry: pb.Array) -> tuple[tuple[int, ...], arrays.Dtype]:
    """Read what another client wrote, which the broker has checked only against the segment."""
    try:
        shape, dtype, nbytes = _parse(tuple(entry.shape), entry.dtype)
        if nbytes != entry.nbytes or entry.offset % dtype.alignment:
            raise ValueError("its size or alignment does not match its shape and dtype")
    except (TypeError, ValueError) as error:
        raise ArenaError(f"array {entry.key!r} of buffer {name!r} is malformed: {error}") from None
    return shape, dtype


@functools.lru_cache(256)  # a model's layers repeat a few shapes
def _parse(extents: tuple[int, ...], spelling: str) -> tuple[tuple[int, ...], arrays.Dtype, int]:
    dtype = arrays.as_dtype(spelling)
    shape = arrays.as_shape(extents, dtype.itemsize)
    return shape, dtype, math.prod(shape) * dtype.itemsize
