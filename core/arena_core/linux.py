"""Linux calls that some builds of Python lack, made through the C library.

conda-forge builds Python against an old C library, so its ``os`` and ``fcntl`` modules have no
``memfd_create``, ``pidfd_open`` or seal constants, whatever the machine itself supports.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import resource

# From the kernel's headers. They are the same on x86-64 and arm64.
SEAL_SEAL, SEAL_SHRINK, SEAL_GROW, SEAL_WRITE, SEAL_FUTURE_WRITE = 0x1, 0x2, 0x4, 0x8, 0x10
_ADD_SEALS = 1033
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 0x1, 0x2
_AT_FDCWD, _RENAME_EXCHANGE = -100, 0x2
_SYS_PIDFD_OPEN = 434  # glibc has had a function for it only since 2.36

_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    """Return a file in memory that accepts seals and is closed on exec."""
    return _checked(_libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def exchange(first: os.PathLike[str], second: os.PathLike[str]) -> None:
    """Swap the names of two files in one step."""
    names = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    _checked(_libc.renameat2(*names, _RENAME_EXCHANGE))


def add_seals(fd: int, seals: int) -> None:
    fcntl.fcntl(fd, _ADD_SEALS, seals)


def pidfd_open(pid: int) -> int:
    """Return a descriptor that becomes readable when the process ends."""
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def addresses_left() -> int | None:
    """Return how many more bytes `ulimit -v` lets this process map, or None if it sets no limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return None
    with open("/proc/self/statm", "rb") as figures:
        return max(limit - int(figures.read().split()[0]) * resource.getpagesize(), 0)


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
