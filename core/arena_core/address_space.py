"""Where a process maps an arena's segments.

Descriptor and private segments go side by side in a region, a reserved range of addresses, so
that free space merges across them. A segment with an IPC handle lands where the driver puts it,
and is a region by itself.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from arena_core import linux
from arena_core.devices.base import Device, Segment
from arena_core.errors import ArenaError, DeviceError, OutOfMemoryError
from arena_core.sizes import format_size
from arena_core.spans import Span, subtract


def modest_region() -> int:
    """Return the most addresses to reserve ahead of need. `ulimit -v` counts them as memory."""
    left = linux.addresses_left()
    return sys.maxsize if left is None else left // 4


@dataclass(eq=False)
class Region:
    base: int
    size: int
    reserved: bool  # False for an IPC segment's
    spans: set[Span] = field(default_factory=set)  # of its mappings
    extent: int = 0  # the end of the highest mapping that it has ever had

    @property
    def top(self) -> int:
        return max(self.spans)[1]

    def unmapped(self, end: int) -> list[Span]:
        """Return the spans below ``end`` that have no mapping, the lowest first."""
        return subtract([(self.base, end)], self.spans)


@dataclass(frozen=True, eq=False)
class Mapping:
    segment_id: int
    address: int
    size: int
    private: bool
    region: Region
    opened: bool = False  # through an IPC handle

    @property
    def span(self) -> tuple[int, int]:
        return self.address, self.address + self.size

    def overlaps(self, begin: int, end: int) -> bool:
        return begin < self.address + self.size and self.address < end


class AddressSpace:
    """The segments that one arena has mapped. It has no lock, so the caller must hold one."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.mappings: dict[int, Mapping] = {}  # by segment id

    def new_region(self, size: int) -> Region:
        """Reserve addresses. They are released with their last mapping."""
        try:
            return Region(self._device.reserve(size), size, reserved=True)
        except (OSError, ArenaError) as error:
            if (left := linux.addresses_left()) is None or getattr(error, "sticky", False):
                raise
            raise OutOfMemoryError(
                f"this process needs {format_size(size)} of addresses, and its `ulimit -v` leaves "
                f"it {format_size(left)}",
                requested=size,
            ) from None

    def map(self, segment: Segment, region: Region, address: int, writable: bool = True) -> Mapping:
        try:
            self._device.map(address, segment, writable=writable)
        except BaseException:
            self._release_if_empty(region)
            raise
        return self._add(Mapping(segment.id, address, segment.size, segment.private, region))

    def map_alone(self, segment: Segment, writable: bool = True) -> Mapping:
        if not segment.ipc_handle:
            region = self.new_region(segment.size)
            return self.map(segment, region, region.base, writable)
        # The process that made an IPC handle cannot open it, and has no need to.
        address = segment.origin or self._device.open_ipc(segment)
        region = Region(address, segment.size, reserved=False)
        return self._add(
            Mapping(segment.id, address, segment.size, False, region, opened=not segment.origin)
        )

    def unmap(self, mapping: Mapping) -> None:
        del self.mappings[mapping.segment_id]
        mapping.region.spans.remove(mapping.span)
        if mapping.opened:
            self._device.close_ipc(mapping.address)
        elif mapping.region.reserved:
            self._device.unmap(mapping.address, mapping.size)
            self._release_if_empty(mapping.region)

    def vacate(self, mapping: Mapping) -> None:
        """Unmap a segment, but keep its place in its region for ``refill``."""
        with contextlib.suppress(DeviceError):  # a failed device has lost the memory anyway
            self._device.unmap(mapping.address, mapping.size)
        del self.mappings[mapping.segment_id]

    def refill(self, vacated: Mapping, segment: Segment) -> None:
        self._device.map(vacated.address, segment)
        self.mappings[segment.id] = replace(vacated, segment_id=segment.id)

    def all(self) -> list[Mapping]:
        return list(self.mappings.values())

    def discard(self, mappings: Iterable[Mapping]) -> None:
        """Unmap these. A failed device raises nothing, since it has lost the memory anyway."""
        for mapping in mappings:
            with contextlib.suppress(DeviceError):
                self.unmap(mapping)

    def outside(self, spans: Sequence[tuple[int, int]]) -> list[Mapping]:
        """Return the mappings that lie under none of these spans."""
        return [m for m in self.all() if not any(m.overlaps(*span) for span in spans)]

    def at(self, address: int) -> Mapping | None:
        return next((each for each in self.all() if each.overlaps(address, address + 1)), None)

    def _add(self, mapping: Mapping) -> Mapping:
        mapping.region.spans.add(mapping.span)
        mapping.region.extent = max(mapping.region.extent, mapping.span[1])
        self.mappings[mapping.segment_id] = mapping
        return mapping

    def _release_if_empty(self, region: Region) -> None:
        if not region.spans:
            self._device.unreserve(region.base, region.size)
