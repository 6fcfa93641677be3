"""PyTorch on two GPUs in one process."""

import ctypes

import torch

from tests.frameworks.cuda.machine import controls
from tests.frameworks.cuda.tensors import MIB, data, holds, raw


def _fill_from(gpu, tensor, byte):
    """Write as a kernel on this GPU would. The stand-in's kernels touch no memory."""
    torch.cuda.synchronize(tensor.device)
    with torch.cuda.device(gpu):
        torch.cuda.synchronize()
        address, size = ctypes.c_uint64(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        assert not ctypes.CDLL("libcuda.so.1").cuMemsetD8_v2(address, byte, size)
        torch.cuda.synchronize()


def copies():
    there = data(3).to("cuda:1")
    assert holds(there, 3) and holds(there.to("cuda:0"), 3)
    data(1, 64).view(8, 8).t().to("cuda:1", torch.float64)
    with torch.cuda.device(1):
        assert torch.cuda.memory_allocated() == there.nbytes
    assert torch.cuda.memory_allocated(0) == 0


def kernels_reach_old_and_new_segments():
    old = [raw(8 * MIB, device=f"cuda:{gpu}") for gpu in (0, 1)]
    old[0].copy_(old[1]), old[1].copy_(old[0])  # turns peer access on
    raw(64 * MIB)
    torch.cuda.empty_cache()
    new = [raw(32 * MIB, device=f"cuda:{gpu}") for gpu in (0, 1)]
    for tensor in old + new:
        _fill_from(1 - tensor.device.index, tensor, 7)
        assert holds(tensor, 7)


def a_peer_that_never_allocates():
    tensor = raw(MIB)
    # With no context there, GPU 1 is not admitted when GPU 0's arena grows.
    get_p2p_access = ctypes.CDLL(torch._C.__file__)["_ZN3c104cuda14get_p2p_accessEaa"]
    assert get_p2p_access(1, 0) & 0xFF
    _fill_from(1, tensor, 7)
    assert holds(tensor, 7)


def one_gpu_of_two():
    raw(MIB)
    return controls().calls("cuDeviceCanAccessPeer")
