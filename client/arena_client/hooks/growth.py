"""Grows an arena on a framework's behalf, and tells it of the framework's captures."""

from __future__ import annotations

from typing import TYPE_CHECKING

from arena_core.engine import Engine

if TYPE_CHECKING:
    from arena_client.arena import Arena


def engine_of(arena: Arena) -> Engine:
    assert isinstance(arena._backend, Engine)
    return arena._backend


def make_room(arena: Arena, size: int, stream: int, *, private: bool = False) -> None:
    """Grow until a block fits, collecting garbage before giving up."""
    arena._require_open()
    engine_of(arena).make_room(size, stream, private, True)


def before_capture(arena: Arena, stream: int, capture: int) -> None:
    """Offer all idle memory to the graph that ``stream`` is about to capture."""
    engine = engine_of(arena)
    engine.add_framework_stream(stream)
    engine.supply.expect_capture(capture, stream)


def after_capture(arena: Arena, stream: int) -> None:
    engine = engine_of(arena)
    if not engine.heap.usable:
        return
    engine.heap.expect_capture(0, stream)
    # PyTorch also ends and begins a pool in mid-capture, round a conditional node.
    if not engine.heap.capturing(stream) and arena.poison:
        # The graph may be replayed on any stream, so it cannot count on following a queued fill
        # or check, such as that of an input which was allocated on another stream.
        engine.supply.wait_for_device()
        engine.heap.collect()
        arena._warn_of_skipped_fills()
