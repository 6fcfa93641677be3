"""Pauses an arena, so that it holds none of the broker's memory, and resumes it."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from arena_client.lifecycle import Event
from arena_client.memory.handles import using
from arena_client.memory.storage import Storage
from arena_client.runtime.base import Runtime
from arena_client.runtime.lease import LeaseRuntime
from arena_client.transport.forks import gate
from arena_core.errors import ArenaError
from arena_core.pause import Pause, require_no_capture
from arena_core.spans import Span, subtract
from arena_proto import arena_pb2 as pb


def pausable(runtime: Runtime) -> LeaseRuntime:
    """Return the runtime, or raise the reason why it cannot be paused."""
    runtime.require_open()
    if not isinstance(runtime, LeaseRuntime):
        raise ArenaError("only an arena in lease mode can be paused, and this one is rpc")
    if runtime.session.terms.handles != pb.HANDLE_KIND_FD:
        raise ArenaError(
            "this arena cannot be paused: its broker shares memory by IPC handle, and such memory "
            "cannot be mapped at the same addresses again"
        )
    runtime.session.claims.require_support()
    return runtime


def pause(runtime: Runtime, discard: Iterable[Any] = ()) -> bool:
    """Copy the arena's contents out and return its segments. False if it was paused already."""
    leased = pausable(runtime)
    engine, claims, resources = leased.engine, leased.session.claims, leased.resources
    with resources.pausing():
        if leased.life.paused:
            return False
        unwanted = _spans_of(leased, discard)
        require_no_capture(engine)
        _require_no_sharing_children(leased)
        engine.device.hooks.run()
        engine.device.synchronize(None)  # queued host work may still allocate
        if leased.debug:  # the poison and the guards are not copied, so this is their last check
            engine.check(leased.site())
        leased.collect_findings()
        resources.pause = this = Pause(engine, leased.session.terms.name)
        gate.watched.add(this)
        try:
            this.begin(unwanted, claims.spill_dir, claims.report_spilled)
        finally:
            _note_outcome(leased, this)
        claims.release()
    return True


def resume(runtime: Runtime, timeout: float | None = None) -> None:
    """Wait for room for all that the arena held, and restore it. If that fails, it stays paused."""
    _check_timeout(timeout)
    leased = pausable(runtime)
    if not leased.life.paused:
        return
    with leased.session.claims.room(leased.paused_bytes, timeout), leased.resources.pausing():
        if this := leased.resources.pause:  # another thread may have resumed it
            try:
                this.resume()
            finally:
                _note_outcome(leased, this)


@contextlib.contextmanager
def paused(
    runtime: Runtime, discard: Iterable[Any] = (), timeout: float | None = None
) -> Iterator[None]:
    """Pause through the block. An arena that was paused already stays paused after it."""
    _check_timeout(timeout)
    began = pause(runtime, discard)
    try:
        yield
    finally:
        if began and runtime.life.open:
            resume(runtime, timeout)


def _note_outcome(runtime: LeaseRuntime, this: Pause) -> None:
    if this.layout is not None:
        runtime.life.apply(Event.PAUSE)
    else:
        runtime.resources.pause = None
        runtime.life.apply(Event.RESUME)
        runtime.session.claims.report_spilled(0)


def _check_timeout(timeout: object) -> None:
    if timeout is None:
        return
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not float(timeout) >= 0:
        raise ValueError(f"timeout must not be negative, and it is {timeout!r}")


def _spans_of(runtime: LeaseRuntime, discard: Iterable[Any]) -> list[Span]:
    if hasattr(discard, "shape") or not isinstance(discard, Iterable):
        raise TypeError("discard takes a list of storages or arrays, such as discard=[cache]")
    spans = [_span_of(getattr(each, "blocking", each), n) for n, each in enumerate(discard)]
    mapped = [mapping.span for mapping in runtime.engine.segments.space.all()]
    if subtract(spans, mapped):
        first = next(n for n, span in enumerate(spans) if subtract([span], mapped))
        raise ValueError(f"item {first} of discard is not in this arena's own memory")
    return spans


def _span_of(item: Any, position: int) -> Span:
    torch = sys.modules.get("torch")
    if isinstance(item, Storage):
        with using(item, "discard") as this:
            return this.address, this.address + item.nbytes
    if torch and isinstance(item, torch.Tensor):
        address, dense = item.data_ptr(), item.is_contiguous()
    elif interface := getattr(item, "__cuda_array_interface__", None) or getattr(
        item, "__array_interface__", None
    ):
        address, dense = interface["data"][0], interface.get("strides") is None
    else:
        kind = type(item).__name__
        raise TypeError(f"item {position} of discard must be a storage or an array, not {kind}")
    if not dense:
        raise ValueError(f"item {position} of discard is not contiguous; give its whole array")
    return address, address + math.prod(item.shape) * item.dtype.itemsize


def _require_no_sharing_children(runtime: LeaseRuntime) -> None:
    """Refuse if a forked child can view shared memory, which the broker would zero under it."""
    if not runtime.device.host_addressable:
        return
    shared = [each for each in runtime.engine.segments.space.all() if not each.private]
    if not shared or not any(block.viewed for block in runtime.heap.reports.live_blocks()):
        return
    starts = tuple(f"{each.address:08x}-" for each in shared)
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            parent = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
            lines = (process / "maps").read_bytes().splitlines() if parent == os.getpid() else []
            if any(b"arena-segment" in n and os.fsdecode(n).startswith(starts) for n in lines):
                raise ArenaError(
                    f"this arena cannot be paused while its forked child {process.name} can view "
                    "its storages, since they would read as zeros there"
                )
