"""Compiles the kernels at run time, for the GPU at hand. It needs NVRTC but no driver."""

from __future__ import annotations

from importlib import resources

from arena_kernels.nvrtc import CompileError, Nvrtc

FILL_KERNEL = b"fill_spans"
CHECK_KERNEL = b"check_spans"


def compile_kernels(architecture: int) -> bytes:
    """Return an image for ``cuModuleLoadData``, given a compute capability such as 90.

    The image is a cubin. For a GPU that this NVRTC does not know, it is PTX for the newest
    earlier one, which the driver translates.
    """
    nvrtc = Nvrtc()
    target = max((each for each in nvrtc.architectures() if each <= architecture), default=None)
    if target is None:
        raise CompileError(f"this NVRTC no longer supports sm_{architecture}")
    prefix, output = ("sm", "CUBIN") if target == architecture else ("compute", "PTX")
    sources = resources.files("arena_kernels")
    source, header = ((sources / name).read_bytes() for name in ("spans.cu", "span_batch.h"))
    options = ["-std=c++17", f"-arch={prefix}_{target}"]
    return nvrtc.compile("spans.cu", source, {"span_batch.h": header}, options, output)
