"""Keeps stream objects alive for as long as blocks name their handles."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from arena_core.devices.base import Device


class StreamTable:
    def __init__(self, device: Device, in_use: Callable[[], Iterable[int]]) -> None:
        self._device = device
        self._in_use = in_use
        # Two generations, so that a stream is never let go between being noted and being used.
        self._recent: dict[int, object] = {}
        self._older: dict[int, object] = {}

    def note(self, stream: object, *, allocating: bool = False) -> int:
        """Return the stream's handle."""
        handle = self._device.handle_of(stream, allocating=allocating)
        if handle not in self._recent:
            if len(self._recent) >= 64:
                self._prune()
            self._recent[handle] = stream
        elif isinstance(self._recent[handle], int):
            self._recent[handle] = stream
        return handle

    def kept_alive(self) -> list[int]:
        """Return the handles that came with an object. A bare one may be destroyed by now."""
        noted = self._older | self._recent
        return [handle for handle, each in noted.items() if not isinstance(each, int)]

    def _prune(self) -> None:
        used = set(self._in_use())
        kept = {handle: each for handle, each in self._older.copy().items() if handle in used}
        self._older = self._recent | kept
        self._recent = {}
