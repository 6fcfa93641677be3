"""CUDA segments: virtual memory that travels as a descriptor, and legacy IPC handles."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from typing import Any

from arena_core.devices.base import Device, Segment
from arena_core.devices.cuda.driver import Context, Driver
from arena_core.devices.cuda.peers import MappedRanges
from arena_core.errors import ArenaError
from arena_core.sizes import MIB

_IPC_HANDLE_BYTES = 64
_IPC_GRANULARITY = 2 * MIB  # a smaller allocation would expose the rest of its backing block


class CudaSegments(Device):
    """The half of the CUDA device that makes and maps memory."""

    ordinal: int

    def __init__(self, driver: Driver, ordinal: int) -> None:
        super().__init__()
        self.ordinal = ordinal
        self.driver = driver
        self._device = driver("cuDeviceGet", ordinal)
        self.context = Context(driver, self._device)
        self._ranges = MappedRanges(self.context, ordinal)
        self._posix = driver.api.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self.granularity = _IPC_GRANULARITY
        if "fd" in self.handle_kinds():
            least = driver.api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            asked = int(driver("cuMemGetAllocationGranularity", self._properties(), least))
            self.granularity = max(self.granularity, asked)

    def attribute(self, name: str) -> int:
        key = getattr(self.driver.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.driver("cuDeviceGetAttribute", key, self._device))

    def handle_kinds(self) -> list[str]:
        needs = {
            "fd": (
                "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED",
                "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED",
            ),
            "ipc": ("UNIFIED_ADDRESSING", "IPC_EVENT_SUPPORTED"),
        }
        return [kind for kind, names in needs.items() if all(map(self.attribute, names))]

    def _properties(self) -> Any:
        properties = self.driver.locate(self.driver.api.CUmemAllocationProp(), self.ordinal)
        properties.type = self.driver.api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = self._posix
        # Without this flag, network cards cannot reach the memory. A GPU that lacks it refuses it.
        rdma = self.attribute("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED")
        properties.allocFlags.gpuDirectRDMACapable = rdma
        return properties

    def create(self, segment_id: int, size: int, kind: str, *, zero: bool, draft: bool) -> Segment:
        with contextlib.ExitStack() as undo:
            make = self._create_descriptor if kind == "fd" else self._create_ipc
            segment = make(segment_id, size, undo)
            if zero:
                self._zero(segment)
            undo.pop_all()
        return segment

    def _create_descriptor(self, segment_id: int, size: int, undo: contextlib.ExitStack) -> Segment:
        # None of this needs a context, so a broker that does not zero segments never makes one.
        handle = int(self.driver("cuMemCreate", size, self._properties(), 0))
        undo.callback(self.driver.api.cuMemRelease, handle)
        fd = int(self.driver("cuMemExportToShareableHandle", handle, self._posix, 0))
        undo.callback(os.close, fd)
        os.set_inheritable(fd, False)
        return Segment(segment_id, size, fd=fd, origin=handle)

    def _create_ipc(self, segment_id: int, size: int, undo: contextlib.ExitStack) -> Segment:
        with self.context.bound() as driver:
            address = int(driver("cuMemAlloc", size))
            undo.callback(self.context.call, "cuMemFree", address)
            handle = driver("cuIpcGetMemHandle", address)
        # Not every release of the bindings has the handle's `reserved` field.
        raw = ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)
        return Segment(segment_id, size, ipc_handle=raw, origin=address)

    def _zero(self, segment: Segment) -> None:
        with contextlib.ExitStack() as undo:
            address = segment.origin
            if segment.fd is not None:
                address = self.reserve(segment.size)
                undo.callback(self.unreserve, address, segment.size)
                self.map(address, segment)
                undo.callback(self.unmap, address, segment.size)
            self.fill(address, segment.size, b"\0", self._transfers)
            self.synchronize([self._transfers])

    @functools.cached_property
    def _transfers(self) -> int:
        """A stream for blocking copies alone, so that they never queue behind other work."""
        return self.context.new_stream()

    def destroy(self, segment: Segment, *, revoke: bool) -> None:
        if segment.fd is None:
            self.context.call("cuMemFree", segment.origin)
        else:
            os.close(segment.fd)
            self.driver("cuMemRelease", segment.origin)

    def reserve(self, size: int) -> int:
        return int(self.context.call("cuMemAddressReserve", size, self.granularity, 0, 0))

    def unreserve(self, address: int, size: int) -> None:
        self.context.call("cuMemAddressFree", address, size)

    def map(self, address: int, segment: Segment, *, writable: bool = True) -> None:
        if segment.fd is None:
            raise ArenaError("private pages exist on the host device only")
        with self.context.bound() as driver:
            handle = driver("cuMemImportFromShareableHandle", int(segment.fd), self._posix)
            try:
                self._map_handle(address, segment.size, handle, writable)
            finally:
                driver("cuMemRelease", handle)  # the mapping keeps the memory

    def _map_handle(self, address: int, size: int, handle: object, writable: bool) -> None:
        self.driver("cuMemMap", address, size, 0, handle, 0)
        try:
            self._ranges.add(address, size, writable)
        except ArenaError:
            self.driver.api.cuMemUnmap(address, size)
            raise

    def remap(self, address: int, segment: Segment) -> None:
        # CUDA cannot map over a mapping, so the old memory is held until the new is in place.
        with self.context.bound() as driver, contextlib.ExitStack() as cleanup:
            old = driver("cuMemRetainAllocationHandle", address)
            cleanup.callback(driver, "cuMemRelease", old)
            self.unmap(address, segment.size)
            try:
                self.map(address, segment, writable=False)
            except ArenaError:
                self._map_handle(address, segment.size, old, writable=False)
                raise

    def unmap(self, address: int, size: int) -> None:
        with self.context.bound() as driver:
            self._ranges.remove(address)
            driver("cuMemUnmap", address, size)

    def open_ipc(self, segment: Segment) -> int:
        if len(segment.ipc_handle) != _IPC_HANDLE_BYTES:
            raise ArenaError(f"an IPC handle has 64 bytes, not {len(segment.ipc_handle)}")
        with self.context.bound() as driver:
            handle = driver.api.CUipcMemHandle()
            ctypes.memmove(handle.getPtr(), segment.ipc_handle, _IPC_HANDLE_BYTES)
            lazy = driver.api.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            return int(driver("cuIpcOpenMemHandle", handle, lazy))

    def close_ipc(self, address: int) -> None:
        self.context.call("cuIpcCloseMemHandle", address)
