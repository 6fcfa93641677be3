"""Points CuPy at the stand-in runtime. Python imports this file at start-up, from PYTHONPATH.

CuPy links the CUDA runtime statically, where LD_PRELOAD cannot replace it. So as each such module
loads, the runtime's functions in it are overwritten with jumps to the stand-in's. x86-64 only.
"""

import ctypes
import mmap
from importlib.machinery import ExtensionFileLoader

_MODULES_WITH_A_RUNTIME = {
    "cupy_backends.cuda.api.runtime",
    "cupy.cuda.cub",
    "cupy.cuda.thrust",
    "cupy.random._generator_api",
}
_create_module = ExtensionFileLoader.create_module


def _address(library, name):
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value


def _function_offsets(path):
    import subprocess  # here, so that start-up does not pay for it

    rows = subprocess.check_output(["nm", "--defined-only", path], text=True).splitlines()
    return {name: int(offset, 16) for offset, kind, name in map(str.split, rows) if kind in "tT"}


def _write_jump(start, target):
    code = b"\x49\xbb" + target.to_bytes(8, "little") + b"\x41\xff\xe3"  # movabs r11; jmp r11
    into_page = start % mmap.PAGESIZE
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(start - into_page), into_page + len(code), access)
    ctypes.memmove(start, code, len(code))


def _create_and_redirect(loader, spec):
    module = _create_module(loader, spec)
    if spec.name in _MODULES_WITH_A_RUNTIME:
        offsets, runtime = _function_offsets(spec.origin), ctypes.CDLL("libcudart.so.13")
        entry = "PyInit_" + spec.name.rpartition(".")[2]
        base = _address(ctypes.CDLL(spec.origin), entry) - offsets[entry]
        for name, offset in offsets.items():
            if name.lstrip("_").startswith("cuda") and hasattr(runtime, name):
                _write_jump(base + offset, _address(runtime, name))
    return module


ExtensionFileLoader.create_module = _create_and_redirect
