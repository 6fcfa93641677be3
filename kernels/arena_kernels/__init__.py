"""The CUDA kernels that fill and check spans of memory, and their NVRTC loader."""

from arena_kernels.nvrtc import CHECK_KERNEL, FILL_KERNEL, CompileError, compile_kernels

__all__ = ["CHECK_KERNEL", "FILL_KERNEL", "CompileError", "compile_kernels"]
