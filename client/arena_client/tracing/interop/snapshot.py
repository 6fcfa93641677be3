"""Reads a PyTorch memory snapshot. ``torch.cuda.memory._snapshot`` documents the format."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from typing import Any, NamedTuple

from arena_client.tracing.format import SourceLine, Stack, Trace
from arena_client.tracing.interop import plain_pickle
from arena_client.tracing.interop.builder import (
    LONGEST_NAME,
    MOST_FRAMES,
    Builder,
    Segments,
    check_device_count,
    choose_device,
    field,
    is_pytorch_file,
    step_marks,
)

SIGNATURE = re.compile(rb"\x80[\x02-\x05]")

_RESERVES = {
    "segment_alloc": True,
    "segment_map": True,
    "segment_free": False,
    "segment_unmap": False,
}
_PYTHON_FILE = re.compile(r"\.py$|^<.*>$")
_AUTOGRAD_NODE = re.compile(r"torch::autograd::(?:generated::)?(\w+)::apply\(")


def read(data: bytes, device: str | None) -> Trace:
    snapshot = plain_pickle.loads(data)
    if not (isinstance(snapshot, dict) and "segments" in snapshot):
        raise ValueError("the pickle is not a memory snapshot from _dump_snapshot()")
    builders = _Snapshot(snapshot).builders()
    if not builders:
        raise ValueError(
            "the snapshot has no memory events; call torch.cuda.memory._record_memory_history() "
            "before the work, and _dump_snapshot() while it is still on"
        )
    return choose_device(builders, device, "a PyTorch memory snapshot")


class _Call(NamedTuple):
    stack: Stack
    in_optimizer: bool


class _Snapshot:
    """A pickle can refer to one object many times, so nothing here visits an object twice."""

    def __init__(self, snapshot: dict[str, Any]) -> None:
        self._snapshot = snapshot
        self._visited: set[int] = set()
        self._calls: dict[int, _Call] = {}  # these two are keyed by identity
        self._frames: dict[int, tuple[int, SourceLine]] = {}
        self._marks = step_marks(
            (field(each, "name", str), field(each, "time_us", int))
            for each in self._once(field(snapshot, "external_annotations", list, []))
            if field(each, "stage", str) == "END"
        )

    def _once(self, records: Any) -> list[Any]:
        if not isinstance(records, list):
            raise ValueError("a device's trace is not a list")
        for record in records:
            if id(record) in self._visited:
                raise ValueError("the snapshot lists one record twice, which PyTorch never does")
            self._visited.add(id(record))
        return records

    def builders(self) -> dict[str, Builder]:
        segments = defaultdict(list)
        for segment in self._once(field(self._snapshot, "segments", list)):
            segments[field(segment, "device", int, 0)].append(segment)
        traces = field(self._snapshot, "device_traces", list, [])
        check_device_count(len(traces))
        builders = {
            f"cuda:{index}": self._device(events, segments[index])
            for index, events in enumerate(traces)
            if self._once(events)
        }
        return {name: builder for name, builder in builders.items() if not builder.empty}

    def _device(self, events: list[Any], segments: list[Any]) -> Builder:
        builder = Builder()
        for begin, end in _first_segments(events, segments):
            builder.segment(begin, end - begin, reserved=True)
        self._add_events(builder, events)
        if builder.empty:
            return builder
        for segment in segments:
            address = field(segment, "address", int)
            for block in self._once(field(segment, "blocks", list)):
                size = field(block, "size", int)
                if field(block, "state", str) != "inactive":
                    requested = field(block, "requested_size", int, size)
                    builder.was_live(address, requested, self._call(block).stack)
                address += size
        builder.notes.append(
            f"The peak is {builder.peak_bytes():,} bytes as requested (requested_bytes.all.peak). "
            "max_memory_allocated() also counts PyTorch's rounding, which a snapshot omits."
        )
        return builder

    def _add_events(self, builder: Builder, events: list[Any]) -> None:
        actions = [field(event, "action", str) for event in events]
        # A block that waits for another stream holds its memory until its free is completed.
        free = "free_completed" if "free_completed" in actions else "free_requested"
        marks, stepping, inferred = deque(self._marks), False, False
        for action, event in zip(actions, events, strict=True):
            while marks and marks[0] < field(event, "time_us", int, 0):
                marks.popleft()
                builder.step()
            if action == "alloc":
                call = self._call(event)
                if stepping and not call.in_optimizer:
                    builder.step()
                stepping = call.in_optimizer and not self._marks
                inferred |= stepping
                builder.alloc(*_span(event), call.stack)
            elif action in (free, "free"):
                builder.free(*_span(event))
            elif action in _RESERVES:
                builder.segment(*_span(event), _RESERVES[action])
            elif action == "oom":
                builder.failed(field(event, "size", int))
        if marks or stepping:
            builder.step()
        if inferred:
            builder.notes.append(
                "Steps come from call stacks, so an optimizer step that allocates nothing is "
                "missed. _record_memory_history(global_record_annotations=True) marks every step."
            )

    def _call(self, record: Any) -> _Call:
        if not (frames := field(record, "frames", list, [])):
            return _Call((), False)
        if id(frames) not in self._calls:
            ranked = [self._frames.get(id(each)) or self._frame(each) for each in frames]
            best = max(rank for rank, _ in ranked)
            self._calls[id(frames)] = _Call(
                tuple(line for rank, line in ranked if rank == best > 0)[:MOST_FRAMES],
                any(_is_optimizer_step(line) for rank, line in ranked if rank == 2),
            )
        return self._calls[id(frames)]

    def _frame(self, frame: Any) -> tuple[int, SourceLine]:
        """Rank the program's own Python over PyTorch's, and that over autograd's C++ nodes."""
        file = field(frame, "filename", str)[-LONGEST_NAME:]
        function = field(frame, "name", str)[:LONGEST_NAME]
        rank, line = 0, SourceLine(file, field(frame, "line", int), function, "")
        if _PYTHON_FILE.search(file):
            rank = 2 if is_pytorch_file(file) else 3
        elif node := _AUTOGRAD_NODE.match(function):  # the backward pass has no Python
            rank, line = 1, SourceLine("", 0, node[1], "")
        self._frames[id(frame)] = rank, line
        return rank, line


def _is_optimizer_step(line: SourceLine) -> bool:
    # PyTorch puts this wrapper around every optimizer's step().
    return line.function == "wrapper" and line.file.endswith("torch/optim/optimizer.py")


def _span(event: Any) -> tuple[int, int]:
    return field(event, "addr", int), field(event, "size", int)


def _first_segments(events: list[Any], last_segments: list[Any]) -> list[tuple[int, int]]:
    """A snapshot lists the segments at its end, so undo the events to find those at its start."""
    segments = Segments()
    for each in last_segments:
        segments.change(field(each, "address", int), field(each, "total_size", int), reserved=True)
    for event in reversed(events):
        if (action := field(event, "action", str)) in _RESERVES:
            segments.change(*_span(event), not _RESERVES[action])
    return segments.spans
