"""The CUDA kernels that fill and check spans of memory, and their NVRTC loader.

PYTEST_DONT_REWRITE, since `arena-broker run` may import this package before pytest does.
"""

from arena_kernels.nvrtc import CHECK_KERNEL, FILL_KERNEL, CompileError, compile_kernels

__all__ = ["CHECK_KERNEL", "FILL_KERNEL", "CompileError", "compile_kernels"]
