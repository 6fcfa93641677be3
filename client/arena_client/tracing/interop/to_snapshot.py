"""Writes a trace as a memory snapshot, for pytorch.org/memory_viz and torch.cuda._memory_viz."""

from __future__ import annotations

import pickle
from collections import deque
from typing import Any

import numpy as np

from arena_client.tracing.format import FREED, Growth, Trace

_Record = dict[str, Any]
_FIRST_ADDRESS = 1 << 32
_PROTOCOL = 4  # the one that the viewer's own unpickler reads


def export(trace: Trace) -> bytes:
    """One microsecond stands for one allocation or free."""
    addresses, growth = _layout(trace)
    sizes, sites = trace.sizes.tolist(), trace.sites.tolist()
    frames = {
        site: [
            {"filename": each.file or "<operator>", "line": each.line, "name": each.function}
            for each in stack
        ]
        for site, stack in {0: (), **trace.stacks}.items()
    }
    events: list[_Record] = []
    segments: dict[int, int] = {}
    # A block may span segments that adjoin, as it may in PyTorch's expandable segments.
    joins = trace.has_segments
    grow, shrink = ("segment_map", "segment_unmap") if joins else ("segment_alloc", "segment_free")

    def add(action: str, time: int, address: int, size: int, site: int = 0) -> None:
        event = {"action": action, "addr": address, "size": size, "frames": frames[site]}
        events.append({**event, "stream": 0, "time_us": time + 1})

    def grow_until(time: int) -> None:
        while growth and growth[0].time <= time:
            _, address, nbytes = growth.popleft()
            add(grow if nbytes > 0 else shrink, time, address, abs(nbytes))
            segments[address] = nbytes

    for time, (block, size) in enumerate(trace.operations()):
        grow_until(time)
        if size > 0:  # PyTorch records no empty block
            add("alloc", time, addresses[block], size, sites[block])
        elif sizes[block]:
            add("free_requested", time, addresses[block], sizes[block])
            add("free_completed", time, addresses[block], sizes[block])
    grow_until(trace.duration)

    last = np.flatnonzero((trace.died == trace.duration) & (trace.sizes > 0)).tolist()
    live = deque(
        _block(addresses[i], int(trace.footprints[i]), sizes[i], frames[sites[i]])
        for i in sorted(last, key=addresses.__getitem__)
    )
    steps = [
        {"stage": stage, "name": f"ProfilerStep#{number}", "device": 0, "time_us": time}
        for number, span in enumerate(zip([0, *trace.step_ends], trace.step_ends, strict=False))
        for stage, time in zip(("START", "END"), span, strict=True)
    ]
    snapshot = {
        "segments": [_segment(begin, end, live) for begin, end in _spans(segments, joins)],
        "device_traces": [events],
        "external_annotations": steps,
    }
    return pickle.dumps(snapshot, _PROTOCOL)


def _layout(trace: Trace) -> tuple[list[int], deque[Growth]]:
    """Return the addresses and the segments. Without segments, each block gets one of its own."""
    if trace.has_segments:
        return trace.addresses.tolist(), deque(trace.growth)
    addresses = (_FIRST_ADDRESS + np.cumsum(trace.footprints) - trace.footprints).tolist()
    sizes = trace.footprints.tolist()
    return addresses, deque(
        Growth(time + 1, addresses[block], -sizes[block])
        if size == FREED
        else Growth(time, addresses[block], sizes[block])
        for time, (block, size) in enumerate(trace.operations())
        if sizes[block]
    )


def _spans(segments: dict[int, int], join: bool) -> list[list[int]]:
    spans: list[list[int]] = []
    for address, size in sorted(each for each in segments.items() if each[1] > 0):
        if join and spans and spans[-1][1] == address:
            spans[-1][1] += size
        else:
            spans.append([address, address + size])
    return spans


def _block(address: int, size: int, requested: int = 0, frames: Any = None) -> _Record:
    return {
        "address": address,
        "size": size,
        "requested_size": requested,
        "state": "active_allocated" if requested else "inactive",
        "frames": frames or [],
    }


def _segment(address: int, end: int, live: deque[_Record]) -> _Record:
    """Take this segment's blocks from the front of ``live``. The viewer wants the gaps listed."""
    blocks, at = [], address
    while live and live[0]["address"] < end:
        if (block := live.popleft())["address"] >= at:
            blocks += [_block(at, block["address"] - at), block]
            at = block["address"] + block["size"]
    blocks.append(_block(at, end - at))
    active = sum(each["size"] for each in blocks if each["requested_size"])
    return {
        "device": 0,
        "address": address,
        "total_size": max(at, end) - address,
        "allocated_size": active,
        "active_size": active,
        "requested_size": sum(each["requested_size"] for each in blocks),
        "stream": 0,
        "segment_type": "large",
        "segment_pool_id": (0, 0),
        "frames": [],
        "blocks": [each for each in blocks if each["size"] > 0],
    }
