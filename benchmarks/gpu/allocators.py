"""Allocation on a GPU, beside the other pools."""

from collections.abc import Callable, Iterator

import arena_client as ac
from arena_core.devices.cuda.device import CudaDevice
from arena_core.sizes import GIB
from benchmarks import pools
from benchmarks.gpu import SCALES
from benchmarks.harness import Row, at_most
from benchmarks.pools import Pool

_AHEAD = at_most(1)


def _cupy(stream: int) -> Pool:
    import cupy

    return pools.of_cupy(cupy.cuda.MemoryPool())


def _torch(stream: int) -> Pool:
    import torch

    torch.cuda.init()
    # What torch.cuda.caching_allocator_alloc calls, less its slow checks in Python.
    names = {
        "raw_alloc": torch._C._cuda_cudaCachingAllocator_raw_alloc,
        "raw_delete": torch._C._cuda_cudaCachingAllocator_raw_delete,
        "stream": torch.cuda.current_stream().cuda_stream,
    }
    return Pool("raw_alloc(n, stream)", "raw_delete({block})", names)


def _driver(stream: int) -> Pool:
    """Its pool gives memory back only when something synchronises, which nothing here does."""
    from cuda.bindings import driver

    handle = driver.CUstream(stream)
    status, address = driver.cuMemAllocAsync(256, handle)
    if int(status):
        raise RuntimeError(f"cuMemAllocAsync failed with {status.name}")
    driver.cuMemFreeAsync(address, handle)
    names = {"alloc": driver.cuMemAllocAsync, "free": driver.cuMemFreeAsync, "stream": handle}
    return Pool("alloc(n, stream)[1]", "free({block}, stream)", names)


def _rmm(stream: int) -> Pool:
    import rmm
    from rmm.pylibrmm.stream import DEFAULT_STREAM

    pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), initial_pool_size=GIB)
    names = {"alloc": pool.allocate, "free": pool.deallocate, "stream": DEFAULT_STREAM}
    return Pool("alloc(n, stream=stream)", "free({block}, {n}, stream=stream)", names)


_PEERS: dict[str, Callable[[int], Pool]] = {
    "CuPy's pool": _cupy,
    "PyTorch's caching allocator": _torch,
    "`cuMemAllocAsync`": _driver,
    "RMM's pool": _rmm,
}


def run(scale_name: str = "full") -> Iterator[Row]:
    scale, device = SCALES[scale_name], CudaDevice("0")
    device.driver("cuCtxSetCurrent", device.context.handle)
    stream = device.new_stream()
    peers, absent = {}, []
    for name, make in _PEERS.items():
        try:
            pool = make(stream.handle)
            pool.pair(256, 1)()
            peers[name] = pool
        except Exception as error:  # one library's absence or fault must not cost the others' rows
            why = f"{type(error).__name__}: {error}".splitlines()[0]
            absent.append(Row("alloc and free, and the traces", name, None, _AHEAD, detail=why))
    with ac.spawn(0) as arena:
        for nbytes in scale.sizes:
            yield from pools.time_pairs(arena, peers, nbytes, _AHEAD, 10 * scale.rounds)
        for trace in scale.traces:
            yield from pools.time_trace(arena, peers, trace, _AHEAD, scale.rounds)
    yield from absent
