"""``arena-broker replay``: times a trace through a real broker."""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import arena_client as ac
from arena_cli.trace_files import add_trace_arguments, load_trace
from arena_cli.traces import FREED, Trace
from arena_client.arena import runtime_of
from arena_core.sizes import format_size

_JSON_VERSION = 1
_MOST_WARM_PASSES = 10**9
_WARM_PASSES = {"lease": 3, "rpc": 0}  # a pass of calls is slow, and growth is little of it


@dataclass(frozen=True)
class Result:
    """All but the warm time are of the first pass. docs/traces.md defines each field."""

    device: str
    mode: str
    poison: bool
    operations: int
    steps: int
    cold_ns_per_operation: float | None
    warm_ns_per_operation: float | None
    peak_live_bytes: int
    peak_reserved_bytes: int
    reserved_over_live: float | None
    segments: int
    setup_rpcs: int
    rpcs_per_step: float | None
    rpcs_by_step: list[int]


def replay(arena: ac.Arena, trace: Trace, warm_passes: int) -> Result:
    """Run a trace on an arena that has not been used, then again on the memory that it took."""
    steps = trace.steps()
    cold, (setup_rpcs, *rpcs) = _run(arena, steps, trace.block_count)
    stats = arena.stats()
    warm = [_run(arena, steps, trace.block_count)[0] for _ in range(warm_passes)]
    return Result(
        device=arena.device,
        mode=arena.mode,
        poison=arena.poison,
        operations=trace.duration,
        steps=len(rpcs),
        cold_ns_per_operation=_ratio(cold, trace.duration),
        warm_ns_per_operation=_ratio(statistics.median(warm), trace.duration) if warm else None,
        peak_live_bytes=stats.peak_live_bytes,
        peak_reserved_bytes=stats.peak_reserved_bytes,
        reserved_over_live=_ratio(stats.peak_reserved_bytes, stats.peak_live_bytes),
        segments=stats.segments,
        setup_rpcs=setup_rpcs,
        rpcs_per_step=_ratio(sum(rpcs), len(rpcs)),
        rpcs_by_step=rpcs,
    )


def _run(arena: ac.Arena, steps: list[list[tuple[int, int]]], blocks: int) -> tuple[int, list[int]]:
    """Return one pass's nanoseconds, and the calls that each step made."""
    live: list[Any] = [None] * blocks
    alloc, session, rpcs = arena.alloc, runtime_of(arena).session, []
    began = time.perf_counter_ns()
    for number, step in enumerate(steps):
        before = session.rpcs  # stats() would itself be a call, in rpc mode
        try:
            for block, nbytes in step:
                if nbytes == FREED:
                    live[block].free()
                    live[block] = None
                else:
                    live[block] = alloc(nbytes)
        except ac.OutOfMemoryError as error:
            where = f"step {number}" if number else "set-up"
            raise ac.ArenaError(f"the trace does not fit, in {where}: {error}") from error
        # The trace says when each block dies, so the end of a step must spare them all.
        arena.mark_step_boundary()
        arena.reset()
        rpcs.append(session.rpcs - before)
    arena.stream.synchronize()  # poison fills are part of the cost
    elapsed = time.perf_counter_ns() - began
    for survivor in live:
        if survivor is not None:
            survivor.free()
    arena.stream.synchronize()
    return elapsed, rpcs


def _ratio(amount: float, count: int) -> float | None:
    return round(amount / count, 4) if count else None


def _describe(result: Result) -> str:
    def duration(nanoseconds: float) -> str:
        return f"{nanoseconds:.0f} ns" if nanoseconds < 1e4 else f"{nanoseconds / 1e3:,.0f} us"

    times = {"warm": result.warm_ns_per_operation, "cold": result.cold_ns_per_operation}
    reserved = format_size(result.peak_reserved_bytes)
    if result.reserved_over_live:
        reserved += f" ({result.reserved_over_live:.3f} x live)"
    rpcs = f"{result.setup_rpcs:,} in set-up"
    if result.steps:
        rpcs = f"{result.rpcs_per_step:,.2f} ({result.rpcs_by_step[-1]:,} in the last; {rpcs})"
    rows = {
        "arena": f"{result.device}, {result.mode} mode, poison {'on' if result.poison else 'off'}",
        "operations": f"{result.operations:,}",
        "steps": f"{result.steps:,} after set-up",
        "time per operation": ", ".join(f"{duration(t)} {name}" for name, t in times.items() if t),
        "peak live": format_size(result.peak_live_bytes),
        "peak reserved": reserved,
        "segments": f"{result.segments:,}",
        "RPCs per step": rpcs,
    }
    return "\n".join(f"{name:20}{value}" for name, value in rows.items() if value)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="arena-broker replay",
        description="Replay a trace's allocations through a broker, and report time and memory.",
        allow_abbrev=False,
    )
    add_trace_arguments(parser)
    add = parser.add_argument
    add("--json", action="store_true", help="print the figures as JSON")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--socket", metavar="PATH", help="use this running broker, not a private one")
    where("--device", metavar="N|host|auto", default="auto", help="the private broker's device")
    add("--mode", choices=tuple(_WARM_PASSES), default="lease", help="default: lease")
    add("--quota", metavar="SIZE", help="the most that the arena may reserve, such as 700MiB")
    add("--poison", action="store_true", help="fill reclaimed memory with NaN")
    add("--warm", type=int, metavar="N", help="passes after the first; default: 3, in rpc mode 0")
    options = parser.parse_args(arguments)
    if options.warm is None:
        options.warm = _WARM_PASSES[options.mode]
    if options.warm < 0:
        parser.error("--warm must not be negative")
    if options.warm > _MOST_WARM_PASSES:
        parser.error(f"--warm must be at most {_MOST_WARM_PASSES:,}")
    return options


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    trace = load_trace(options)
    # Neither the environment nor a broker's defaults may change what is being measured.
    terms = {"mode": options.mode, "quota": options.quota, "poison": options.poison, "debug": False}
    with (
        ac.spawn(options.device, name="replay", **terms)
        if options.socket is None
        else ac.connect(options.socket, name="replay", **terms)
    ) as arena:
        result = replay(arena, trace, options.warm)
    if options.json:
        print(json.dumps({"version": _JSON_VERSION, "complete": trace.complete, **asdict(result)}))
    else:
        print(_describe(result))
        if not trace.complete:
            print("The recording was not finished, so this covers only the part that it holds.")
    return 0
