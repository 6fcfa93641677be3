"""Describes arenas in the format of ``torch.cuda.memory._snapshot``, which PyTorch's viewer reads.

Segments that lie side by side are shown as one, as PyTorch shows its own expandable segments.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping
from typing import Any

from arena_client.frameworks.torch.history import Frames, History
from arena_client.frameworks.torch.stats import mappings_of
from arena_client.runtime.lease import LeaseRuntime
from arena_core.sizes import round_up

_ROUNDING = 512


def snapshot(
    runtimes: Mapping[int, LeaseRuntime],
    history: History,
    gpus: int,
    request: tuple[int, ...] | None,
) -> dict[str, Any]:
    """``request`` is a pool's two numbers, and perhaps whether traces are wanted."""
    first, second, with_traces = (*(request or (0, 0)), True)[:3]
    shown = {} if first or second else dict(runtimes)  # an arena has no private pools
    segments = [each for gpu in sorted(shown) for each in _segments(gpu, shown[gpu], history)]
    traces = [history.trace_of(gpu) for gpu in range(gpus)] if with_traces else []
    for gpu in shown:
        active = sum(each["active_size"] for each in segments if each["device"] == gpu)
        history.record("snapshot", gpu, 0, active)
    return {
        "segments": segments,
        "device_traces": traces,
        "allocator_settings": {"expandable_segments": True, "max_split_size": -1},
        "external_annotations": [],
        "host_segments": [],
        "host_traces": [],
    }


def _segments(gpu: int, runtime: LeaseRuntime, history: History) -> Iterator[dict[str, Any]]:
    live = runtime.heap.reports.live_blocks()
    blocks = sorted((block.address, block.size) for block in live if block.size)
    frames = history.frames_of(address for address, _ in blocks)
    for begin, end in _runs(runtime):
        first, last = bisect.bisect(blocks, (begin,)), bisect.bisect(blocks, (end,))
        parts, at = [], begin
        for n in range(first, last):
            address, requested = blocks[n]
            following = blocks[n + 1][0] if n + 1 < last else end
            size = min(round_up(requested, _ROUNDING), following - address)
            parts += [_block(at, address - at, 0, []), _block(address, size, requested, frames[n])]
            at = address + size
        parts.append(_block(at, end - at, 0, []))
        in_use = sum(part["size"] for part in parts if part["requested_size"])
        yield {
            "device": gpu,
            "address": begin,
            "total_size": end - begin,
            "allocated_size": in_use,
            "active_size": in_use,
            "requested_size": sum(part["requested_size"] for part in parts),
            "stream": 0,  # any stream may have blocks in it
            "segment_type": "large",
            "segment_pool_id": (0, 0),
            "is_expandable": True,
            "frames": [],
            "blocks": [part for part in parts if part["size"]],
        }


def _runs(runtime: LeaseRuntime) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for begin, end in sorted(mapping.span for mapping in mappings_of(runtime)):
        runs.append((runs.pop()[0] if runs and runs[-1][1] == begin else begin, end))
    return runs


def _block(address: int, size: int, requested: int, frames: Frames) -> dict[str, Any]:
    return {
        "address": address,
        "size": size,
        "requested_size": requested,
        "state": "active_allocated" if requested else "inactive",
        "frames": frames,
    }
