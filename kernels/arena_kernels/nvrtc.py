"""Compiles the kernels at run time, with an NVRTC whose output the driver can load.

A CUDA 12 driver loads nothing that NVRTC 13 emits, and PyTorch's wheels install NVRTC 13 whatever
the driver is. cuda-bindings would load the newest one, so the library is opened here by version.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from importlib import resources
from pathlib import Path

FILL_KERNEL = b"fill_spans"
CHECK_KERNEL = b"check_spans"

_MAJOR_VERSIONS = (13, 12)


class CompileError(RuntimeError):
    """NVRTC is missing, or refused the source."""


def _driver_major() -> int:
    """Return the newest major version of CUDA that the driver runs. With no driver, any will do."""
    version = c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(byref(version))
    except OSError:
        return max(_MAJOR_VERSIONS)
    return version.value // 1000


def _open_library(newest: int) -> ctypes.CDLL:
    names = [f"libnvrtc.so.{major}" for major in _MAJOR_VERSIONS if major <= newest]
    for name in names:
        in_wheels = (file for path in sys.path for file in Path(path).glob(f"nvidia/*/lib/{name}"))
        try:
            if library := next(in_wheels, None):
                # NVRTC opens its builtins by name, and some wheels give it no path to them.
                for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
                    ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(library or name))  # a bare name is the system's toolkit
        except OSError:
            continue
    raise CompileError(
        f"NVRTC could not be loaded (none is installed for CUDA {newest} or earlier)"
    )


def compile_kernels(architecture: int) -> bytes:
    """Return an image for ``cuModuleLoadData``, given a compute capability such as 90.

    The image is a cubin. For a GPU that this NVRTC does not know, it is PTX for the newest
    earlier one, which the driver translates. Compiling needs no driver.
    """
    nvrtc, program, count = _open_library(_driver_major()), c_void_p(), c_int()
    nvrtc.nvrtcGetErrorString.restype = c_char_p

    def call(name: str, *arguments: object) -> None:
        if status := nvrtc[f"nvrtc{name}"](*arguments):
            raise CompileError(f"NVRTC failed with {nvrtc.nvrtcGetErrorString(status).decode()}")

    def fetch(what: str) -> bytes:
        call(f"Get{what}Size", program, byref(size := c_size_t()))
        call(f"Get{what}", program, output := ctypes.create_string_buffer(size.value))
        return output.raw

    call("GetNumSupportedArchs", byref(count))
    call("GetSupportedArchs", known := (c_int * count.value)())
    target = max((each for each in known if each <= architecture), default=None)
    if target is None:
        raise CompileError(f"this NVRTC no longer supports sm_{architecture}")
    prefix, output = ("sm", "CUBIN") if target == architecture else ("compute", "PTX")
    sources = resources.files("arena_kernels")
    source, header = ((sources / name).read_bytes() for name in ("spans.cu", "span_batch.h"))
    headers = (1, byref(c_char_p(header)), byref(c_char_p(b"span_batch.h")))
    options = (c_char_p * 2)(b"-std=c++17", f"-arch={prefix}_{target}".encode())
    call("CreateProgram", byref(program), source, b"spans.cu", *headers)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            raise CompileError(fetch("ProgramLog").rstrip(b"\0").decode(errors="replace"))
        return fetch(output)
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
