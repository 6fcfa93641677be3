"""Copies arrays into a new version of a named buffer."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

from arena_client.buffers import nesting
from arena_client.buffers.entries import as_version, broker_too_old, shape_and_dtype
from arena_client.memory import imports
from arena_client.memory.handles import handle_of, using
from arena_client.memory.storage import Storage, require_live
from arena_client.runtime.base import Runtime
from arena_client.transport.session import Acquired
from arena_core.address_space import AddressSpace
from arena_core.address_space import Mapping as SegmentMapping
from arena_core.errors import CaptureError, OutOfMemoryError
from arena_core.sizes import ALIGNMENT, format_size, round_up
from arena_proto import arena_pb2 as pb
from arena_proto import limits

_SPARE_MESSAGE_BYTES = 1024  # for the fields that are set later, such as the token

_Placed = list[tuple[pb.Array, imports.Source]]


def publish(
    runtime: Runtime, name: str, contents: Mapping[str, Any], if_version: int | None = None
) -> int:
    runtime.require_open()
    runtime.resources.release_unused()
    limits.check_name(name, "a buffer's name")
    if_version = None if if_version is None else as_version(if_version, "if_version")
    if not isinstance(contents, Mapping):
        raise TypeError(f"publish() takes a mapping of arrays, not {type(contents).__name__}")
    if runtime.heap.capturing(runtime.stream.handle):
        raise CaptureError("nothing can be published during a capture")
    device, session = runtime.device, runtime.session
    device.hooks.run()
    device.synchronize(None)
    arrays, structure = nesting.flatten(contents)
    arrays = {key: getattr(each, "blocking", each) for key, each in arrays.items()}  # aio's too

    with contextlib.ExitStack() as held:
        entries, placed, size = _place(runtime, arrays, held)
        commit = pb.CommitPublishRequest(
            name=name, arrays=entries, if_version=if_version, structure=structure
        )
        if commit.ByteSize() > limits.MESSAGE_BYTES - _SPARE_MESSAGE_BYTES:
            raise ValueError(
                f"the keys and plain values take {format_size(commit.ByteSize())}, over the limit "
                f"of {format_size(limits.MESSAGE_BYTES)}; publish long lists as arrays"
            )
        space = AddressSpace(device)
        try:
            acquired, mapping = _begin(runtime, space, commit, size)
        except OutOfMemoryError:
            # The broker has asked the other clients for their idle memory, but not this one.
            if not runtime.engine.trim(spare_reserved=True):
                raise
            acquired, mapping = _begin(runtime, space, commit, size)
        commit.segment_id = draft = acquired.segment.id
        try:
            try:
                _copy(runtime, mapping.address, placed)
            finally:
                space.unmap(mapping)
            require_live(**{key: x for key, x in arrays.items() if isinstance(x, Storage)})
            runtime.require_open()
            channel = acquired.channel
            reply = session.call(commit, pb.CommitPublishResponse, nbytes=size, channel=channel)
        except BaseException as error:
            session.abandon(draft, error)
            raise
        session.forget(draft)
    return reply.version


def _begin(
    runtime: Runtime, space: AddressSpace, commit: pb.CommitPublishRequest, size: int
) -> tuple[Acquired[pb.BeginPublishResponse], SegmentMapping]:
    if_version = commit.if_version if commit.HasField("if_version") else None
    request = pb.BeginPublishRequest(name=commit.name, size=size, if_version=if_version)
    with runtime.session.acquire(request, pb.BeginPublishResponse, size) as acquired:
        if not acquired.reply.numbered and (if_version is not None or commit.structure):
            raise broker_too_old(
                runtime, "a nested checkpoint" if commit.structure else "if_version"
            )
        return acquired, space.map_alone(acquired.segment)


def _place(
    runtime: Runtime, arrays: dict[str, Any], held: contextlib.ExitStack
) -> tuple[list[pb.Array], _Placed, int]:
    """Return each array's entry, the copies to make, and the size of the segment.

    Arrays lie in the order of their keys, so that the order in which they are given does not
    change the layout that ``refresh`` compares.
    """
    entries: dict[str, pb.Array] = {}
    stored: dict[object, tuple[pb.Array, imports.Source]] = {}
    size = 0
    for key, array in sorted(arrays.items()):
        try:
            limits.check_name(key, "an array's key")
            if (identity := _identity(array)) not in stored:
                source = _source(runtime, array, held)
                dtype, shape, nbytes = source.dtype.name, source.shape, source.nbytes
                entry = pb.Array(dtype=dtype, shape=shape, offset=size, nbytes=nbytes)
                shape_and_dtype(entry)
                if nbytes and not source.address:
                    raise TypeError(f"a {type(array).__name__} has no data of its own")
                stored[identity] = entry, source
                size += round_up(nbytes, ALIGNMENT)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"cannot publish {key!r:.300}: {error}") from error
        entries[key] = pb.Array(key=key)
        entries[key].MergeFrom(stored[identity][0])
    return [entries[key] for key in arrays], list(stored.values()), size


def _identity(array: Any) -> object:
    """Return a value that is equal for tied arrays: the same view of the same memory."""
    torch, cupy, numpy = map(sys.modules.get, ("torch", "cupy", "numpy"))
    if torch and isinstance(array, torch.Tensor) and array.layout == torch.strided:
        view = array.stride(), array.is_conj(), array.is_neg()
        return array.device, array.data_ptr(), array.shape, array.dtype, view
    if cupy and isinstance(array, cupy.ndarray):
        return "cupy", array.data.ptr, array.shape, array.dtype, array.strides
    if numpy and type(array) in (numpy.ndarray, numpy.memmap):
        return "numpy", array.ctypes.data, array.shape, array.dtype, array.strides
    if isinstance(array, Storage) and array.alive:
        return "storage", array.ptr, array.shape, array.dtype
    return object()  # Python shares equal numbers by chance, so they are never tied


def _source(runtime: Runtime, array: Any, held: contextlib.ExitStack) -> imports.Source:
    if not isinstance(array, Storage):
        return imports.as_source(array, runtime.device)
    if handle_of(array).owner.device is not runtime.device:
        return imports.as_source(array.read(), runtime.device)
    this = held.enter_context(using(array, "publish()"))
    address = held.enter_context(this.owner.access.held(this.extent))
    return imports.Source(address, array.shape, array.dtype, True, None, array)


def _copy(runtime: Runtime, base: int, placed: _Placed) -> None:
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
