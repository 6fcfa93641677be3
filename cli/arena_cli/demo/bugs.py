"""The three bugs, each without and with its guard."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import arena_client as ac
from arena_cli.demo.libraries import Library
from arena_core.sizes import format_size

_ITERATIONS = 200


class Outcome(NamedTuple):
    text: str
    safe: bool  # the bug was exposed, or did no harm


class Bug(NamedTuple):
    title: str
    guard: str
    run: Callable[[ac.Arena, Library, bool], Outcome]
    needs_poison: bool = False


def _stale_read(arena: ac.Arena, library: Library, guarded: bool) -> Outcome:
    activation = arena.from_array(np.full(256, 1.5, "float32"))
    with library.computing(arena):
        cached = library.view(activation)
        arena.reset()
        mean = float(cached.mean())
    if not math.isnan(mean):
        return Outcome(f"the cached view still averages {mean}, so nothing looks wrong", False)
    try:
        activation.read()
    except ac.UseAfterFreeError as error:
        return Outcome(f"the cached view averages {mean}, and the storage says: {error}", True)
    return Outcome("the storage could still be read", False)


def _kept_intermediates(arena: ac.Arena, library: Library, guarded: bool) -> Outcome:
    history = []
    try:
        for _ in range(_ITERATIONS):
            with arena.scope("iteration") if guarded else contextlib.nullcontext():
                history.append(arena.empty((512, 512), "float32"))
    except ac.OutOfMemoryError as error:
        used = format_size(error.used)
        return Outcome(f"out of memory after {len(history)} iterations, holding {used}", False)
    peak = format_size(arena.stats().peak_reserved_bytes)
    return Outcome(f"all {len(history)} iterations, still referenced, ran in {peak}", True)


def _racing_read(arena: ac.Arena, library: Library, guarded: bool) -> Outcome:
    written, result = 42.0, arena.zeros(4, "float32")
    view = library.view(result)
    arena.stream.synchronize()
    library.fill_slowly(arena, view, written)
    seen = float((result.read() if guarded else library.peek(view))[0])
    return Outcome(f"the stream writes {written}, and the host sees {seen}", seen == written)


ALL = (
    Bug("an activation is cached, and read after a reset", "poison", _stale_read, True),
    Bug("a loop keeps every 1 MiB intermediate, on a 64 MiB quota", "a scope", _kept_intermediates),
    Bug("the host reads a result while a slow write is still queued", "read()", _racing_read),
)
