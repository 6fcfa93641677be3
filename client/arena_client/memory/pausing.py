"""Pauses an arena, so that it holds none of the broker's memory, and resumes it."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from arena_client.lifecycle import Event
from arena_client.memory.handles import using
from arena_client.memory.storage import Storage
from arena_client.runtime.base import Runtime
from arena_client.runtime.lease import LeaseRuntime
from arena_client.transport.deadline import Deadline
from arena_client.transport.forks import gate
from arena_core.errors import ArenaError
from arena_core.pause import Pause, require_no_capture
from arena_core.spans import Span, subtract
from arena_proto import arena_pb2 as pb


def pausable(runtime: Runtime, action: str = "be paused") -> LeaseRuntime:
    """Return the runtime, or raise the reason why it can neither be paused nor take turns."""
    runtime.require_open()
    if not isinstance(runtime, LeaseRuntime):
        raise ArenaError(f"only an arena in lease mode can {action}, and this one is rpc")
    if runtime.session.terms.handles != pb.HANDLE_KIND_FD:
        raise ArenaError(
            f"this arena cannot {action}: its broker shares memory by IPC handle, and such memory "
            "cannot be mapped at the same addresses again"
        )
    if runtime.listener.caches:
        raise ArenaError(f"this arena cannot {action}: under --watch, PyTorch owns the memory")
    runtime.session.claims.require_support()
    return runtime


def pause(runtime: Runtime, discard: Iterable[Any] = ()) -> None:
    """Copy the arena's contents out and return its segments, unless it is paused already."""
    leased = pausable(runtime)
    engine, claims, resources = leased.engine, leased.session.claims, leased.resources
    with resources.pausing:
        if leased.life.paused:
            return
        unwanted = _spans_of(leased, discard)
        require_no_capture(engine)
        _require_no_sharing_children(leased)
        engine.device.hooks.run()
        engine.device.synchronize(None)  # queued host work may still allocate
        if leased.debug:  # the poison and the guards are not copied, so this is their last check
            engine.check(leased.site())
        leased.collect_findings()
        this = Pause(engine, leased.session.terms.name)
        gate.watched.add(this)
        _change(leased, this, lambda: this.begin(unwanted, claims.spill_dir, claims.report_spilled))


def resume(runtime: Runtime, timeout: float | None = None) -> None:
    """Wait for room for all that the arena held, and restore it. If that fails, it stays paused."""
    deadline = Deadline(timeout)
    leased = pausable(runtime)
    if not leased.life.paused:
        return
    claims, nbytes = leased.session.claims, leased.paused_bytes
    try:
        try:
            if leased.turns.in_use:
                leased.turns.take(deadline, nbytes)
            if not claims.held or claims.held.nbytes < nbytes:
                claims.enlarge(nbytes, deadline)
            with leased.resources.pausing:
                if this := leased.resources.pause:  # another thread may have resumed it
                    _change(leased, this, this.resume)
        finally:
            _release_room(leased)
    except BaseException:
        _release_room(leased)  # Ctrl-C may have cut the first call short
        raise


@contextlib.contextmanager
def paused(
    runtime: Runtime, discard: Iterable[Any] = (), timeout: float | None = None
) -> Iterator[None]:
    """Pause through the block. An arena that was paused already stays paused after it."""
    Deadline(timeout)  # refuses a bad timeout before anything changes
    was_paused = runtime.life.paused
    try:
        pause(runtime, discard)
        yield
    finally:
        if runtime.life.paused and not was_paused:
            resume(runtime, timeout)


def _release_room(runtime: LeaseRuntime) -> None:
    if runtime.life.paused or not runtime.turns.held:
        runtime.session.claims.release()


def _change(runtime: LeaseRuntime, this: Pause, change: Callable[[], None]) -> None:
    """Pause or resume, and then record the outcome, wherever Ctrl-C arrives."""
    resources = runtime.resources
    if resources.changing:  # a signal handler or a finalizer has interrupted this thread
        raise ArenaError("the arena is in the middle of a pause or a resume")
    try:
        resources.changing, resources.pause = True, this
        with runtime.turns.switching():
            change()
        _note_outcome(runtime, this)
    except BaseException:
        _note_outcome(runtime, this)
        raise
    finally:
        resources.changing = False


def _note_outcome(runtime: LeaseRuntime, this: Pause) -> None:
    if this.layout is not None:
        runtime.life.apply(Event.PAUSE)
        runtime.session.claims.release()
    else:
        runtime.resources.pause = None
        runtime.life.apply(Event.RESUME)
        runtime.session.claims.report_spilled(0)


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
