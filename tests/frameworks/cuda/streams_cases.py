"""What PyTorch's allocator promises about streams. These run with a quota of 320 MiB."""

import torch

from tests.frameworks.cuda.machine import current_mode
from tests.frameworks.cuda.stream_tools import foreign_stream, slow_gpu
from tests.frameworks.cuda.tensors import MIB, data, holds, raw

_LONG = 4_000_000_000  # clock cycles


def _read_on_the_default_stream_and_freed(side, count=1 << 16):
    """Return the queued copy of a side stream's tensor. Like FSDP2, this has no record_stream."""
    result = data(0, count)
    with torch.cuda.stream(side):
        gradient = data(1, count)
    torch.cuda.current_stream().wait_stream(side)
    torch.cuda._sleep(_LONG // 10)
    return result.copy_(gradient)


def a_gradient_from_a_side_stream_is_read_after_its_free():
    side = torch.cuda.Stream()
    with slow_gpu():
        result = _read_on_the_default_stream_and_freed(side)
        side.synchronize()
        assert holds(result, 1)


def its_stream_may_allocate_before_it_waits_for_the_reader():
    side = torch.cuda.Stream()
    with slow_gpu():
        result = _read_on_the_default_stream_and_freed(side)
        with torch.cuda.stream(side):
            following = torch.empty_like(result)
        side.synchronize()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            following.copy_(torch.zeros(len(result)))
        assert holds(result, 1)


def a_third_stream_does_not_get_it():
    side, loader = torch.cuda.Stream(), torch.cuda.Stream()
    with slow_gpu():
        result = _read_on_the_default_stream_and_freed(side)
        with torch.cuda.stream(loader):
            batches = [data(9) for _ in range(16)]
        assert holds(result, 1) and holds(batches[0], 9)


def at_the_limit_another_stream_gets_it_after_the_reader():
    most = 200 * MIB
    side, loader, result = torch.cuda.Stream(), torch.cuda.Stream(), data(0)
    with slow_gpu():
        with torch.cuda.stream(side):
            large = raw(most).view(torch.float32)[: len(result)].copy_(torch.ones(len(result)))
        result.copy_(large)
        del large
        with torch.cuda.stream(loader):
            raw(most).view(torch.float32)[:MIB].copy_(torch.zeros(MIB))
        assert holds(result, 1)


def an_allocation_does_not_wait_for_another_streams_collective():
    communication, compute = torch.cuda.Stream(), torch.cuda.Stream()
    # The driver itself may wait when it maps memory, so each stream gets its room first. This is
    # more than debug mode would quarantine.
    for stream in (communication, compute):
        with torch.cuda.stream(stream):
            raw(100 * MIB)
    torch.cuda.synchronize()
    with slow_gpu():
        with torch.cuda.stream(communication):
            raw(MIB)
            torch.cuda._sleep(_LONG)
        with torch.cuda.stream(compute):
            raw(MIB).record_stream(communication)
            for _ in range(5):
                raw(2 * MIB)
        compute.synchronize()
        assert not communication.query()


def a_busy_stream_costs_another_little_memory():
    busy = torch.cuda.Stream()
    with slow_gpu():
        for _ in range(8):
            with torch.cuda.stream(busy):
                raw(1)
                torch.cuda._sleep(_LONG // 100)
            raw(32 * MIB)
    assert torch.cuda.max_memory_reserved() < 200 * MIB


def freed_and_fresh_tensors_hold_poison():
    side = torch.cuda.Stream()
    for stream in (torch.cuda.current_stream(), side, torch.cuda.current_stream()):
        with torch.cuda.stream(stream):
            x = data(1)
            stale = torch._C._construct_storage_from_data_pointer(x.data_ptr(), x.device, 64)
            torch.cuda.synchronize()
            del x
            freed = torch.empty(0, device="cuda").set_(stale).cpu()
            fresh = torch.empty(1 << 16, device="cuda").cpu()
        if current_mode() in ("poison", "debug"):
            assert freed.isnan().all() and fresh.isnan().all()


def tensors_outlive_an_external_stream():
    result = data(0)
    with slow_gpu():
        with foreign_stream() as handle, torch.cuda.stream(torch.cuda.ExternalStream(handle)):
            raw(MIB)
            kept = data(1)
            result.copy_(kept)
        del kept
        data(2)
        torch.cuda.empty_cache()
        torch.cuda.synchronize()
    assert holds(result, 1)
    del result
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def a_recorded_stream_may_be_destroyed_after_the_free():
    x, result = data(1), data(0)
    with slow_gpu():
        with foreign_stream() as handle, torch.cuda.stream(torch.cuda.ExternalStream(handle)):
            result.copy_(x)
            x.record_stream(torch.cuda.current_stream())
            del x
        others = [data(2) for _ in range(16)]
        torch.cuda.synchronize()
    assert holds(result, 1) and holds(others[0], 2)


def record_stream_takes_another_gpus_streams():
    for stream in (torch.cuda.Stream(1), torch.cuda.default_stream(1)):
        marker = data(0, device="cuda:1")
        with slow_gpu():
            x = data(1, MIB)
            address = x.data_ptr()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(_LONG // 4)
            x.record_stream(stream)
            del x
            assert raw(4 * MIB).data_ptr() != address
            torch.cuda.empty_cache()
            assert stream.query() and holds(marker, 0)


def blocks_are_aligned_to_512_bytes():
    tensors = [raw(nbytes) for nbytes in (1, 4, 256, 257, 700, 1000, 70_000, MIB + 1) * 3]
    assert {tensor.data_ptr() % 512 for tensor in tensors} == {0}
