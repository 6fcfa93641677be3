"""Finds and calls an NVRTC whose output the driver can load.

A CUDA 12 driver loads nothing that NVRTC 13 emits, and PyTorch's wheels install NVRTC 13 whatever
the driver is. cuda-bindings would load the newest one, so the library is opened here by version.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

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


class Nvrtc:
    def __init__(self) -> None:
        self._library = _open_library(_driver_major())
        self._library.nvrtcGetErrorString.restype = c_char_p

    def architectures(self) -> list[int]:
        count = c_int()
        self._call("GetNumSupportedArchs", byref(count))
        known = (c_int * count.value)()
        self._call("GetSupportedArchs", known)
        return list(known)

    def compile(
        self, name: str, source: bytes, headers: dict[str, bytes], options: list[str], output: str
    ) -> bytes:
        """Return the ``CUBIN`` or the ``PTX`` of a source file."""
        program = c_void_p()
        included = (
            len(headers),
            _strings([*headers.values()]),
            _strings([*map(str.encode, headers)]),
        )
        self._call("CreateProgram", byref(program), source, name.encode(), *included)
        try:
            flags = _strings([option.encode() for option in options])
            if self._library.nvrtcCompileProgram(program, len(options), flags):
                log = self._fetch(program, "ProgramLog")
                raise CompileError(log.rstrip(b"\0").decode(errors="replace"))
            return self._fetch(program, output)
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _fetch(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        self._call(f"Get{what}Size", program, byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, output)
        return output.raw

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._library[f"nvrtc{name}"](*arguments):
            label = self._library.nvrtcGetErrorString(status).decode()
            raise CompileError(f"NVRTC failed with {label}")


def _strings(values: list[bytes]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(values))(*values)
