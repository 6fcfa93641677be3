"""Writes a trace in Chrome's trace event format, which ui.perfetto.dev opens."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from arena_client.tracing.format import Stack, Trace


def export(trace: Trace) -> bytes:
    """One microsecond stands for one allocation or free."""
    events = ",\n".join(json.dumps({"pid": 1, "tid": 1, **each}) for each in _events(trace))
    return f'{{"traceEvents": [\n{events}\n]}}\n'.encode()


def _lines(stack: Stack) -> list[str]:
    return [each.describe() for each in stack]


def _events(trace: Trace) -> Iterator[dict[str, Any]]:
    origin = trace.origin
    title = f"{origin.name} on {origin.device}" if origin else trace.source or "a plain trace"
    yield {"ph": "M", "name": "process_name", "args": {"name": title}}
    yield {"ph": "M", "name": "thread_name", "args": {"name": "steps"}}
    steps = zip([0, *trace.step_ends], trace.step_ends, strict=False)
    for number, (begin, end) in enumerate(steps, origin.first_step if origin else 0):
        yield {"ph": "X", "name": f"step {number}", "ts": begin, "dur": end - begin}
    for finding in trace.findings:
        places = {label: _lines(stack) for label, stack in finding.places.items()}
        args = {**places, "summary": finding.summary}
        yield {"ph": "i", "s": "p", "name": finding.kind, "ts": finding.time, "args": args}

    totals = accumulate(each.nbytes for each in trace.growth)
    reserved = dict(zip((each.time for each in trace.growth), totals, strict=True))
    live = enumerate(trace.live_bytes().tolist())
    for name, samples in ("live", live), ("reserved", reserved.items()):
        for time, nbytes in samples:
            yield {"ph": "C", "name": name, "ts": time, "args": {"bytes": nbytes}}

    # Perfetto groups overlapping slices by name, so each call site gets a track of its blocks.
    stacks = {site: _lines(stack) for site, stack in trace.stacks.items()}
    columns = (trace.sizes, trace.born, trace.died, trace.addresses, trace.sites)
    rows = zip(*(each.tolist() for each in columns), strict=True)
    for block, (size, born, died, address, site) in enumerate(rows):
        stack = stacks.get(site, [])
        common = {
            "cat": "block",
            "name": stack[0] if stack else "block",
            "id2": {"local": hex(block)},
        }
        args = {"bytes": size, "address": hex(address), "stack": stack}
        yield {**common, "ph": "b", "ts": born + 1, "args": args}
        yield {**common, "ph": "e", "ts": died + 1}
