"""Reads the memory events of a Chrome trace from ``torch.profiler``."""

from __future__ import annotations

import json
import re
from collections import defaultdict, deque
from typing import Any, NamedTuple

from arena_client.tracing.format import SourceLine, Stack, Trace
from arena_client.tracing.interop.builder import (
    LONGEST_NAME,
    MOST_FRAMES,
    Builder,
    check_device_count,
    choose_device,
    field,
    is_pytorch_file,
    step_marks,
)
from arena_client.tracing.unpacking import check_containers

# A CSV file's title may begin with a bracket too.
SIGNATURE = re.compile(
    r'\s*[{[].*"(?:traceEvents|schemaVersion|deviceProperties|ph)"\s*:', re.DOTALL
)

_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "hip", 12: "xpu", 13: "mps"}  # c10::DeviceType
_MEMORY, _OUT_OF_MEMORY = "[memory]", "[OutOfMemory]"
_CALLS = ("cpu_op", "user_annotation", "python_function")
_PYTHON_CALL = re.compile(r"(.*)\(([0-9]{1,9})\): (.*)")


class _Event(NamedTuple):
    time: float
    args: dict[str, Any]
    failed: bool
    stack: Stack


class _Call(NamedTuple):
    end: float
    operator: Stack  # the outermost, which is the one that the program called
    callers: Stack


def read(data: bytes, device: str | None) -> Trace:
    threads, ends = defaultdict(list), []
    for event in _load(data):
        name = field(event, "name", str, "")
        if name in (_MEMORY, _OUT_OF_MEMORY) or event.get("cat") in _CALLS:
            threads[_identifier(event, "pid"), _identifier(event, "tid")].append(event)
            if "#" in name:
                ends.append((name, _time(event, "ts") + _time(event, "dur")))
    devices = defaultdict(list)
    for events in threads.values():
        for each in _memory_events(events):
            devices[_device_name(each.args)].append(each)
    if not devices:
        raise ValueError(
            "the profile has no memory events; record it with "
            "torch.profiler.profile(profile_memory=True, with_stack=True)"
        )
    check_device_count(len(devices))
    marks = step_marks(ends)
    builders = {name: _device(events, marks) for name, events in devices.items()}
    return choose_device(builders, device, "a torch.profiler trace")


def _load(data: bytes) -> list[Any]:
    text = data.decode(json.detect_encoding(data), "replace")
    check_containers(text.count("[") + text.count("{"), len(text))
    try:
        document = json.loads(text, strict=False)  # the profiler does not escape every name
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"the JSON is damaged or cut short ({error})") from None
    return document if isinstance(document, list) else field(document, "traceEvents", list)


def _identifier(event: dict[str, Any], name: str) -> int | str:
    return event[name] if isinstance(event.get(name), str) else field(event, name, int, 0)


def _time(event: dict[str, Any], name: str) -> float:
    time = event.get(name, 0)
    if not (isinstance(time, (int, float)) and abs(time) < 1e30):
        raise ValueError(f"an event's {name!r} is not a time")
    return time


def _device_name(args: dict[str, Any]) -> str:
    kind = field(args, "Device Type", int)
    name = _DEVICE_TYPES.get(kind, f"type{kind}")
    return f"{name}:{field(args, 'Device Id', int)}" if kind else name


def _memory_events(events: list[Any]) -> list[_Event]:
    """Give each of one thread's memory events the calls that were running at its time."""
    found, running = [], [_Call(float("inf"), (), ())]
    for event in sorted(events, key=lambda each: (_time(each, "ts"), -_time(each, "dur"))):
        name, time = field(event, "name", str, "")[:LONGEST_NAME], _time(event, "ts")
        while running[-1].end <= time:
            running.pop()
        _, operator, callers = running[-1]
        if name in (_MEMORY, _OUT_OF_MEMORY):
            args = field(event, "args", dict)
            found.append(_Event(time, args, name == _OUT_OF_MEMORY, operator + callers))
            continue
        if event["cat"] == "cpu_op":
            name = name.removeprefix("autograd::engine::evaluate_function: ")
            operator = operator or (SourceLine("", 0, name, ""),)
        elif (call := _PYTHON_CALL.fullmatch(name)) and not is_pytorch_file(call[1]):
            callers = (SourceLine(call[1], int(call[2]), call[3], ""), *callers[: MOST_FRAMES - 2])
        running.append(_Call(time + _time(event, "dur"), operator, callers))
    return found


def _device(events: list[_Event], step_ends: list[float]) -> Builder:
    builder, marks = Builder(), deque(step_ends)
    totals: list[int] = []  # PyTorch's own count: before the first event, then after each
    for time, args, failed, stack in sorted(events, key=lambda each: each.time):
        while marks and marks[0] < time:
            marks.popleft()
            builder.step()
        size = field(args, "Bytes", int)
        if failed:
            builder.failed(size)
            continue
        if "Total Allocated" in args:
            total = field(args, "Total Allocated", int)
            totals += [total] if totals else [total - size, total]
        builder.reserved(field(args, "Total Reserved", int, 0))
        if size > 0:
            builder.alloc(field(args, "Addr", int), size, stack)
        elif size:
            builder.free(field(args, "Addr", int), -size)
    if marks:
        builder.step()
    # The blocks that outlive the whole recording have no events, so they become one block.
    if totals and totals[0] > builder.early_bytes:
        builder.was_live(0, totals[0] - builder.early_bytes)
    if totals and max(totals) != builder.peak_bytes():
        builder.notes.append(
            f"PyTorch's own count peaks at {max(totals):,} bytes. The events differ from it, "
            "as when a thread that was not profiled allocates."
        )
    return builder
