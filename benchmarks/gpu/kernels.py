"""The fill and check kernels, beside the driver's own memset and copy."""

import ctypes
import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np

import arena_client as ac
from arena_core.devices.cuda.device import CudaDevice
from arena_core.policy import POISON_WORDS
from benchmarks.gpu import SCALES
from benchmarks.harness import Row, Trial, at_least, compare, interleave, size_name

# As in span_batch.h. The kernels' results are verified before they are timed.
_SPANS, _THREADS, _TILE = 200, 256, 16384
_MAX_GRID = 1 << 16
_WORD = POISON_WORDS["nan"]
_INTACT = 2**64 - 1
_REPEAT = 10


class _SpanBatch(ctypes.Structure):
    _fields_ = (
        ("begin", ctypes.c_uint64 * _SPANS),
        ("end", ctypes.c_uint64 * _SPANS),
        ("tiles_through", ctypes.c_uint32 * _SPANS),
        ("count", ctypes.c_uint32),
        ("word", ctypes.c_uint32),
    )


def _batches(address: int, nbytes: int, count: int) -> list[_SpanBatch]:
    """Cut a range into ``count`` spans, in as few launches as will hold them."""
    edges = [address + nbytes * index // count // 256 * 256 for index in range(count + 1)]
    spans = list(itertools.pairwise(edges))
    batches = []
    for first in range(0, count, _SPANS):
        begins, ends = zip(*(some := spans[first : first + _SPANS]), strict=True)
        tiles = tuple(itertools.accumulate(-((begin - end) // _TILE) for begin, end in some))
        batches.append(_SpanBatch(begins, ends, tiles, len(some), _WORD))
    return batches


class _Bench:
    def __init__(self, arena: ac.Arena, nbytes: int) -> None:
        self.device = CudaDevice("0")
        self.driver, self.stream = self.device.driver, arena.stream
        self.driver("cuCtxSetCurrent", self.device.context.handle)
        self.memory, self.spare = (arena.zeros(nbytes // 4, "uint32") for _ in range(2))
        self.found = arena.from_array(np.full(1, _INTACT, np.uint64))

    def launcher(self, kernel: int, spans: int, *more: int) -> Callable[[], None]:
        batches = _batches(self.memory.ptr, self.memory.nbytes, spans)
        types = (None, *[ctypes.c_void_p] * len(more))

        def launch() -> None:
            for batch in batches:
                shape = min(batch.tiles_through[batch.count - 1], _MAX_GRID), 1, 1, _THREADS, 1, 1
                arguments = (batch, *more), types
                self.driver("cuLaunchKernel", kernel, *shape, 0, self.stream.handle, arguments, 0)

        return launch

    def trial(self, enqueue: Callable[[], object]) -> Trial:
        """Several runs go back to back, so the GPU never waits for Python to launch the next."""

        def seconds() -> float:
            self.stream.synchronize()
            start = time.perf_counter()
            for _ in range(_REPEAT):
                enqueue()
            self.stream.synchronize()
            return (time.perf_counter() - start) / _REPEAT

        return seconds

    def memset(self) -> None:
        words = self.memory.nbytes // 4
        self.driver("cuMemsetD32Async", self.memory.ptr, _WORD, words, self.stream.handle)

    def copy(self) -> None:
        nbytes = self.memory.nbytes
        self.driver(
            "cuMemcpyDtoDAsync", self.spare.ptr, self.memory.ptr, nbytes, self.stream.handle
        )

    def verify_fill(self, fill: Callable[[], None]) -> None:
        self.memory.fill(0)
        fill()
        if not (self.memory.read() == _WORD).all():
            raise RuntimeError("the fill kernel missed some memory")

    def verify_check(self, check: Callable[[], None]) -> None:
        last = self.memory.nbytes // 4 - 1
        self.memory.write(np.full(1, _WORD ^ 1, np.uint32), last)
        check()
        if self.found.read()[0] != self.memory.ptr + 4 * last:
            raise RuntimeError("the check kernel missed a changed word")


def run(scale_name: str = "full") -> Iterator[Row]:
    scale = SCALES[scale_name]
    nbytes, size = scale.kernel_bytes, size_name(scale.kernel_bytes)
    with ac.spawn(0) as arena:
        bench = _Bench(arena, nbytes)

        def row(work: str, beside: str, least: float, *contenders: Callable[[], None]) -> Row:
            times = interleave(dict(enumerate(map(bench.trial, contenders))), scale.rounds)
            return compare(work, beside, times[0], times[1], at_least(least), nbytes=nbytes)

        fill_kernel, check_kernel = bench.device._kernels
        for spans, name in ((1, "one span"), (1000, "1,000 spans")):
            bench.verify_fill(fill := bench.launcher(fill_kernel, spans))
            work = f"fill kernel, {size} in {name}"
            yield row(work, "one `cuMemsetD32Async`", 0.95, fill, bench.memset)
        bench.verify_check(check := bench.launcher(check_kernel, 1, bench.found.ptr))
        yield row(f"check kernel, {size}", "a device-to-device copy", 0.8, check, bench.copy)
