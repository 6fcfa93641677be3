"""Connects the native hook to PyTorch's libraries, by symbol, so that one binary fits each release.

A pluggable allocator has setters for only a few of its virtual functions. Their order changes
between releases, so the others are found in its virtual table by the address of their symbol.
"""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

from arena_client.frameworks.torch import limits

_CLASS = "N5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
_ERROR_ARGUMENTS = "C1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_CURRENT_ALLOCATOR = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
_RTLD_DL_SYMENT = 1
_WORD = ctypes.sizeof(ctypes.c_void_p)

# What is lost if a symbol is missing, and the symbols by their names in torch.cpp.
_FEATURES = {
    "running out of memory raises RuntimeError, not torch.OutOfMemoryError": {
        # Releases that only inherit the constructor have their base's, which does the same.
        "construct_error": (
            f"_ZN3c1016OutOfMemoryError{_ERROR_ARGUMENTS} _ZN3c105Error{_ERROR_ARGUMENTS}"
        ),
        "error_type": "_ZTIN3c1016OutOfMemoryErrorE",
    },
    "the profiler shows no CUDA memory events": {
        "profiling": "_ZN3c1022memoryProfilingEnabledEv",
        "report_usage": "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
        "report_refusal": "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE",
    },
    "an allocation that does not fit fails once Python is shutting down": {
        "malloc": "cudaMalloc",
        "free": "cudaFree",
    },
}
# The same for virtual functions: the entry point that replaces the first symbol comes first.
_OVERRIDES = {
    "an empty raw allocation cannot always be freed": (
        "arena_torch_raw_delete",
        {"raw_delete": f"_Z{_CLASS}10raw_deleteEPv"},
    ),
    "a GPU can use another's tensors only after it has allocated one of its own": (
        "arena_torch_enable_peer_access",
        {"enable_peer_access": f"_Z{_CLASS}16enablePeerAccessEaa"},
    ),
    "a copy between two GPUs that have no peer access fails": (
        "arena_torch_copy",
        {
            "memcpy": f"_Z{_CLASS}11memcpyAsyncEPviPKvimP11CUstream_stb",
            "copy": "cudaMemcpyAsync",
            "copy_peer": "cudaMemcpyPeerAsync",
        },
    ),
}
_CACHE_INFO = f"_Z{_CLASS}9cacheInfoEaPm"


def address(library: ctypes.CDLL, symbols: str) -> int:
    """Return the address of the first of these symbols that a library or its dependencies have."""
    found = next((getattr(library, name) for name in symbols.split() if hasattr(library, name)), 0)
    return ctypes.cast(found, ctypes.c_void_p).value or 0


def open_torch(torch: Any) -> ctypes.CDLL:
    """Open the library that needs all the others, since symbols move between them."""
    bundled = Path(torch.__file__).parent / "lib" / "libtorch_python.so"
    return ctypes.CDLL(str(bundled) if bundled.exists() else bundled.name)


class VirtualTable:
    """A copy of the pluggable allocator's virtual table. It is empty if that cannot be found."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._current = address(library, _CURRENT_ALLOCATOR)
        start = address(library, f"_ZTV{_CLASS}E")
        size = _symbol_size(start) if start and self._current else 0
        self._words = list((ctypes.c_size_t * (size // _WORD)).from_address(start))

    def replace(self, function: int, replacement: int) -> bool:
        if not function or self._words.count(function) != 1:
            return False
        self._words[self._words.index(function)] = replacement
        return True

    def apply(self) -> None:
        """Give the copy to PyTorch's current allocator, which must be a pluggable one."""
        if self._words:
            table = (ctypes.c_size_t * len(self._words))(*self._words)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # tensors outlive the interpreter
            allocator = ctypes.c_size_t.from_address(self._current).value
            # An object points past the table's first two words, its offset and its type.
            ctypes.c_size_t.from_address(allocator).value = ctypes.addressof(table) + 2 * _WORD


def _symbol_size(start: int) -> int:
    info, entry = (ctypes.c_void_p * 4)(), ctypes.POINTER(ctypes.c_uint64)()
    ctypes.CDLL(None).dladdr1(ctypes.c_void_p(start), info, ctypes.byref(entry), _RTLD_DL_SYMENT)
    return entry[2] if entry else 0  # Elf64_Sym.st_size


def link(torch: Any, library: ctypes.CDLL, own: ctypes.CDLL) -> tuple[dict[str, int], VirtualTable]:
    """Return the addresses that the native hook calls, and the table that makes PyTorch call it.

    A feature whose symbols are missing is left out, with a warning.
    """
    table = VirtualTable(library)
    found: dict[str, int] = {}
    features = {loss: ("", symbols) for loss, symbols in _FEATURES.items()} | _OVERRIDES
    for loss, (override, symbols) in features.items():
        addresses = {name: address(library, symbol) for name, symbol in symbols.items()}
        first, *_ = addresses.values()
        if all(addresses.values()) and (
            not override or table.replace(first, address(own, override))
        ):
            found |= addresses
        else:
            found |= dict.fromkeys(addresses, 0)
            limits.warn(f"{loss}, because PyTorch {torch.__version__} lacks a symbol")
    if not table.replace(address(library, _CACHE_INFO), address(own, "arena_torch_cache_info")):
        limits.turn_off_cudnn_autotuning(torch)
    return found, table
