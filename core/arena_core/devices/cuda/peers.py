"""Gives GPUs access to mapped segments: the GPU that holds them, and its peers.

Enabling peer access does not cover mapped memory, which needs ``cuMemSetAccess`` for each GPU.
That makes every mapping slower, so a peer is admitted only once this process has a context on it.
Peers are looked for whenever a segment is mapped on any GPU, and when a framework asks.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Iterable

from arena_core.devices.cuda.driver import Context, Driver
from arena_core.errors import ArenaError, DeviceError

_log = logging.getLogger("arena")

_lock = threading.RLock()
_everyone: weakref.WeakSet[MappedRanges] = weakref.WeakSet()


class MappedRanges:
    """The ranges that one device object has mapped."""

    def __init__(self, context: Context, ordinal: int) -> None:
        self.ordinal = ordinal
        self.refusals: dict[int, ArenaError] = {}  # why the driver did not admit a peer
        self._context = context
        self._ranges: dict[int, tuple[int, bool]] = {}  # size, and whether it is writable
        self._admitted = [ordinal]
        self._considered = {ordinal}

    def add(self, address: int, size: int, writable: bool) -> None:
        with self._context.bound() as driver, _lock:
            _everyone.add(self)
            in_use = _gpus_in_use(driver)
            for ranges in list(_everyone):
                ranges.admit(in_use)
            _grant(driver, self._admitted, address, size, writable)
            self._ranges[address] = size, writable

    def remove(self, address: int) -> None:
        with _lock:
            self._ranges.pop(address, None)

    def admit(self, gpus: Iterable[int]) -> None:
        """Give those of these GPUs that can have it access to present and future ranges."""
        with _lock:
            for peer in set(gpus) - self._considered:
                try:
                    self._admit(peer)
                except ArenaError as error:
                    self.refusals[peer] = error
                    _log.warning("%s", _no_access(peer, self.ordinal, error))
                self._considered.add(peer)

    def _admit(self, peer: int) -> None:
        with self._context.bound() as driver:
            devices = (driver("cuDeviceGet", gpu) for gpu in (peer, self.ordinal))
            if driver("cuDeviceCanAccessPeer", *devices):
                # A finalizer may map or unmap at any point of this loop.
                done: set[int] = set()
                while waiting := self._ranges.keys() - done:
                    for address in waiting:
                        if extent := self._ranges.get(address):
                            _grant(driver, [peer], address, *extent)
                    done |= waiting
                self._admitted.append(peer)


def require_access(peer: int, owner: int) -> None:
    """Let kernels on ``peer`` use the segments of ``owner``, once peer access has been enabled."""
    with _lock:
        for ranges in list(_everyone):
            if ranges.ordinal == owner:
                ranges.admit([peer])
                if error := ranges.refusals.get(peer):
                    raise DeviceError(_no_access(peer, owner, error))


def require_peers(driver: Driver, gpu: int, others: Iterable[int]) -> None:
    """Refuse a GPU that cannot reach the others, for a framework that has no peer copy."""
    for other in set(others) - {gpu}:
        if not driver("cuDeviceCanAccessPeer", *(driver("cuDeviceGet", n) for n in (gpu, other))):
            raise DeviceError(
                f"CuPy cannot use cuda:{gpu} beside cuda:{other} in one process: they have no peer "
                "access, so it could not copy arena memory between them; use a process for each GPU"
            )


def _no_access(peer: int, owner: int, error: ArenaError) -> str:
    return f"cuda:{peer} cannot be given access to the arena on cuda:{owner}: {error}"


def _gpus_in_use(driver: Driver) -> list[int]:
    gpus = range(driver("cuDeviceGetCount"))
    return [n for n in gpus if driver("cuDevicePrimaryCtxGetState", driver("cuDeviceGet", n))[1]]


def _grant(driver: Driver, gpus: list[int], address: int, size: int, writable: bool) -> None:
    name = f"CU_MEM_ACCESS_FLAGS_PROT_{'READWRITE' if writable else 'READ'}"
    grants = [driver.locate(driver.api.CUmemAccessDesc(), gpu) for gpu in gpus]
    for grant in grants:
        grant.flags = getattr(driver.api.CUmemAccess_flags, name)
    driver("cuMemSetAccess", address, size, grants, len(grants))
