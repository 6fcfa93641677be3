"""Tells an arena when a framework begins and ends a graph capture."""

from __future__ import annotations

from arena_client.runtime.lease import LeaseRuntime


def before_capture(runtime: LeaseRuntime, stream: int, capture: int) -> None:
    """Offer all idle memory to the graph that ``stream`` is about to capture."""
    engine = runtime.engine
    engine.add_framework_stream(stream)
    engine.segments.expect_capture(capture, stream)


def after_capture(runtime: LeaseRuntime, stream: int) -> None:
    engine = runtime.engine
    if not engine.heap.usable:
        return
    engine.heap.captures.expect(0, stream)
    # PyTorch also ends and begins a pool in mid-capture, round a conditional node.
    if not engine.heap.capturing(stream) and engine.policy.word:
        # The graph may be replayed on any stream, so it cannot count on following a queued fill
        # or check, such as that of an input which was allocated on another stream.
        engine.segments.wait_for_device()
        engine.heap.collect()
        runtime.warn_of_skipped_fills()
