"""The memory of an attached buffer: one read-only mapping, and a block for each array in it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from arena_client.runtime.base import Runtime
from arena_client.runtime.block_records import BlockRecords
from arena_client.runtime.owner import Owner
from arena_client.transport.session import Acquired
from arena_core import _native
from arena_core.access import Access
from arena_core.address_space import AddressSpace
from arena_core.engine import await_streams
from arena_core.errors import ArenaError
from arena_proto import arena_pb2 as pb

_WRITE_FAULT = (
    "arena-broker: this process wrote to the named buffer {!r}, which is attached read-only. "
    "Copy an array before changing it, or load a module with load_into()."
)
_GPU_FAULT = "arena-broker: the CPU touched the named buffer {!r}, which is in GPU memory."


class MappedBuffer(BlockRecords):
    """One version of a buffer, mapped for as long as a storage or a raw view needs it.

    Attributes:
        boot_id: The run of the broker that the version came from.
    """

    def __init__(self, runtime: Runtime, name: str, acquired: Acquired[pb.AttachResponse]) -> None:
        super().__init__(runtime.session, runtime.device, runtime.resources.alarm.ring)
        self.name = name
        self._space = AddressSpace(runtime.device)
        self.mapping = self._space.map_alone(acquired.segment, writable=False)
        self.note_version(acquired)
        sentence = _WRITE_FAULT if runtime.device.host_addressable else _GPU_FAULT
        self._named_range = _native.name_range(*self.mapping.span, sentence.format(name))
        self.unfreed: set[int] = set()
        self._used_streams = {runtime.stream.handle}
        self.stream_owners: list[object] = [runtime.stream]  # kept alive, as unmap() waits for them

    def note_version(self, acquired: Acquired[pb.AttachResponse]) -> None:
        self.segment_id = acquired.segment.id
        self.version = acquired.reply.version
        self.boot_id = acquired.channel.boot_id

    @contextlib.contextmanager
    def kept(self) -> Iterator[bool]:
        """Keep the memory mapped in the block. Yields False if it has been let go already."""
        held = next(filter(self.hold, self.unfreed.copy()), None)
        try:
            yield held is not None
        finally:
            if held is not None:
                self.drop_view(held)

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
        _native.forget_range(self._named_range)
        self._space.discard(self._space.all())


class ReadOnlyOwner(Owner):
    writable = False

    def __init__(self, runtime: Runtime, mapped: MappedBuffer) -> None:
        access, stream = Access(mapped, runtime.device), runtime.stream.handle
        super().__init__(mapped, access, stream, runtime.session, runtime.log)
        self._runtime = runtime  # a runtime that is collected closes its arena
        mapped.stream_owners.append(access.streams)
