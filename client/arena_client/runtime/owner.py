"""What a storage belongs to: an arena's runtime, or an attached buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from arena_client.runtime.findings_log import FindingsLog
from arena_client.runtime.protocols import BlockTable
from arena_client.transport.session import Session
from arena_core import _native
from arena_core.access import Access
from arena_core.errors import ArenaError, UseAfterFreeError
from arena_core.interrupts import uninterrupted


class Owner(_native.Allocator):
    """The native base class makes storages, and keeps each thread's innermost scope."""

    writable = True

    def __init__(
        self,
        heap: BlockTable,
        access: Access,
        stream: int,
        session: Session,
        log: FindingsLog,
        **allocation_callbacks: Callable[..., object],
    ) -> None:
        super().__init__(
            heap,
            stream,
            free=uninterrupted(heap.free),
            drop=uninterrupted(heap.drop),
            add_view=uninterrupted(heap.add_view),
            drop_view=uninterrupted(heap.drop_view),
            alive=uninterrupted(heap.alive),
            dead_error=dead_error,
            **allocation_callbacks,
        )
        self.heap = heap
        self.access = access
        self.device = access.device
        self.session = session
        self.life = session.life
        self.log = log
        self.debug = session.terms.debug
        if self.debug:
            self.record_sites(log.sites)


def label_of(storage: _native.Storage) -> str:
    """Describe a storage as ``float32[2, 3]``, or as ``24-byte`` if it has no dtype."""
    if not _native.unpack(storage)[-1]:
        return f"{storage.nbytes}-byte"
    return f"{storage.dtype}[{', '.join(map(str, storage.shape))}]"


def dead_error(storage: _native.Storage, operation: str) -> ArenaError:
    return dead_operands_error([(storage, f"{operation} of")])


def dead_operands_error(uses: Sequence[tuple[_native.Storage, str]]) -> ArenaError:
    """Return the error for dead storages. Each comes with the words that go before its name."""
    findings = []
    for storage, words in uses:
        owner: Owner = _native.unpack(storage)[0]
        if failure := owner.life.failure():
            return failure
        block = owner.heap.info(_native.unpack(storage)[1])
        assert block
        use = f"{words} a {label_of(storage)} storage"
        findings.append(owner.log.use_after_free(block, use, owner.site()))
        if owner.debug:
            owner.log.note(findings[-1])
    return UseAfterFreeError("\n".join(map(str, findings)), findings)
