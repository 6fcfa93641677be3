"""Takes all of an engine's memory away, and brings it back at the same addresses.

The heap keeps its blocks and the address space keeps its regions, so only the segments change.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

from arena_core import _native
from arena_core.address_space import Mapping
from arena_core.devices.base import Segment
from arena_core.engine import Engine
from arena_core.errors import ArenaError, CaptureError
from arena_core.spans import Span, merge, subtract
from arena_core.spill import Spill


class Pause:
    """One pause of an engine. The caller runs one of its methods at a time.

    Attributes:
        layout: The mappings that a resume restores. It is None until the copy has been made.
    """

    def __init__(self, engine: Engine, name: str) -> None:
        self.layout: list[Mapping] | None = None
        self._engine = engine
        self._segments = engine.segments
        self._space = engine.segments.space
        self._sentence = f"That memory belongs to arena {name!r}, which is paused."
        self._spill: Spill | None = None
        self._named: list[int] = []

    @property
    def nbytes(self) -> int:
        """The bytes that a resume leases."""
        return sum(mapping.size for mapping in self.layout or ())

    def begin(
        self, discard: Sequence[Span], directory: Path | None, admit: Callable[[int], None]
    ) -> None:
        """Copy the contents out, and give every segment back.

        ``admit`` is given the size of the copy first, and may raise. If anything raises while
        ``layout`` is still None, the engine carries on as before.
        """
        engine = self._engine
        try:
            engine.close_pause = self._close
            engine.access.suspend()
            self._segments.stop_growing()
            engine.device.synchronize(None)
            contents = subtract(engine.heap.ranges.contents(), discard)
            self._spill = spill = Spill(contents, directory)
            admit(spill.nbytes)
            with self._segments.open_change():
                spill.save(engine.device)
                self.layout = self._space.all()
                spans = merge(mapping.span for mapping in self.layout)
                self._named = [_native.name_range(*span, self._sentence) for span in spans]
            self._segments.vacate_all()
        except BaseException:
            self._settle()
            raise

    def resume(self) -> None:
        """Lease the same segments, and copy the contents in. If that fails, stay paused."""
        engine, layout, spill = self._engine, self.layout, self._spill
        if layout is None or not spill:
            raise ArenaError("the arena is closed")
        try:
            self._segments.vacate_all()  # whatever an interrupted attempt has left
            for mapping in layout:
                self._segments.lease_again(mapping)
            with self._segments.open_change():
                engine.heap.ranges.restore_poison([mapping.span for mapping in layout])
                engine.device.synchronize([engine.stream.handle])
                engine.raise_deferred()
                spill.restore(engine.device, engine.heap.ranges.contents())  # less what has died
                self._end()
        except BaseException:
            self._settle()
            raise

    def _settle(self) -> None:
        """After a failure or an interrupt, leave the engine wholly running or wholly paused."""
        if self.layout is None:
            self._end()
        else:
            self._engine.device.synchronize([self._engine.stream.handle], check=False)
            self._segments.vacate_all()

    def _end(self) -> None:
        self.layout = self._engine.close_pause = None
        self._engine.heap.ranges.resume()
        self._engine.access.suspended = False
        self._drop_copy()
        _forget(self._named)

    def disown(self) -> None:
        """In a forked child, let go of the copy, or it would outlast the pause."""
        self._drop_copy()

    def _drop_copy(self) -> None:
        if self._spill:
            self._spill.close()

    def _close(self, held: Sequence[Span]) -> bool:
        """End the pause of a closed heap, whose raw views and frameworks still hold these spans.

        On the host their contents move to ordinary pages. On a GPU they are gone, and their
        addresses stay reserved, so that a late kernel faults and damages nothing.
        """
        device, layout = self._engine.device, self.layout
        if layout is None or not self._spill:
            return False
        self._segments.vacate_all()  # another thread may have been resuming
        kept = [each for each in layout if any(each.overlaps(*span) for span in held)]
        if kept and device.host_addressable:
            for each in kept:
                device.map(each.address, Segment(0, each.size))
            self._spill.restore(device, held)
            _forget(self._named)
        self.layout = self._engine.close_pause = None
        self._drop_copy()
        with contextlib.ExitStack() as release:
            release.callback(_forget, self._named)
            for region in {each.region for each in layout}:
                release.callback(device.unreserve, region.base, region.size)
            if kept:  # every holder keeps the engine's segments alive
                weakref.finalize(self._segments, release.pop_all().close).atexit = False
        return True


def _forget(named: list[int]) -> None:
    while named:
        _native.forget_range(named.pop())


def require_no_capture(engine: Engine) -> None:
    streams = {engine.stream.handle, *engine.heap.known_streams()}
    if any(map(engine.heap.capturing, streams)) or any(map(engine.device.capturing, streams)):
        raise CaptureError("an arena cannot be paused during a capture")
