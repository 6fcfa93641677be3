"""NVRTC builds the kernels with no GPU."""

import struct

import pytest

from arena_kernels import CHECK_KERNEL, FILL_KERNEL, CompileError, compile_kernels

CUDA_MACHINE = 190  # an ELF header's e_machine


@pytest.mark.parametrize("architecture", [80, 90, 121])
def test_a_cubin_for_each_supported_gpu(architecture):
    image = compile_kernels(architecture)
    assert (image[:4], *struct.unpack_from("<H", image, 18)) == (b"\x7fELF", CUDA_MACHINE)
    assert FILL_KERNEL in image and CHECK_KERNEL in image
    assert architecture in image[48:50]  # e_flags; which of the two bytes depends on the ABI


def test_ptx_for_a_gpu_that_is_newer_than_the_compiler():
    assert b".entry " + FILL_KERNEL in compile_kernels(990)


def test_a_gpu_that_is_too_old_is_named():
    with pytest.raises(CompileError, match="sm_20"):
        compile_kernels(20)
