"""Watches PyTorch's own CUDA allocator, which goes on placing every tensor.

The native half is core/native/hooks/torch_watch.cpp. Each GPU has an arena that holds no tensors.
It keeps their figures, call sites and trace, and its account with the broker counts their memory.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

from arena_client.frameworks.torch import symbols
from arena_client.runtime.charges import Charges
from arena_client.runtime.lease import LeaseRuntime
from arena_core import _native
from arena_core.errors import ArenaError
from arena_core.sizes import MIB

_log = logging.getLogger("arena")

_LEAST_SEGMENT = 20 * MIB  # that PyTorch takes for a tensor of over 1 MiB


class _Cache:
    """PyTorch's memory on one GPU. The arena's listener calls ``settle`` and ``trim``."""

    def __init__(self, torch: Any, gpu: int, runtime: LeaseRuntime) -> None:
        self.runtime = runtime
        self.charges = Charges(runtime.session, functools.partial(_native.watched_bytes, gpu))
        self.settle = self.charges.release_excess
        self._torch = torch
        self._gpu = gpu

    def trim(self) -> None:
        # PyTorch itself keeps its cache while another thread captures. A failed GPU raises.
        with contextlib.suppress(RuntimeError):
            self._torch._C._cuda_setDevice(self._gpu)  # or a new thread would start up GPU 0
            if not self._torch._C._cuda_isCurrentStreamCapturing():
                self._torch._C._cuda_emptyCache()
        self.settle()


class Watcher:
    """Answers the native wrappers. ``find(gpu)`` gives the arena that is to watch a GPU."""

    def __init__(self, torch: Any) -> None:
        self.find: Callable[[int], LeaseRuntime] | None = None
        self._torch = torch
        self._caches: dict[int, _Cache] = {}
        self._opening = threading.RLock()
        table = symbols.StockAllocator(torch)
        # In the order of Callbacks in torch_watch.cpp.
        callbacks = (
            self._open,
            self._charge,
            self._trim,
            self._make_room,
            self._add_stream,
            self._misread,
        )
        wrappers, connection = _native.connect_torch_watch(table.addresses, callbacks)
        atexit.register(id, connection)  # as in cuda.py, dropping it ends the calls into Python
        table.replace(wrappers)

    def _open(self, gpu: int) -> None:
        assert self.find
        with self._opening:
            if (cache := self._caches.get(gpu)) and cache.runtime.heap.usable:
                return
            runtime = self.find(gpu)
            runtime.require_open()
            cache = self._caches[gpu] = _Cache(self._torch, gpu, runtime)
            _native.watch_torch(gpu, runtime, runtime.resources.alarm.fd)
            runtime.listener.caches.append(cache)
            runtime.resources.on_close.append(cache.charges.release_all)

    def _charge(self, gpu: int) -> None:
        self._caches[gpu].charges.cover()

    def _trim(self, gpu: int) -> None:
        self._caches[gpu].trim()

    def _make_room(self, gpu: int, nbytes: int) -> bool:
        """Ask the broker for room, and return whether that has freed any of the GPU's memory."""
        cache = self._caches[gpu]
        memory = cache.runtime.engine.device.memory
        try:
            before, _ = memory()
            cache.charges.cover(max(nbytes, _LEAST_SEGMENT))
            return memory()[0] > before
        except ArenaError:
            return False
        finally:
            cache.runtime.resources.alarm.ring()  # in case PyTorch does not take the room

    def _add_stream(self, gpu: int, stream: int) -> None:
        self._caches[gpu].runtime.engine.add_framework_stream(stream)

    def _misread(self) -> None:
        _log.warning(
            "PyTorch's CUDA tensors are not watched from here on: its allocator has its cache "
            "turned off, or PyTorch %s reports allocations in an unknown form",
            self._torch.__version__,
        )


@functools.cache
def install() -> Watcher:
    """Watch PyTorch's CUDA allocator for the rest of the process.

    Raises:
        ArenaError: That cannot be done. The message says why.
    """
    import torch

    if not torch.backends.cuda.is_built() or torch.version.hip:
        raise ArenaError(f"PyTorch {torch.__version__} was built without CUDA")
    if torch.cuda.is_initialized():
        raise ArenaError("PyTorch has started CUDA already, and watching must begin before that")
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise ArenaError(f"only PyTorch's native allocator can be watched, and not {backend}")
    return Watcher(torch)
