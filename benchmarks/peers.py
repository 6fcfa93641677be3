"""The real CuPy on a machine with no GPU, so that its memory pool can be timed and hooked.

The pool asks the CUDA runtime three things. Here tiny C functions answer them, which is cheaper
than the runtime would be and so favours CuPy. Whatever launches or copies still fails.
"""

import ctypes
import importlib
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_RUNTIME = "cupy_backends.cuda.api.runtime"
_ANSWERS = {"getDevice": 0, "getDeviceCount": 1, "streamIsCapturing": 0}


def import_cupy() -> ModuleType:
    """Import CuPy with those answers in place. It needs a C compiler, and must be the first."""
    if runtime := sys.modules.get(_RUNTIME):
        if not isinstance(runtime.__loader__, _AnsweringLoader):
            raise RuntimeError("CuPy is already imported; call import_cupy() before anything does")
        return importlib.import_module("cupy")
    finder = _RuntimeFinder()
    sys.meta_path.insert(0, finder)
    try:
        return importlib.import_module("cupy")
    finally:
        sys.meta_path.remove(finder)


def memory_pool(cupy: ModuleType) -> Any:
    """A ``cupy.cuda.MemoryPool`` that grows into addresses with no memory behind them."""
    next_address = 2**44

    def take(nbytes: int) -> Any:
        nonlocal next_address
        memory = cupy.cuda.UnownedMemory(next_address, nbytes, owner=None, device_id=0)
        next_address += nbytes
        return cupy.cuda.MemoryPointer(memory, 0)

    return cupy.cuda.MemoryPool(take)


class _RuntimeFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _RUNTIME else None
        if spec and spec.origin:
            spec.loader = _AnsweringLoader(name, spec.origin)
        return spec


class _AnsweringLoader(ExtensionFileLoader):
    """Swaps the C functions that the runtime module exports, before its siblings import them."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        answers = _compile_answers()
        repoint = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
            ("PyCapsule_SetPointer", ctypes.pythonapi)
        )
        for name in _ANSWERS:
            repoint(module.__pyx_capi__[name], ctypes.cast(answers[name], ctypes.c_void_p))


def _compile_answers() -> ctypes.CDLL:
    source = "".join(f"int {name}() {{ return {value}; }}\n" for name, value in _ANSWERS.items())
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = ["cc", "-x", "c", "-O2", "-fPIC", "-shared", "-o", library.name, "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(library.name)
