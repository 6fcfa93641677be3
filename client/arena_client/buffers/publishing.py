"""Copies arrays into a new version of a named buffer."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from arena_client.memory import imports
from arena_client.memory.handles import handle_of, using
from arena_client.memory.storage import Storage, require_live
from arena_client.runtime.base import Runtime
from arena_client.transport.session import Acquired, Session
from arena_core.address_space import AddressSpace
from arena_core.address_space import Mapping as SegmentMapping
from arena_core.errors import CaptureError, OutOfMemoryError
from arena_core.sizes import ALIGNMENT, round_up
from arena_proto import arena_pb2 as pb
from arena_proto import limits


def publish(runtime: Runtime, name: str, contents: Mapping[str, Any]) -> None:
    runtime.require_open()
    runtime.resources.release_unused()
    limits.check_name(name, "a buffer's name")
    if not isinstance(contents, Mapping):
        raise TypeError(f"publish() takes a mapping of arrays, not {type(contents).__name__}")
    if len(contents) > limits.ARRAYS:
        raise ValueError(f"a buffer holds at most {limits.ARRAYS} arrays, not {len(contents)}")
    if runtime.heap.capturing(runtime.stream.handle):
        raise CaptureError("nothing can be published during a capture")
    device, session = runtime.device, runtime.session
    device.hooks.run()
    device.synchronize(None)

    with contextlib.ExitStack() as held:
        placed, size = [], 0
        for key, array in contents.items():
            source = _source(runtime, key, array, held)
            entry = pb.Array(
                key=key,
                dtype=source.dtype.name,
                shape=source.shape,
                offset=size,
                nbytes=source.nbytes,
            )
            placed.append((entry, source))
            size += round_up(source.nbytes, ALIGNMENT)
        space = AddressSpace(device)
        try:
            acquired, mapping = _begin(session, space, name, size)
        except OutOfMemoryError:
            # The broker has asked the other clients for their idle memory, but not this one.
            if not runtime.engine.trim(spare_reserved=True):
                raise
            acquired, mapping = _begin(session, space, name, size)
        draft = acquired.segment.id
        try:
            try:
                _copy(runtime, mapping.address, placed)
            finally:
                space.unmap(mapping)
            require_live(**{key: x for key, x in contents.items() if isinstance(x, Storage)})
            entries = [entry for entry, _ in placed]
            commit = pb.CommitPublishRequest(name=name, segment_id=draft, arrays=entries)
            runtime.require_open()
            session.call(commit, pb.CommitPublishResponse, nbytes=size, channel=acquired.channel)
        except BaseException as error:
            session.abandon(draft, error)
            raise
        session.forget(draft)


def _begin(
    session: Session, space: AddressSpace, name: str, size: int
) -> tuple[Acquired[pb.BeginPublishResponse], SegmentMapping]:
    request = pb.BeginPublishRequest(name=name, size=size)
    with session.acquire(request, pb.BeginPublishResponse, size) as acquired:
        return acquired, space.map_alone(acquired.segment)


def _source(runtime: Runtime, key: str, array: Any, held: contextlib.ExitStack) -> imports.Source:
    limits.check_name(key, "an array's key")
    if not isinstance(array, Storage):
        return imports.as_source(array, runtime.device)
    if handle_of(array).owner.device is not runtime.device:
        return imports.as_source(array.read(), runtime.device)
    this = held.enter_context(using(array, "publish()"))
    address = held.enter_context(this.owner.access.held(this.extent))
    return imports.Source(address, array.shape, array.dtype, True, None, array)


def _copy(runtime: Runtime, base: int, placed: list[tuple[pb.Array, imports.Source]]) -> None:
    device, stream = runtime.device, runtime.stream.handle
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


def unpublish(runtime: Runtime, name: str) -> None:
    runtime.require_open()
    runtime.resources.release_unused()
    request = pb.UnpublishRequest(name=limits.check_name(name, "a buffer's name"))
    runtime.session.call(request, pb.UnpublishResponse)
