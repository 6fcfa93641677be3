"""The system calls behind host segments, where Python's own modules lack them."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from pathlib import Path

from arena_core import linux

HUGE_PAGE = 2 << 20
_POPULATE_BYTES = 8 << 20

# From the kernel's headers. They are the same on x86-64 and arm64.
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MADV_COLLAPSE = 25
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long)


def _mmap(address: int, size: int, protection: int, flags: int, fd: int = -1, at: int = 0) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, fd, at)
    if mapped == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"mmap of {size} bytes: {os.strerror(code)}")
    return mapped


def create(name: str, size: int, *, draft: bool = False) -> int:
    """Return a memfd whose pages are committed and whose size is sealed."""
    fd = linux.memfd_create(name)
    try:
        if size >= HUGE_PAGE:
            _prefer_huge_pages(fd, size)
        os.posix_fallocate(fd, 0, size)
        # Without the last seal, a client could add one that stops its pages being taken back.
        final = 0 if draft else linux.SEAL_SEAL
        linux.add_seals(fd, linux.SEAL_SHRINK | linux.SEAL_GROW | final)
    except OSError:
        os.close(fd)
        raise
    return fd


def _prefer_huge_pages(fd: int, size: int) -> None:
    """Back an empty memfd with huge pages, which are far cheaper to make, map and free.

    Most systems give shared memory none unless asked in this way, which needs Linux 6.1 and one
    page present in each huge page's range. Ranges that get none are left to ordinary pages.
    """
    os.ftruncate(fd, size)
    for at in range(0, size, HUGE_PAGE):
        os.posix_fallocate(fd, at, 1)
    address = reserve(size)
    try:
        map_shared(address, size, fd, writable=False)
        _libc.madvise(address, size, _MADV_COLLAPSE)
    finally:
        unreserve(address, size)


def freeze(fd: int) -> None:
    # Linux has this seal from 5.1. Before that, readers' read-only mappings are the guard.
    with contextlib.suppress(OSError):
        linux.add_seals(fd, linux.SEAL_FUTURE_WRITE | linux.SEAL_SEAL)


def revoke(fd: int, size: int) -> None:
    """Free a memfd's pages under every mapping, such as a forked child's. They then read zero."""
    _libc.fallocate(fd, _PUNCH_HOLE, 0, size)


def reserve(size: int) -> int:
    start = _mmap(0, size + HUGE_PAGE, 0, _ANONYMOUS | _MAP_NORESERVE)
    skipped = -start % HUGE_PAGE
    if skipped:
        unreserve(start, skipped)
    unreserve(start + skipped + size, HUGE_PAGE - skipped)
    return start + skipped


def unreserve(address: int, size: int) -> None:
    _libc.munmap(address, size)


def map_shared(address: int, size: int, fd: int, *, writable: bool) -> None:
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if not writable:
        _mmap(address, size, mmap.PROT_READ, flags, fd)
        return
    # A writer will touch every page, and one call maps many faster than a fault for each. That
    # holds the lock which every other thread needs to map anything, so it is done in pieces.
    try:
        for at in range(0, size, _POPULATE_BYTES):
            piece = min(_POPULATE_BYTES, size - at)
            _mmap(address + at, piece, _READ_WRITE, flags | mmap.MAP_POPULATE, fd, at)
    except OSError:
        unmap(address, size)
        raise


def map_private(address: int, size: int) -> None:
    _mmap(address, size, _READ_WRITE, _ANONYMOUS | _MAP_FIXED)
    _libc.madvise(address, size, mmap.MADV_HUGEPAGE)


def unmap(address: int, size: int) -> None:
    _mmap(address, size, 0, _ANONYMOUS | _MAP_NORESERVE | _MAP_FIXED)


def system_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Return the available and the total bytes, within the limits of this process's cgroups."""
    figures = _read_table(root / "proc/meminfo")
    available, total = figures["MemAvailable:"] * 1024, figures["MemTotal:"] * 1024
    for folder, limit_name, usage_name in _memory_cgroups(root):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limit = int((folder / limit_name).read_text())
            used = int((folder / usage_name).read_text())
            stat = _read_table(folder / "memory.stat")
            cache = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in _FILE_CACHE)
            available, total = min(available, max(limit - used + cache, 0)), min(total, limit)
    return available, total


_FILE_CACHE = ("inactive_file", "active_file")


def _read_table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1}


def _memory_cgroups(root: Path) -> list[tuple[Path, str, str]]:
    try:
        entries = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    found = []
    for entry in entries:
        _, controllers, path = entry.split(":", 2)
        if not controllers:
            mount, names = "", ("memory.max", "memory.current")
        elif "memory" in controllers.split(","):
            mount, names = "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes")
        else:
            continue
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            found.append((root / "sys/fs/cgroup" / mount / each, *names))
    return found
