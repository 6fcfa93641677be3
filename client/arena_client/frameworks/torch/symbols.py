"""Connects the native hook to PyTorch's libraries, by symbol, so that one binary fits each release.

A pluggable allocator has setters for only a few of its virtual functions. Their order changes
between releases, so the others are found in its virtual table by the address of their symbol.
"""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

from arena_client.frameworks.torch import limits
from arena_core.errors import ArenaError

_CLASS = "N5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
_ERROR_ARGUMENTS = "C1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_CURRENT_ALLOCATOR = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
_NO_AUTOTUNING = "cuDNN autotuning (torch.backends.cudnn.benchmark) stays off"
_RTLD_DL_SYMENT = 1
_WORD = ctypes.sizeof(ctypes.c_void_p)

_ERRORS = {
    # Releases that only inherit the constructor have their base's, which does the same.
    "construct_error": (
        f"_ZN3c1016OutOfMemoryError{_ERROR_ARGUMENTS} _ZN3c105Error{_ERROR_ARGUMENTS}"
    ),
    "error_type": "_ZTIN3c1016OutOfMemoryErrorE",
}
_ATTACH = f"_Z{_CLASS}27attachAllocatorTraceTrackerESt8functionIFvRKN3c10"
# The virtual functions that torch_watch.cpp calls. Older releases keep TraceEntry in c10::cuda.
_WATCHED = {
    "allocate": f"_Z{_CLASS}8allocateEm",
    "raw_alloc": f"_Z{_CLASS}9raw_allocEm",
    "raw_alloc_with_stream": f"_Z{_CLASS}21raw_alloc_with_streamEmP11CUstream_st",
    "raw_delete": f"_Z{_CLASS}10raw_deleteEPv",
    "attach_tracker": f"{_ATTACH}22CachingDeviceAllocator10TraceEntryEEE "
    f"{_ATTACH}4cuda20CUDACachingAllocator10TraceEntryEEE",
}

# What is lost if a symbol is missing, and the symbols by their names in torch.cpp.
_FEATURES = {
    "running out of memory raises RuntimeError, not torch.OutOfMemoryError": _ERRORS,
    "the profiler shows no CUDA memory events": {
        "profiling": "_ZN3c1022memoryProfilingEnabledEv",
        "report_usage": "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
        "report_refusal": "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE",
    },
    "an allocation that does not fit fails once Python is shutting down": {
        "malloc": "cudaMalloc",
        "free": "cudaFree",
    },
    "an empty raw allocation cannot always be freed": {"raw_delete": f"_Z{_CLASS}10raw_deleteEPv"},
    "a GPU can use another's tensors only after it has allocated one of its own": {
        "enable_peer_access": f"_Z{_CLASS}16enablePeerAccessEaa"
    },
    "a copy between two GPUs that have no peer access fails": {
        "memcpy": f"_Z{_CLASS}11memcpyAsyncEPviPKvimP11CUstream_stb",
        "copy": "cudaMemcpyAsync",
        "copy_peer": "cudaMemcpyPeerAsync",
    },
    _NO_AUTOTUNING: {"cache_info": f"_Z{_CLASS}9cacheInfoEaPm"},
}
# Each of these is a virtual function, which the entry point arena_torch_<name> replaces.
_VIRTUAL = {"raw_delete", "enable_peer_access", "memcpy", "cache_info"}


def address(library: ctypes.CDLL, symbols: str) -> int:
    """Return the address of the first of these symbols that a library or its dependencies have."""
    found = next((getattr(library, name) for name in symbols.split() if hasattr(library, name)), 0)
    return ctypes.cast(found, ctypes.c_void_p).value or 0


def library_path(torch: Any, name: str) -> str:
    """Return where a wheel keeps the library, or else the name, for the loader to find."""
    bundled = Path(torch.__file__).parent / "lib" / name
    return str(bundled) if bundled.exists() else name


def open_torch(torch: Any) -> ctypes.CDLL:
    """Open the library that needs all the others, since symbols move between them."""
    return ctypes.CDLL(library_path(torch, "libtorch_python.so"))


def _symbol_size(start: int) -> int:
    info, entry = (ctypes.c_void_p * 4)(), ctypes.POINTER(ctypes.c_uint64)()
    ctypes.CDLL(None).dladdr1(ctypes.c_void_p(start), info, ctypes.byref(entry), _RTLD_DL_SYMENT)
    return entry[2] if entry else 0  # Elf64_Sym.st_size


def link(torch: Any, own: ctypes.CDLL) -> dict[str, int]:
    """Give PyTorch's pluggable allocator a new virtual table, and return what the hook may call.

    A feature whose symbols are missing is left out, with a warning, and its addresses are 0.
    """
    library = open_torch(torch)
    words = _pluggable_table(library)
    found: dict[str, int] = {}
    for loss, symbols in _FEATURES.items():
        addresses = _addresses(library, symbols)
        virtual = addresses.keys() & _VIRTUAL
        usable = all(addresses.values()) and all(words.count(addresses[n]) == 1 for n in virtual)
        found |= addresses if usable else dict.fromkeys(addresses, 0)
        if usable:
            for name in virtual:
                words[words.index(addresses[name])] = address(own, f"arena_torch_{name}")
        elif loss == _NO_AUTOTUNING:
            limits.turn_off_cudnn_autotuning(torch, loss)
        else:
            limits.warn(f"{loss}, because PyTorch {torch.__version__} lacks a symbol")
    if words:
        _set_table(_current_allocator(library), words)
    return found


class StockAllocator:
    """PyTorch's own CUDA allocator, whose symbols are hidden.

    It shares its base class with the pluggable one, so each function is at the same place in both
    of their tables.

    Attributes:
        addresses: Of its functions, and of the other symbols that torch_watch.cpp needs.

    Raises:
        ArenaError: This PyTorch lacks a symbol.
    """

    def __init__(self, torch: Any) -> None:
        library = open_torch(torch)
        model, functions = _pluggable_table(library), _addresses(library, _WATCHED)
        others = _addresses(
            library, {**_ERRORS, "current_device": "_ZN3c104cuda14current_deviceEv"}
        )
        missing = [name for name, at in functions.items() if not at or model.count(at) != 1]
        if missing := missing + [name for name, at in others.items() if not at]:
            raise ArenaError(f"PyTorch {torch.__version__} has no symbol for {missing[0]}")
        self._allocator = _current_allocator(library)
        self._words = _read_words(self._allocator.value - 2 * _WORD, len(model))
        self._slots = {name: model.index(at) for name, at in functions.items()}
        self.addresses = others | {name: self._words[slot] for name, slot in self._slots.items()}

    def replace(self, functions: dict[str, int]) -> None:
        for name, at in functions.items():
            self._words[self._slots[name]] = at
        _set_table(self._allocator, self._words)


def _addresses(library: ctypes.CDLL, symbols: dict[str, str]) -> dict[str, int]:
    return {name: address(library, symbol) for name, symbol in symbols.items()}


def _read_words(start: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(start))


def _pluggable_table(library: ctypes.CDLL) -> list[int]:
    """Return the pluggable allocator's virtual table, or no words if it cannot be used."""
    current, start = address(library, _CURRENT_ALLOCATOR), address(library, f"_ZTV{_CLASS}E")
    return _read_words(start, _symbol_size(start) // _WORD if start and current else 0)


def _current_allocator(library: ctypes.CDLL) -> ctypes.c_size_t:
    """Return the first word of the allocator in use, which points into its virtual table."""
    return ctypes.c_size_t.from_address(*_read_words(address(library, _CURRENT_ALLOCATOR), 1))


def _set_table(allocator: ctypes.c_size_t, words: list[int]) -> None:
    table = (ctypes.c_size_t * len(words))(*words)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # tensors outlive the interpreter
    # An object points past the table's first two words, its offset and its type.
    allocator.value = ctypes.addressof(table) + 2 * _WORD
