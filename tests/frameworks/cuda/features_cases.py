"""PyTorch's memory features. Most cases return what they saw, to compare with PyTorch's own."""

import _thread
import ctypes
import os
import pickle
import random
import tempfile

import pytest
import torch
from torch.cuda import _memory_viz, memory

from tests.frameworks.cuda.probing import has_context
from tests.frameworks.cuda.tensors import MIB, data, holds, raw

TOO_MUCH = 1 << 44


def _block_figures(stats):
    kinds = ("allocation.", "active.", "requested_bytes.", "allocated_bytes.small", "num_ooms")
    return {key: value for key, value in stats.items() if key.startswith(kinds)}


def _check_sums(stats):
    for name in ("allocated_bytes", "reserved_bytes", "segment"):
        for field in ("current", "allocated", "freed"):
            small, large = (stats[f"{name}.{pool}_pool.{field}"] for pool in ("small", "large"))
            assert stats[f"{name}.all.{field}"] == small + large
        made, freed, current, peak = (
            stats[f"{name}.all.{field}"] for field in ("allocated", "freed", "current", "peak")
        )
        assert made - freed == current <= peak
    assert stats["reserved_bytes.all.peak"] >= stats["allocated_bytes.all.peak"]
    assert stats["num_device_alloc"] == stats["segment.all.allocated"] > 0


def context_after_the_first_tensor():
    torch.empty(1, device="cuda")
    assert has_context()


def statistics():
    rng, live, seen = random.Random(0), {}, []
    for _ in range(300):
        live[rng.randrange(20)] = raw(rng.choice([0, 1, 513, MIB, MIB + 1, rng.randrange(9 * MIB)]))
    with pytest.raises(torch.OutOfMemoryError):
        raw(TOO_MUCH)
    _check_sums(torch.cuda.memory_stats())
    for change in (
        live.popitem,
        torch.cuda.reset_peak_memory_stats,
        live.clear,
        torch.accelerator.reset_accumulated_memory_stats,
        torch.accelerator.reset_peak_memory_stats,
    ):
        change()
        seen.append(_block_figures(torch.cuda.memory_stats()))
    reserved = torch.cuda.memory_reserved()
    torch.accelerator.empty_cache()
    stats, generic = torch.cuda.memory_stats(), torch.accelerator.memory_stats()
    assert stats["reserved_bytes.all.freed"] == stats["reserved_bytes.all.peak"] == reserved > 0
    assert stats["reserved_bytes.all.current"] == 0 < stats["num_device_free"]
    assert generic.items() <= stats.items() and "allocation.all.peak" in generic
    assert "Allocated memory" in torch.cuda.memory_summary()
    return sorted(stats), seen


def _make():
    return raw(1000)


def _story(snapshot):
    """The trace, with only this file's frames and no segments, which differ between allocators."""
    return [
        [
            sorted(entry),
            *(entry[key] for key in ("action", "size", "stream", "user_metadata")),
            [frame["name"] for frame in entry["frames"] if frame["filename"] == __file__],
        ]
        for entry in ({"frames": [], **each} for each in snapshot["device_traces"][0])
        if not entry["action"].startswith(("segment", "snapshot"))
    ]


def history():
    seen, older = [], raw(8 * MIB)
    for options in (
        {},
        {"context": "alloc"},
        {"context": "state"},
        {"context": None},
        {"max_entries": 2},
        {"skip_actions": ["free_requested"]},
        {"enabled": "state"},
        {"enabled": None},
    ):
        kept = _make()  # so that no segment is added from here on
        memory._record_memory_history(**{"stacks": "python", "clear_history": True, **options})
        _make()
        memory._set_memory_metadata("second")
        kept = _make()
        memory._set_memory_metadata("")
        snapshot = memory._snapshot()
        blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
        (block,) = [each for each in blocks if each["address"] == kept.data_ptr()]
        stack = [frame["name"] for frame in block["frames"]][:3]
        sizes = [block[key] for key in ("size", "requested_size", "state")]
        seen.append([_story(snapshot), stack, sizes, torch._C._cuda_isHistoryEnabled()])
    with pytest.raises(RuntimeError):
        memory._record_memory_history(context="everything")
    assert len(older)
    return seen, sorted(snapshot), sorted(snapshot["segments"][0]), sorted(block)


def snapshot_in_the_viewer():
    memory._record_memory_history()  # with C++ stacks
    model = torch.nn.Linear(1000, 1000).cuda()
    model(data(1, 1000)).sum().backward()
    raw(64 * MIB)
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        raw(TOO_MUCH)
    memory._record_memory_history(stacks="python")
    with tempfile.NamedTemporaryFile() as file:
        memory._dump_snapshot(file.name)
        snapshot = pickle.load(file)
    segments, trace = snapshot["segments"], snapshot["device_traces"][0]
    assert sum(each["total_size"] for each in segments) == torch.cuda.memory_reserved()
    requested = torch.cuda.memory_stats()["requested_bytes.all.current"]
    assert sum(each["requested_size"] for each in segments) == requested
    signs = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
    mapped = sum(signs.get(entry["action"], 0) * entry["size"] for entry in trace)
    assert mapped == torch.cuda.memory_reserved()
    assert trace[-1]["action"] == "oom" and trace[-1]["device_free"] > 0
    assert not any("arena_client" in frame["filename"] for frame in trace[-1]["frames"])
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "OutOfMemoryError" in _memory_viz.trace(snapshot)
    assert "snapshot_in_the_viewer" in _memory_viz.memory(snapshot, format_flamegraph=str)
    assert "<html>" in _memory_viz.trace_plot(snapshot)


def interrupt_while_recording():
    memory._record_memory_history(stacks="python")
    raw(1)
    steps = (_thread.interrupt_main, raw(1).clone)
    with pytest.raises(KeyboardInterrupt):
        list(map(type(steps[0]).__call__, steps))  # no bytecode runs between the two
        raw(1)


def observer():
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(
        lambda *call: seen.append((call, memory._snapshot()))
    )
    torch.cuda.init()
    torch.cuda.set_per_process_memory_fraction(0.5)
    for size in (TOO_MUCH, 1 << 50):
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory"):
            raw(size)
    assert all(call[3] > 0 and "segments" in snapshot for call, snapshot in seen)
    return [call[:3] for call, _ in seen]


def fraction():
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(101 * MIB / total)
    kept = []
    with pytest.raises(torch.OutOfMemoryError):
        while True:
            kept.append(raw(20 * MIB))
    count = len(kept)
    del kept[1:]
    with torch.cuda.stream(torch.cuda.Stream()):
        kept.append(raw(70 * MIB))  # fits only once idle memory is given back or reused
    assert torch.cuda.max_memory_reserved() <= 101 * MIB
    allowed = round(torch.cuda.get_per_process_memory_fraction() * total / MIB)
    torch.cuda.set_per_process_memory_fraction(1.0)
    raw(200 * MIB)
    return count, allowed


def fraction_from_the_environment():
    with pytest.raises(torch.OutOfMemoryError):
        raw(torch.cuda.mem_get_info()[1] // 2)
    return torch.cuda.get_per_process_memory_fraction()


def profiler():
    before = raw(1000)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        tensor = raw(12 * MIB)
        del before, tensor
        with pytest.raises(torch.OutOfMemoryError):
            raw(TOO_MUCH)
    events = profile.profiler.kineto_results.events()
    return [
        (event.name(), event.nbytes(), str(event.device_type()), event.device_index())
        for event in events
        if event.name() in ("[memory]", "[OutOfMemory]")
    ]


def raw_allocations():
    pointers = [torch.cuda.caching_allocator_alloc(size) for size in (100, 0, 0, 100)]
    in_use = torch.cuda.memory_allocated()
    for pointer in pointers:
        torch.cuda.caching_allocator_delete(pointer)
    return in_use, torch.cuda.memory_allocated()


def stream_sanitizer():
    from torch.cuda import _gpu_trace

    made, freed = [], []
    torch._C._activate_gpu_trace()
    _gpu_trace.register_callback_for_memory_allocation(made.append)
    _gpu_trace.register_callback_for_memory_deallocation(freed.append)
    address = raw(1000).data_ptr()
    assert made == freed == [address]


def _convolve():
    torch.backends.cudnn.benchmark = True
    torch.nn.Conv2d(3, 8, 3).cuda()(torch.randn(2, 3, 16, 16).cuda()).sum().backward()
    return torch.backends.cudnn.benchmark


def autotuning():
    """Also makes the virtual call with which the autotuner asks for its largest workspace."""
    assert _convolve()
    library = ctypes.CDLL(os.path.join(torch.__path__[0], "lib", "libtorch_cuda.so"))
    name = "N5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
    function = ctypes.cast(library[f"_Z{name}9cacheInfoEaPm"], ctypes.c_void_p).value
    slot = list((ctypes.c_size_t * 40).in_dll(library, f"_ZTV{name}E")).index(function) - 2
    table = ctypes.POINTER(ctypes.POINTER(ctypes.c_size_t))
    allocator = table.in_dll(library, "_ZN3c104cuda20CUDACachingAllocator9allocatorE")
    call = ctypes.CFUNCTYPE(None, table, ctypes.c_int8, ctypes.c_void_p)(allocator[0][slot])
    largest = ctypes.c_size_t()
    call(allocator, 0, ctypes.byref(largest))
    raw(largest.value - MIB)  # debug mode needs room for its guards
    return largest.value


def without_symbols():
    """Stands for a release of PyTorch in which none of the symbols is found."""
    import arena_client as ac
    from arena_client.frameworks.torch import cuda, symbols

    symbols.open_torch = lambda torch: ctypes.CDLL("libm.so.6")
    cuda.install()
    with ac.spawn(0, "256MiB") as arena, arena.use("torch"):
        assert not _convolve() and not _convolve() and holds(data(3), 3)
        with pytest.raises(RuntimeError, match="CUDA out of memory"):
            raw(TOO_MUCH)


def pools():
    for value in (1, 2):
        pool, graph = torch.cuda.MemPool(), torch.cuda.CUDAGraph()
        with torch.cuda.use_mem_pool(pool):
            source = data(value)
        with torch.cuda.graph(graph, pool=pool.id):
            copy = source.clone()
        graph.replay()
        assert holds(copy, value) and pool.snapshot() == []
    with pytest.raises(RuntimeError, match="allocator of its own"):
        torch.cuda.MemPool(torch._C._cuda_getAllocator())


def sharing():
    from multiprocessing.reduction import ForkingPickler

    for _ in range(2):
        with pytest.raises(RuntimeError, match="cannot be sent"):
            ForkingPickler.dumps(data(1))


def compiled_graphs():
    for model in (torch.nn.Linear(8, 8).cuda(), torch.nn.Linear(8, 4).cuda()):
        compiled = torch.compile(model, backend="cudagraphs")
        for _ in range(3):
            compiled(data(1, 8)).sum().backward()
        assert model.weight.grad is not None
