"""What a storage belongs to: an arena, or an attached buffer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from arena_client.interfaces import BlockTable
from arena_client.reporter import Reporter
from arena_client.transport.session import Session
from arena_core import _native
from arena_core.access import Access
from arena_core.devices.base import Device
from arena_core.errors import ArenaError, BrokerUnavailableError, UseAfterFreeError

if TYPE_CHECKING:
    from arena_client.storage import Storage

    _Allocator = _native.Allocator[Storage]
else:
    _Allocator = _native.Allocator

INHERITED = "this arena belongs to the parent process and is inert after a fork; open a new one"


class Owner(_Allocator):
    _engine: BlockTable
    _writable = True

    def __init__(
        self,
        blocks: BlockTable,
        access: Access,
        device: Device,
        stream: int,
        session: Session,
        reporter: Reporter,
        debug: bool,
    ) -> None:
        super().__init__(blocks, blocks if isinstance(blocks, _native.Heap) else None, stream)
        self._access = access
        self._device = device
        self._session = session
        self._reporter = reporter
        self._debug = debug
        self._streams = access.streams
        if debug:
            self._use_sites(reporter.sites)

    def _gone(self) -> ArenaError | None:
        """Return why nothing here can be used, if that is not the program's own doing."""
        if self._session.inherited:
            return ArenaError(INHERITED)
        return BrokerUnavailableError(self._session.lost) if self._session.lost else None

    def _dead(self, storage: Storage, operation: str) -> ArenaError:
        return dead_error([(storage, f"{operation} of")])


def dead_error(uses: Sequence[tuple[Storage, str]]) -> ArenaError:
    """Return the error for dead storages. Each comes with the words that go before its name."""
    findings = []
    for storage, words in uses:
        owner: Owner = storage._owner
        if gone := owner._gone():
            return gone
        block = owner._engine.info(storage._id)
        assert block
        use = f"{words} a {storage._label()} storage"
        findings.append(owner._reporter.use_after_free(block, use, owner._site()))
        if owner._debug:
            owner._reporter.note(findings[-1])
    return UseAfterFreeError("\n".join(map(str, findings)), findings)
