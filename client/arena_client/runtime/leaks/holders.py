"""Finds the arrays and tensors through which a program holds some blocks."""

from __future__ import annotations

import bisect
import contextlib
import functools
import gc
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from arena_core import _native
from arena_core.climbs import KeptBlock

_LRU_CACHE = type(functools.lru_cache(len))
_CONTAINER_DEPTH = 4  # enough for a deque of objects that each hold a dict of tensors
_SLICE_SHARE = 1 / 8
_MOST = 0.8

_Extent = Callable[[Any], tuple[int, int]]  # an array's first address, and its elements' bytes


@dataclass(frozen=True)
class Holding:
    """What is true of most of the blocks in a sample from one call site."""

    framework: bool = True  # a framework allocated them, so they are not storages
    block_bytes: int = 0  # the most common size
    uniform: bool = False  # they have that size
    alike: bool = False  # they are within a factor of two of it
    visible: bool = False  # the program can reach them, and not only through an autograd graph
    numpy: bool = False  # it reaches them as NumPy arrays
    cupy: bool = False
    bounded: bool = False  # they are in a deque or an lru_cache that has a limit
    parameters: bool = False
    slice_bytes: int | None = None  # if only small views of them are left, the bytes in view


def loaded_torch() -> Any:
    """Return PyTorch if the program has imported it, and otherwise None."""
    torch = sys.modules.get("torch")
    return torch if torch and "_dynamo" in vars(getattr(torch, "_C", sys)) else None


@contextlib.contextmanager
def unobserved(torch: Any) -> Iterator[None]:
    """Hide this thread's looks at tensors from ``torch.compile`` and from tensor subclasses."""
    if not torch:
        yield
        return
    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame  # noqa: SLF001
    compiler = set_compiler(None)
    try:
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            yield
    finally:
        set_compiler(compiler)


def examine(samples: Mapping[int, Sequence[KeptBlock]]) -> dict[int, Holding]:
    """Return the holding of each site's sample. This visits all of Python's objects once."""
    blocks = sorted(block for sample in samples.values() for block in sample if block.framework)
    census = _Census(blocks)
    return {site: census.holding(sample) for site, sample in samples.items() if sample}


class _Census:
    def __init__(self, blocks: Sequence[KeptBlock]) -> None:
        self._blocks = blocks
        self._extents = _extents()
        self._in_view: Counter[KeptBlock] = Counter()
        self._kinds: dict[KeptBlock, type] = {}
        self._bounded: set[KeptBlock] = set()
        if not blocks:
            return
        for array, block, nbytes in self._on_blocks(_native.instances(tuple(self._extents), True)):
            # A graph may need the whole of a tensor of which the program keeps a slice.
            self._in_view[block] += block.size if getattr(array, "requires_grad", 0) else nbytes
            self._kinds[block] = type(array)
        self._bounded = {block for _, block, _ in self._on_blocks(_in_bounded_containers())}

    def _on_blocks(self, objects: Iterable[Any]) -> Iterator[tuple[Any, KeptBlock, int]]:
        starts = [block.address for block in self._blocks]
        for each in objects:
            for kind, extent in self._extents.items():
                if not issubclass(type(each), kind):
                    continue
                try:
                    address, nbytes = extent(each)
                except Exception:  # it has no address: it is sparse, wrapped or still being made
                    continue
                block = self._blocks[bisect.bisect(starts, address) - 1]
                if block.address <= address < block.address + block.size:
                    yield each, block, nbytes

    def holding(self, sample: Sequence[KeptBlock]) -> Holding:
        def most(test: Callable[[KeptBlock], bool]) -> bool:
            return sum(map(test, sample)) >= _MOST * len(sample)

        def held_as(module: str, name: str) -> bool:
            kind = getattr(sys.modules.get(module), name, ())
            return most(lambda block: issubclass(self._kinds.get(block, object), kind))

        size = Counter(block.size for block in sample).most_common(1)[0][0]
        sliced = most(lambda block: 0 < self._in_view[block] <= _SLICE_SHARE * block.size)
        return Holding(
            framework=any(block.framework for block in sample),
            block_bytes=size,
            uniform=most(lambda block: block.size == size),
            alike=most(lambda block: size / 2 <= block.size <= 2 * size),
            visible=2 * sum(block in self._kinds for block in sample) >= len(sample),
            numpy=held_as("numpy", "ndarray"),
            cupy=held_as("cupy", "ndarray"),
            bounded=2 * len(self._bounded.intersection(sample)) >= len(sample),
            parameters=held_as("torch.nn", "Parameter"),
            slice_bytes=self._in_view[sample[len(sample) // 2]] if sliced else None,
        )


def _extents() -> dict[type, _Extent]:
    """Return the array classes of the frameworks that are loaded."""
    extents: dict[type, _Extent] = {}
    if ndarray := getattr(sys.modules.get("numpy"), "ndarray", None):
        interface, nbytes = ndarray.__array_interface__.__get__, ndarray.nbytes.__get__
        extents[ndarray] = lambda array: (interface(array)["data"][0], nbytes(array))
    if on_gpu := getattr(sys.modules.get("cupy"), "ndarray", None):
        extents[on_gpu] = lambda array: (array.data.ptr, array.nbytes)
    if tensor := getattr(loaded_torch(), "Tensor", None):
        extents[tensor] = lambda each: (each.data_ptr(), each.numel() * each.element_size())
    return extents


def _in_bounded_containers() -> Iterator[Any]:
    level = [
        each
        for each in _native.instances((deque, _LRU_CACHE), False)
        if (each.maxlen if isinstance(each, deque) else each.cache_info().maxsize) is not None
    ]
    for _ in range(_CONTAINER_DEPTH):
        inside = {id(each): each for each in gc.get_referents(*level)}.values()
        level = [
            each for each in inside if not issubclass(type(each), (type, ModuleType, FunctionType))
        ]
        yield from level
