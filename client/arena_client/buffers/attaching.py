"""Maps a named buffer into this process, read-only, and maps newer versions in its place."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from arena_client.buffers import nesting, tensors
from arena_client.buffers.entries import shape_and_dtype
from arena_client.buffers.mapped import MappedBuffer, ReadOnlyOwner
from arena_client.buffers.waiting import Check, VersionTimeoutError, Wait
from arena_client.memory.storage import Storage
from arena_client.runtime import shapes
from arena_client.runtime.base import Runtime
from arena_client.runtime.block_records import Entry
from arena_client.transport.session import Acquired
from arena_core.devices.base import EVERY_STREAM
from arena_core.devices.cuda.owners import current_streams
from arena_core.errors import ArenaError, CaptureError, VersionError
from arena_core.interrupts import uninterrupted_methods
from arena_core.records import BlockInfo
from arena_proto import arena_pb2 as pb
from arena_proto import limits

# Each array's offset, size, shape and dtype, by its key.
_Layout = dict[str, tuple[int, int, tuple[int, ...], "shapes.Dtype"]]


@uninterrupted_methods()
class AttachedBuffer(dict[str, Any]):
    """What ``Arena.attach`` returns: what was published, with a read-only storage for each array.

    Attributes:
        name: The buffer's name.
    """

    def __init__(
        self,
        runtime: Runtime,
        mapped: MappedBuffer,
        layout: _Layout,
        structure: str,
        storages: dict[str, Storage],
    ) -> None:
        super().__init__(nesting.rebuild(structure, storages))
        self.name = mapped.name
        self._runtime = runtime
        self._mapped = mapped
        self._layout = layout
        self._structure = structure
        # A flat buffer is let go once its storages leave the dict, so only a nested one lists them.
        self._storages = storages if structure else None
        self._copies = tensors.Copies()
        self._refreshing = threading.RLock()

    @property
    def version(self) -> int:
        """The version that is mapped. It is 0 if the broker is too old to number versions."""
        return self._mapped.version

    def refresh(self, *, newer_than: int | None = None, timeout: float | None = None) -> int:
        """Map the newest version at the same addresses, with no copy, and return its number.

        It first waits for this process's work on the device. Raw views, loaded modules and
        captured graphs then read the new version. No other thread may use them meanwhile.

        With ``newer_than`` or ``timeout`` it waits for a version, as ``Arena.attach`` does.
        ``newer_than`` defaults to the version that is mapped.

        Raises:
            VersionError: The new version's arrays are laid out differently. The old one stays.
            TimeoutError: No such version came in time. It is an ArenaError too.
        """
        if newer_than is not None or timeout is not None:
            return wait_to_refresh(self, newer_than, timeout).finish()
        with contextlib.suppress(VersionTimeoutError):
            wait_to_refresh(self, None, 0).finish()
        return self.version

    def torch(self, *, copy: bool = False) -> dict[str, Any]:
        """Return the same dict with a tensor for each storage: a raw view, or a writable copy."""
        return tensors.as_tensors(self, copy=copy)

    def load_into(self, module: Any, key: str | None = None, *, strict: bool = True) -> None:
        """Make a PyTorch module use these arrays, or those under ``key``, and follow refreshes.

        Its parameters become read-only views that need no gradient, and stay tied. Small buffers,
        such as BatchNorm's statistics, become copies, because a forward pass may write to them.

        Raises:
            ValueError: A shape differs, or with ``strict`` a key does. The module is unchanged.
        """
        with self._refreshing:
            tensors.load(module, self if key is None else self[key], strict, self._copies)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy of it is a plain dict

    def _remap(self, check: Check) -> int:
        runtime, mapped = self._runtime, self._mapped
        with self._refreshing, mapped.kept() as kept:
            if self._layout and not kept:
                raise ArenaError(f"buffer {self.name!r} has been let go; attach it again")
            self._drain()
            with _acquire(runtime, self.name, check) as (acquired, layout):
                self._require_same_layout(acquired, layout)
                replaced = acquired.segment.id  # with no arrays, there is nothing to keep
                if kept:
                    replaced = mapped.segment_id
                    runtime.device.remap(mapped.mapping.address, acquired.segment)
                mapped.note_version(acquired)
            runtime.session.give_back([replaced])
            if self._storages is not None and acquired.reply.structure != self._structure:
                self._structure = acquired.reply.structure
                self.clear()
                self.update(nesting.rebuild(self._structure, self._storages))
            if self._copies.update():
                runtime.device.synchronize(None)
            return mapped.version

    def _drain(self) -> None:
        """Wait for every stream, since a raw view may be in use on any of them."""
        runtime, device = self._runtime, self._runtime.device
        current = current_streams(device.ordinal) if device.ordinal is not None else ()
        capturing = any(device.capturing(device.handle_of(each)) for each in current)
        if capturing or self._mapped.captured() or runtime.heap.capturing(EVERY_STREAM):
            raise CaptureError("a buffer cannot be refreshed during a capture")
        device.hooks.run()
        device.synchronize(None)

    def _require_same_layout(self, acquired: Acquired[pb.AttachResponse], layout: _Layout) -> None:
        if layout != self._layout:
            change = _difference(self._layout, layout)
        elif acquired.reply.structure and self._storages is None:
            change = "it holds more than a flat dict of arrays"
        else:
            return
        raise VersionError(
            f"version {acquired.reply.version} of buffer {self.name!r} cannot take the place of "
            f"version {self.version}, because {change}; attach it again"
        )


def attach(
    runtime: Runtime, name: str, newer_than: int | None = None, timeout: float | None = None
) -> AttachedBuffer:
    wait = wait_to_attach(runtime, name, newer_than=newer_than, timeout=timeout)
    return wait.finish() if wait else _attach(runtime, name, lambda _: None)


def wait_to_attach(
    runtime: Runtime, name: str, *, newer_than: int | None = None, timeout: float | None = None
) -> Wait[AttachedBuffer] | None:
    """Return the wait that these arguments ask for, if they ask for one."""
    if newer_than is None and timeout is None:
        return None
    newer_than = 0 if newer_than is None else newer_than
    return Wait(runtime, name, newer_than, timeout, partial(_attach, runtime, name))


def wait_to_refresh(
    buffer: AttachedBuffer, newer_than: int | None, timeout: float | None
) -> Wait[int]:
    runtime, mapped, remap = buffer._runtime, buffer._mapped, buffer._remap  # noqa: SLF001
    if mapped.mapping.opened:
        raise ArenaError(
            "refresh() needs descriptor segments, because memory shared by IPC handle cannot be "
            "mapped at a chosen address; attach the buffer again"
        )
    newer_than = buffer.version if newer_than is None else newer_than
    return Wait(runtime, buffer.name, newer_than, timeout, remap)


def _attach(runtime: Runtime, name: str, check: Check) -> AttachedBuffer:
    runtime.require_open()
    limits.check_name(name, "a buffer's name")
    if runtime.heap.capturing(runtime.stream.handle):
        raise CaptureError("nothing can be attached during a capture")
    with _acquire(runtime, name, check) as (acquired, layout):
        mapped = MappedBuffer(runtime, name, acquired)
    storages: dict[str, Storage] = {}
    try:
        owner = ReadOnlyOwner(runtime, mapped)
        for number, (key, (offset, nbytes, shape, dtype)) in enumerate(layout.items(), 1):
            address = mapped.mapping.address + offset
            info = BlockInfo(number, address, nbytes, persistent=True)
            mapped.entries[number] = Entry(info, [runtime.stream.handle])
            storages[key] = owner.wrap(number, address, nbytes, shape, dtype)
            mapped.unfreed.add(number)
    finally:
        runtime.resources.attachments.add(mapped)
        if not mapped.unfreed or not runtime.life.open:
            mapped.close(0, 0)
            runtime.resources.alarm.ring()
    runtime.require_open()
    return AttachedBuffer(runtime, mapped, layout, acquired.reply.structure, storages)


@contextlib.contextmanager
def _acquire(
    runtime: Runtime, name: str, check: Check
) -> Iterator[tuple[Acquired[pb.AttachResponse], _Layout]]:
    """Hold the current version and validate it. If the block raises, the hold is returned."""
    with runtime.session.acquire(pb.AttachRequest(name=name), pb.AttachResponse) as acquired:
        check(acquired)
        layout: _Layout = {}
        try:
            for entry in acquired.reply.arrays:
                part = f"array {entry.key!r}"
                layout[entry.key] = (entry.offset, entry.nbytes, *shape_and_dtype(entry))
            part = "the structure"
            nesting.rebuild(acquired.reply.structure, layout)
        except (TypeError, ValueError) as error:
            raise ArenaError(f"{part} of buffer {name!r} is malformed: {error}") from None
        yield acquired, layout


def _difference(old: _Layout, new: _Layout) -> str:
    def describe(layout: _Layout, key: str) -> str:
        return f"{layout[key][3]}{list(layout[key][2])}" if key in layout else "absent"

    for key in old | new:
        if describe(old, key) != describe(new, key):
            return f"array {key!r} was {describe(old, key)} and is {describe(new, key)}"
    moved = next(key for key in old if old[key] != new[key])
    return f"array {moved!r} has moved, as it does when other arrays are tied"
