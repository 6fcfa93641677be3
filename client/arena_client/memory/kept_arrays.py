"""Finds the blocks behind the arguments of ``Scope.keep``."""

from __future__ import annotations

import functools
import math
import numbers
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from operator import attrgetter
from typing import Any

from arena_client.memory import imports
from arena_client.memory.handles import using
from arena_client.memory.storage import Storage
from arena_client.runtime.base import Runtime
from arena_client.runtime.protocols import Reports
from arena_core._native import Heap
from arena_core.records import BlockInfo
from arena_core.spans import Span, merge

_ADDRESS = attrgetter("address")
_LONGEST_CHAIN = 64  # how many `.base` links are followed
_SEARCHES = 256  # of every block in native code, which together cost about as much as one index


class _Finder:
    """Finds blocks by address. Once it has been asked often, it sorts them."""

    def __init__(self, reports: Reports) -> None:
        self._reports = reports
        self._searches = 0

    def blocks_at(self, address: int) -> list[BlockInfo]:
        self._searches += 1
        if self._searches <= _SEARCHES:
            return self._reports.blocks_at(address)
        live, stale = self._sorted
        at = bisect_right(live, address, key=_ADDRESS)
        if at and address - live[at - 1].address < live[at - 1].size:
            return [live[at - 1]]
        at = bisect_right(stale, (address, math.inf))
        return self._reports.blocks_at(address) if at and address < stale[at - 1][1] else []

    @functools.cached_property
    def _sorted(self) -> tuple[list[BlockInfo], list[Span]]:
        live = sorted((each for each in self._reports.live_blocks() if each.size), key=_ADDRESS)
        stale = self._reports.stale_blocks()
        return live, merge((each.address, each.address + each.size) for each in stale)


def blocks_of(runtime: Runtime, arguments: Sequence[Any]) -> list[int]:
    """Return the blocks' ids, with 0 for whatever no scope of this arena could reclaim."""
    finder = _Finder(runtime.heap.reports)
    return [_block_of(runtime, finder, kept, nested) for kept, nested in _flatten(arguments)]


def _flatten(arguments: Sequence[Any]) -> Iterator[tuple[Any, bool]]:
    """Yield each array and whether it was in a container, where plain values are passed over."""
    pending = [(argument, False) for argument in arguments]
    seen: dict[int, object] = {}  # the containers are kept, so that no id is reused
    while pending:
        item, nested = pending.pop()
        if isinstance(item, Mapping | list | tuple | Set | deque):
            if id(item) not in seen:
                seen[id(item)] = item
                members = item.values() if isinstance(item, Mapping) else item
                pending += [(member, True) for member in members]
        elif not (nested and isinstance(item, numbers.Number | str | bytes | None)):
            yield getattr(item, "blocking", item), nested  # what aio wraps


def _block_of(runtime: Runtime, finder: _Finder, kept: Any, nested: bool) -> int:
    memory = getattr(kept.data, "mem", None) if type(kept).__module__ == "cupy" else None
    if isinstance(owner := getattr(memory, "_owner", None), Storage):
        kept = owner
    if isinstance(kept, Storage):
        with using(kept, "keep()") as this:
            if this.owner.session is not runtime.session:
                raise ValueError("that storage belongs to another arena")
            return this.block if this.owner is runtime else 0  # scopes ignore attached arrays
    address, heap = imports.address_of(kept), runtime.heap
    if isinstance(heap, Heap) and (block := heap.reports.framework_block(_start_of(kept))):
        return block
    found = finder.blocks_at(address)
    if live := [block.id for block in found if block.fate == "live"]:
        return live[0]
    if nested and not found:  # an optimizer's state mixes CPU tensors with the GPU's
        return 0
    raise ValueError("that array's memory is not a live block of this arena")


def _start_of(array: Any) -> int:
    """Return where the allocation begins that a NumPy array or a tensor is a view of."""
    for _ in range(_LONGEST_CHAIN):
        if hasattr(array, "untyped_storage"):
            return int(array.untyped_storage().data_ptr())
        base = getattr(array, "base", None)
        if not (hasattr(base, "__array_interface__") or hasattr(base, "untyped_storage")):
            break
        array = base
    return imports.address_of(array)
