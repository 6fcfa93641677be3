"""The hook for PyTorch's CUDA tensors. Its entry points are native: core/native/hooks/torch.cpp.

PyTorch accepts a new allocator only before it starts CUDA, and never gives the old one back. So
the hook is installed once, and all that changes afterwards is which arena serves each GPU.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from arena_client.frameworks.torch import limits, symbols
from arena_client.frameworks.torch.fraction import Fractions
from arena_client.frameworks.torch.graphs import GraphPools
from arena_client.frameworks.torch.history import History
from arena_client.frameworks.torch.snapshot import snapshot
from arena_client.frameworks.torch.stats import Statistics, pool_for
from arena_client.runtime.lease import LeaseRuntime
from arena_core import _native
from arena_core.devices.cuda import peers
from arena_core.errors import ArenaError

_SETTERS = {
    "set_record_stream_fn": "arena_torch_record_stream",
    "set_reset_fn": "arena_torch_empty_cache",
    "set_begin_allocate_to_pool": "arena_torch_begin_pool",
    "set_end_allocate_to_pool_fn": "arena_torch_end_pool",
    "set_release_pool": "arena_torch_release_pool",
}


class Delegate:
    """Answers the native entry points. Arenas are found by ``find(gpu)``, or given to ``serve``."""

    def __init__(self, torch: Any, addresses: dict[str, int]) -> None:
        """Give the native hook its callbacks, and replace PyTorch's functions about memory."""
        self.find: Callable[[int], LeaseRuntime] | None = None
        self.runtimes: dict[int, LeaseRuntime] = {}
        self._history = History(torch)
        self._statistics = Statistics(torch, self.runtimes, self._history.record)
        self._fractions = Fractions(torch)
        self._observers: list[Callable[[int, int, int, int], object]] = []
        self._torch = torch
        self._pools = GraphPools(torch, self.find_runtime)
        self._finding = threading.RLock()
        callbacks = (  # in the order of Callbacks in torch.cpp
            self.find_runtime,
            self._empty_cache,
            self._pools.begin,
            self._pools.end,
            self._pools.release,
            self._largest_block,
            peers.require_access,
            self._refused,
            self._history.traced,
        )
        # atexit drops its arguments after the last handler has run, just before Python stops
        # other threads. Dropping this one ends the native hook's calls into Python.
        atexit.register(id, _native.connect_torch(addresses, callbacks))
        torch._C._cuda_memorySnapshot = self._snapshot
        torch._C._cuda_attach_out_of_memory_observer = self._observers.append

    def serve(self, runtime: LeaseRuntime) -> None:
        gpu = runtime.device.ordinal
        assert gpu is not None

        def grow(size: int, stream: int) -> None:
            runtime.device.adopt_thread()  # programs allocate a tensor to start using the driver
            try:
                unlimited = functools.partial(runtime.make_room, size, stream)
                self._fractions.grow_within(gpu, runtime.engine, size, unlimited)
            finally:
                self._statistics.update_segments(gpu, pool_for(size))

        _native.serve_torch(gpu, runtime, grow)
        self.runtimes[gpu] = runtime

    def find_runtime(self, gpu: int) -> LeaseRuntime:
        with self._finding:
            runtime = self.runtimes.get(gpu)
            if runtime and runtime.heap.usable:
                return runtime
            if self.find:
                runtime = self.find(gpu)
                runtime.require_open()
                self.serve(runtime)
                return runtime
            why = "it has no arena"
            if runtime:
                failure = runtime.life.failure() or "it is closed"
                why = f"its arena can no longer be used ({failure})"
            raise ArenaError(
                f"PyTorch cannot allocate on cuda:{gpu}, because {why}, and its own allocator "
                "cannot be put back; enter use('torch') on an open arena for that GPU"
            )

    def _largest_block(self, gpu: int) -> int:
        """Return the largest workspace that cuDNN's autotuner may try."""
        runtime = self.find_runtime(gpu)
        counters, (free, total) = runtime.heap.reports.counters(), runtime.engine.device.memory()
        limit = min(runtime.session.terms.quota, self._fractions.limit(gpu, total))
        return max(counters["largest_free_bytes"], min(free, limit - counters["reserved_bytes"]))

    def _refused(self, gpu: int, size: int, stream: int) -> None:
        self._statistics.count(gpu, "num_ooms", "num_alloc_retries", "num_sync_all_streams")
        free, total = self._torch.cuda.mem_get_info(gpu)
        self._history.record_refusal(gpu, size, stream, free)
        for observer in self._observers:
            observer(gpu, size, self._fractions.limit(gpu, total), free)

    def _snapshot(self, request: tuple[int, ...] | None = None) -> dict[str, Any]:
        for gpu in list(self.runtimes):
            self._statistics.update_segments(gpu)
        return snapshot(self.runtimes, self._history, self._torch.cuda.device_count(), request)

    def _empty_cache(self) -> None:
        self._pools.release_finished()
        for gpu, runtime in list(self.runtimes.items()):
            if runtime.heap.usable:
                with contextlib.suppress(ArenaError):  # no broker to give it to
                    runtime.engine.trim(spare_reserved=True)
                self._statistics.count(gpu, "num_sync_all_streams")
                self._statistics.update_segments(gpu)


@functools.cache
def install() -> Delegate:
    """Replace PyTorch's CUDA allocator for the rest of the process.

    Raises:
        ArenaError: That cannot be done. The message says why.
    """
    import torch

    if not torch.backends.cuda.is_built() or torch.version.hip:
        raise ArenaError(
            f"PyTorch {torch.__version__} was built without CUDA; its CPU tensors can go to an "
            "arena with device='host'"
        )
    too_late = "PyTorch has started CUDA already; its allocator can be replaced only before that"
    if torch.cuda.is_initialized():
        raise ArenaError(too_late)

    memory, path = torch.cuda.memory, _native.__file__
    allocator = memory.CUDAPluggableAllocator(path, "arena_torch_alloc", "arena_torch_free")
    library = ctypes.CDLL(path)
    for setter, symbol in _SETTERS.items():
        getattr(allocator.allocator(), setter)(symbols.address(library, symbol))
    try:
        memory.change_current_allocator(allocator)
    except RuntimeError as error:
        raise ArenaError(f"{too_late}, and only once ({error})") from error

    limits.install(torch)
    return Delegate(torch, symbols.link(torch, library))


@contextlib.contextmanager
def use(runtime: LeaseRuntime) -> Iterator[None]:
    """Serve every thread. The arena goes on serving afterwards, unless another one did before."""
    delegate = install()
    assert runtime.device.ordinal is not None
    outer = delegate.runtimes.get(runtime.device.ordinal)
    delegate.serve(runtime)
    try:
        yield
    finally:
        if outer and outer.heap.usable:
            delegate.serve(outer)
