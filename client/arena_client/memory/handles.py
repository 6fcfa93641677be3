"""The inside of a Storage, for the client's own modules."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from arena_client.runtime.owner import Owner, dead_error
from arena_core import _native
from arena_core.access import Extent
from arena_core.errors import UseAfterFreeError


class Handle(NamedTuple):
    """A storage's owner and location. They can still be read after its block is reclaimed."""

    storage: _native.Storage
    owner: Owner
    block: int
    address: int
    offset: int  # of this storage in its block, in bytes
    typed: bool  # False for the plain bytes that ``alloc`` gives

    @property
    def extent(self) -> Extent:
        return Extent(self.block, self.offset, self.storage.nbytes)


def handle_of(storage: _native.Storage) -> Handle:
    return Handle(storage, *_native.unpack(storage))


@contextlib.contextmanager
def using(storage: _native.Storage, operation: str, *, writing: bool = False) -> Iterator[Handle]:
    """Yield a storage's handle. Raise UseAfterFreeError if it is dead or dies in the block."""
    if not storage.alive:
        raise dead_error(storage, operation)
    handle = handle_of(storage)
    if writing and not handle.owner.writable:
        raise ValueError("an attached array is read-only; copy it with from_array()")
    try:
        yield handle
    except UseAfterFreeError as error:
        if error.findings or storage.alive:
            raise
        raise dead_error(storage, operation) from None
