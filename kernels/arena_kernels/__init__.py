"""The CUDA kernels that fill and check spans of memory, and their NVRTC loader."""

from arena_kernels.compiler import CHECK_KERNEL, FILL_KERNEL, compile_kernels
from arena_kernels.nvrtc import CompileError

__all__ = ["CHECK_KERNEL", "FILL_KERNEL", "CompileError", "compile_kernels"]
