"""Finds out which kinds of handle really work, by having a second process open one.

A device's attributes can claim support that it lacks, and no attribute covers IPC handles.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys

from arena_core.address_space import AddressSpace
from arena_core.children import with_search_paths
from arena_core.devices import open_device
from arena_core.devices.base import Device, Segment
from arena_core.errors import ArenaError

_MARK = b"arena-broker probe"
_TIMEOUT_SECONDS = 60


def why_not(device: Device, kind: str, *, read_back: bool = True) -> str | None:
    """Return why segments of this kind cannot be shared, or None if they can.

    Without ``read_back`` this process needs no CUDA context for a descriptor.
    """
    if kind not in device.handle_kinds():
        return "the device does not support it"
    try:
        segment = device.create(1, device.granularity, kind, zero=False, draft=False)
        try:
            return _share(device, segment, read_back)
        finally:
            device.destroy(segment, revoke=False)
    except (ArenaError, OSError, subprocess.TimeoutExpired) as error:
        return str(error)


def _share(device: Device, segment: Segment, read_back: bool) -> str | None:
    handle = segment.ipc_handle.hex() or str(segment.fd)
    child = subprocess.run(
        [sys.executable, "-m", __spec__.name, device.uuid, str(segment.size), handle],
        pass_fds=[] if segment.fd is None else [segment.fd],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_SECONDS,
        cwd="/",
        env=with_search_paths(os.environ),
    )
    if child.returncode:
        reason = child.stderr.strip().splitlines() or [f"it exited with status {child.returncode}"]
        return f"a second process could not open it: {reason[-1]}"
    if not read_back:
        return None
    space, seen = AddressSpace(device), ctypes.create_string_buffer(len(_MARK))
    mapping = space.map_alone(segment)
    try:
        device.read(ctypes.addressof(seen), mapping.address, len(_MARK))
    finally:
        space.unmap(mapping)
    return None if seen.raw == _MARK else "what a second process wrote did not arrive"


def _write_mark(uuid: str, size: str, handle: str) -> None:
    by_ipc = len(handle) == 128
    fd, ipc_handle = (None, bytes.fromhex(handle)) if by_ipc else (int(handle), b"")
    device = open_device(uuid)
    space, mark = AddressSpace(device), ctypes.create_string_buffer(_MARK)
    mapping = space.map_alone(Segment(1, int(size), fd, ipc_handle))
    device.write(mapping.address, ctypes.addressof(mark), len(_MARK))
    space.unmap(mapping)


if __name__ == "__main__":
    _write_mark(*sys.argv[1:])
