"""Keeps stream objects alive for as long as blocks name their handles."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from arena_core.devices.base import Device


class StreamTable:
    def __init__(self, device: Device, in_use: Callable[[], Iterable[int]]) -> None:
        self._device = device
        self._in_use = in_use
        # Each handle's owner, or None. There are two generations, so that a stream is never
        # released between being noted and being used.
        self._recent: dict[int, object] = {}
        self._older: dict[int, object] = {}

    def note(self, stream: object, *, allocating: bool = False) -> int:
        """Return the stream's handle."""
        handle = self._device.handle_of(stream, allocating=allocating)
        if self._recent.get(handle) is None:
            owner = self._older.get(handle) or self._device.owner_of(stream, handle)
            if len(self._recent) >= 64:
                self._prune()
            self._recent[handle] = owner
        return handle

    def lasting(self, stream: object) -> int:
        """Return the stream's handle if it is kept alive, or else one that follows its work."""
        handle = self.note(stream)
        kept = self._recent.get(handle) or self._older.get(handle)
        return handle if kept else self._device.stand_in_for(handle)

    def kept_alive(self) -> list[int]:
        """Return the handles that have an owner here. Any other may be destroyed by now."""
        return [handle for handle, owner in (self._older | self._recent).items() if owner]

    def _prune(self) -> None:
        used = set(self._in_use())
        kept = {handle: each for handle, each in self._older.copy().items() if handle in used}
        self._older = self._recent | kept
        self._recent = {}
