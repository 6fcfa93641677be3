"""Finds the blocks behind the arguments of ``Scope.keep``."""

from __future__ import annotations

import numbers
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from arena_client.memory import imports
from arena_client.memory.handles import using
from arena_client.memory.storage import Storage
from arena_client.runtime.base import Runtime
from arena_core._native import Heap

_LONGEST_CHAIN = 64  # how many `.base` links are followed


def blocks_of(runtime: Runtime, arguments: Sequence[Any]) -> list[int]:
    """Return the blocks' ids, with 0 for whatever no scope of this arena could reclaim."""
    return [_block_of(runtime, kept, nested) for kept, nested in _flatten(arguments)]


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


def _block_of(runtime: Runtime, kept: Any, nested: bool) -> int:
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
    found = heap.reports.blocks_at(address)  # this searches every block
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
