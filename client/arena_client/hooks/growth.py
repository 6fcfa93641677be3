"""Grows an arena on a framework's behalf."""

from __future__ import annotations

from typing import TYPE_CHECKING

from arena_core.engine import Engine
from arena_core.errors import ArenaError, OutOfMemoryError
from arena_core.sizes import MIB

if TYPE_CHECKING:
    from arena_client.arena import Arena

_LEAST_HEADROOM = 64 * MIB


def engine_of(arena: Arena) -> Engine:
    assert isinstance(arena._backend, Engine)
    return arena._backend


def make_room(arena: Arena, size: int, stream: int, *, private: bool = False) -> None:
    """Grow until a block fits, collecting garbage before giving up."""
    arena._require_open()
    engine_of(arena).make_room(size, stream, private, True)


def prepare_for_capture(arena: Arena, stream: int, earlier_peak: int = 0, extra: int = 0) -> None:
    """Make room for a graph that is about to be captured, since an arena cannot grow then.

    A capture follows a warm-up of the same work, so the peak says what it will need. Twice that
    is asked for, because a graph cannot always reuse what it has freed. Less is no error yet.
    ``extra`` is for what the warm-up does not show.
    """
    engine = engine_of(arena)
    if not engine.heap.usable or engine.heap.capturing(stream):
        return
    counters = engine.heap.counters()
    live = counters["live_bytes"]
    wanted = max(2 * (max(counters["peak_live_bytes"], earlier_peak) - live), _LEAST_HEADROOM)
    wanted = min(wanted + extra, arena.quota - live)
    while wanted >= MIB:
        try:
            engine.make_room(wanted, stream, False, False)
            break
        except OutOfMemoryError:
            wanted = wanted * 3 // 4
        except ArenaError:
            break
    # The graph may be replayed on any stream, so it cannot count on following a queued fill.
    engine.device.synchronize([stream])
