"""Compiles the kernels at run time, for the GPU at hand. It needs NVRTC but no driver."""

from __future__ import annotations

from importlib import resources
from typing import Any

FILL_KERNEL = b"fill_spans"
CHECK_KERNEL = b"check_spans"


class CompileError(RuntimeError):
    """NVRTC is missing, or refused the source."""


def compile_kernels(architecture: int) -> bytes:
    """Return an image for ``cuModuleLoadData``, given a compute capability such as 90.

    The image is a cubin. For a GPU that this NVRTC does not know, it is PTX for the newest
    earlier one, which the driver translates.
    """
    try:
        from cuda.bindings import nvrtc

        known = _value(nvrtc.nvrtcGetSupportedArchs())
    except (ImportError, RuntimeError, OSError) as error:
        raise CompileError(f"NVRTC could not be loaded ({error})") from error
    target = max((each for each in known if each <= architecture), default=None)
    if target is None:
        raise CompileError(f"this NVRTC no longer supports sm_{architecture}")
    native = target == architecture

    sources = resources.files("arena_kernels")
    source, header = ((sources / name).read_bytes() for name in ("spans.cu", "span_batch.h"))
    program = _value(nvrtc.nvrtcCreateProgram(source, b"spans.cu", 1, [header], [b"span_batch.h"]))

    def fetch(what: str) -> bytes:
        output = bytearray(_value(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        _value(getattr(nvrtc, f"nvrtcGet{what}")(program, output))
        return bytes(output)

    try:
        options = [b"-std=c++17", f"-arch={'sm' if native else 'compute'}_{target}".encode()]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if int(status):
            raise CompileError(fetch("ProgramLog").rstrip(b"\0").decode(errors="replace"))
        return fetch("CUBIN" if native else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _value(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[-1]
