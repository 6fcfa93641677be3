"""Records of the blocks that have no heap in this process: an rpc arena's, and attached ones."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from arena_client.transport.session import Session
from arena_core.devices.base import Device
from arena_core.errors import UseAfterFreeError
from arena_core.records import BlockInfo


@dataclass(slots=True, eq=False)
class Entry:
    """One block. Only ``end`` replaces ``info``, so a racing update cannot revive a dead block."""

    info: BlockInfo
    streams: list[int]
    views: int = 0
    view_site: int | None = None  # None until it has a raw view
    pins: int = 0
    owned: bool = True  # a storage refers to it

    def describe(self) -> BlockInfo:
        viewed, site = self.view_site is not None, self.view_site or 0
        return self.info._replace(views=self.views, pins=self.pins, viewed=viewed, view_site=site)


class BlockRecords(ABC):
    """A table of blocks. A finalizer may call any method, even in the middle of another."""

    def __init__(self, session: Session, device: Device, wake: Callable[[], None]) -> None:
        """``wake`` is called when the memory may no longer be needed."""
        self.entries: dict[int, Entry] = {}
        self._life = session.life
        self.device = device
        self._wake = wake
        self._closed = False
        self._views = 0
        self._counting = threading.RLock()

    @property
    def usable(self) -> bool:
        return not (self._closed or self._life.inherited)

    def holders(self) -> int:
        return self._views

    def alive(self, block: int) -> bool:
        entry = self.entries.get(block)
        valid = self.usable and not self._life.lost
        return valid and entry is not None and entry.info.fate == "live"

    def live(self, block: int) -> Entry:
        if not self.alive(block):
            self._life.raise_failure()
            raise UseAfterFreeError("the block has been reclaimed")
        return self.entries[block]

    def info(self, block: int) -> BlockInfo | None:
        entry = self.entries.get(block)
        return entry.describe() if entry else None

    def end(self, block: int, fate: str, site: int, step: int, **more: str | int) -> None:
        entry = self.entries.get(block)
        if entry and entry.info.fate == "live":
            entry.info = entry.info._replace(fate=fate, died_site=site, died_step=step, **more)  # type: ignore[arg-type]

    def hold(self, block: int) -> bool:
        if self._life.inherited:
            return False
        with self._counting:
            if alive := self.alive(block):
                self.entries[block].views += 1
                self._views += 1
        return alive

    def add_view(self, block: int, site: int) -> bool:
        if held := self.hold(block):
            self.entries[block].view_site = site
        return held

    def drop_view(self, block: int) -> None:
        if self._life.inherited:
            return
        with self._counting:
            entry = self.entries[block]
            entry.views -= 1
            self._views -= 1
        self._forget_if_unused(entry)

    def disown(self, block: int) -> None:
        entry = self.entries[block]
        entry.owned = False
        self._forget_if_unused(entry)

    def _forget_if_unused(self, entry: Entry) -> None:
        if not (entry.owned or entry.views):
            self.entries.pop(entry.info.id, None)
        if self._closed and not self._views:
            self._wake()

    def record_stream(self, block: int, stream: int) -> None:
        if stream not in (streams := self.live(block).streams):
            streams.append(stream)

    def streams_of(self, block: int) -> list[int]:
        return self.live(block).streams.copy()

    @abstractmethod
    def known_streams(self) -> list[int]: ...

    def capturing(self, stream: int) -> bool:
        return self.device.capturing(stream)

    def close(self, site: int, step: int) -> list[tuple[int, int]]:
        """End every block, and return the spans that views still hold."""
        for block in self.entries.copy():  # before closing, so that every dead block has a fate
            self.end(block, "closed", site, step)
        with self._counting:
            self._closed = True
        viewed = (entry.info for entry in self.entries.copy().values() if entry.views)
        return [(info.address, info.address + info.size) for info in viewed]
