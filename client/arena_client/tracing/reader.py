"""Reads a trace of any format, and checks that it could have happened."""

from __future__ import annotations

import bisect
import io
import json
import os
from array import array
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from arena_client.tracing.format import (
    VERSION,
    Growth,
    Origin,
    RecordedFinding,
    SourceLine,
    Stack,
    Trace,
    TraceError,
    add_size,
)
from arena_client.tracing.interop import profiler, rmm, snapshot
from arena_client.tracing.numbers import Numbers
from arena_client.tracing.table import Table
from arena_client.tracing.unpacking import CutShortError, read_whole, unpacked

_T = TypeVar("_T")
_LIVE = -1


def read_trace(path: str | os.PathLike[str], *, device: str | None = None) -> Trace:
    """Read a plain or recorded trace, a PyTorch snapshot or profile, or an RMM log.

    Args:
        device: Which device of a snapshot or a profile; by default the one with the highest peak.

    Raises:
        TraceError: It is broken, past a limit, or its version is newer than this program.
    """
    with open(path, "rb") as file:
        content = unpacked(file)
        table, is_table = Table(content), True
        try:
            if read := _document_reader(content):
                is_table = False
                return read(read_whole(content), device)
            header = table.read_header(rmm.HEADER)
            if device is not None:
                raise ValueError("a device can be chosen only in a snapshot or a profile")
            if header is rmm.HEADER:
                return rmm.read(table)
            return _Builder(Numbers(table.delimiter)).build(table)
        except ValueError as error:
            raise TraceError(os.fspath(path), table.line if is_table else 0, str(error)) from None


def _document_reader(content: io.BufferedReader) -> Callable[[bytes, str | None], Trace] | None:
    start = content.peek()
    if snapshot.SIGNATURE.match(start):
        return snapshot.read
    text = start.decode(json.detect_encoding(start), "replace")
    return profiler.read if profiler.SIGNATURE.match(text) else None


class _Builder:
    def __init__(self, numbers: Numbers) -> None:
        self._number = numbers.read
        self._time = self._total_bytes = 0
        self._blocks: dict[int, int] = {}  # by the file's id
        self._sizes, self._born, self._died = array("q"), array("q"), array("q")
        self._addresses, self._sites = array("q"), array("q")
        self._step_ends: list[int] = []
        self._segments: list[tuple[int, int]] = []  # begin and end, in order
        self._growth: list[Growth] = []
        self._stacks: dict[int, Stack] = {}
        self._findings: list[RecordedFinding] = []
        self._origin: Origin | None = None
        self._ended = False

    def build(self, table: Table) -> Trace:
        try:
            for row in table.rows():
                if table.unterminated and self._origin and row[0] != "end":
                    break
                self._add(*row)
        except ValueError as error:
            # A program that is killed in mid-write leaves a torn last row.
            torn = table.unterminated or isinstance(error, CutShortError)
            if not (torn and self._origin):
                raise
        if not (self._origin or self._sizes or self._step_ends):
            raise ValueError("the trace has no rows")
        columns = (self._sizes, self._born, self._died, self._addresses, self._sites)
        sizes, born, died, addresses, sites = (np.array(each, np.int64) for each in columns)
        return Trace(
            duration=self._time,
            sizes=sizes,
            born=born,
            died=np.where(died == _LIVE, self._time, died),
            addresses=addresses,
            sites=sites,
            step_ends=self._step_ends,
            growth=self._growth,
            stacks=self._stacks,
            findings=self._findings,
            origin=self._origin,
            complete=self._ended or not self._origin,
        )

    def _add(self, op: str, name: str, nbytes: str, address: str, site: str, data: str) -> None:
        op = op.strip().lower()
        if not op:
            if name.strip() or nbytes.strip():
                raise ValueError("the op column is empty")
        elif self._ended:
            raise ValueError("there is a row after the trace's end")
        elif op == "alloc":
            self._alloc(name, nbytes, address, site)
        elif op == "free":
            self._free(name, nbytes)
        elif op == "step":
            self._step_ends.append(self._time)
        elif op == "version":
            self._version(name, data)
        elif not self._origin:
            raise ValueError(f"op {op[:40]!r} is not alloc, free or step")
        elif op in ("grow", "shrink"):
            self._segment(op, self._number(address, "address"), self._size(nbytes))
        elif op == "site":
            self._stacks[self._number(name, "id")] = _stack(_field(_json(data), "frames", list))
        elif op == "finding":
            self._findings.append(_finding(self._time, _json(data)))
        elif op == "end":
            self._ended = True
        else:
            raise ValueError(f"op {op[:40]!r} is not part of version {VERSION} of the format")

    def _version(self, number: str, data: str) -> None:
        if self._origin or self._time or self._step_ends:
            raise ValueError("a version row must be the first row")
        if (version := self._number(number, "id")) > VERSION:
            raise ValueError(
                f"this trace has format version {version}, and this arena-broker reads up to "
                f"version {VERSION}; upgrade arena-broker"
            )
        if not version:
            raise ValueError("there is no format version 0")
        about = _json(data)
        self._origin = Origin(
            _field(about, "name", str),
            _field(about, "device", str),
            _field(about, "debug", bool),
            _field(about, "step", int),
        )

    def _size(self, text: str) -> int:
        size = self._number(text, "bytes")
        self._total_bytes = add_size(self._total_bytes, size)
        return size

    def _alloc(self, name: str, nbytes: str, address: str, site: str) -> None:
        number, size, place, stack = self._number(name, "id"), self._size(nbytes), 0, 0
        if number in self._blocks:
            raise ValueError(f"id {number} was allocated before; ids are never reused")
        if self._origin:
            place, stack = self._number(address, "address"), self._number(site or "0", "site")
            if stack and stack not in self._stacks:
                raise ValueError(f"site {stack} has no site row before this one")
        self._blocks[number] = len(self._sizes)
        self._sizes.append(size)
        self._born.append(self._time)
        self._died.append(_LIVE)
        self._addresses.append(place)
        self._sites.append(stack)
        self._time += 1

    def _free(self, name: str, nbytes: str) -> None:
        number = self._number(name, "id")
        block = self._blocks.get(number)
        if block is None:
            raise ValueError(f"id {number} is freed, but was never allocated")
        if self._died[block] != _LIVE:
            raise ValueError(f"id {number} is freed twice")
        size = self._sizes[block]
        if nbytes.strip() and self._number(nbytes, "bytes") not in (0, size):
            raise ValueError(f"id {number} is freed as {nbytes.strip()} bytes, but has {size}")
        self._died[block] = self._time
        self._time += 1

    def _segment(self, op: str, address: int, size: int) -> None:
        segments, span = self._segments, (address, address + size)
        at = bisect.bisect_left(segments, span)
        if op == "shrink":
            if segments[at : at + 1] != [span]:
                raise ValueError(f"the arena has no segment of {size} bytes at address {address}")
            del segments[at]
        else:
            neighbours = segments[max(at - 1, 0) : at + 1]
            if not size or any(begin < span[1] and address < end for begin, end in neighbours):
                raise ValueError(f"the segment at address {address} is empty or overlaps another")
            segments.insert(at, span)
        self._growth.append(Growth(self._time, address, size if op == "grow" else -size))


def _json(data: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise ValueError(f"the data column is not JSON: {data[:40]!r}") from None


def _field(record: Any, name: str, kind: type[_T]) -> _T:
    value = record.get(name) if isinstance(record, dict) else None
    if not isinstance(value, kind):
        raise ValueError(f"the data column has no {name!r} of type {kind.__name__}")
    return value


def _stack(frames: list[Any]) -> Stack:
    return tuple(
        SourceLine(
            _field(frame, "file", str),
            _field(frame, "line", int),
            _field(frame, "function", str),
            _field(frame, "source", str),
        )
        for frame in frames
    )


def _finding(time: int, record: Any) -> RecordedFinding:
    places = _field(record, "places", dict)
    return RecordedFinding(
        time,
        _field(record, "kind", str),
        _field(record, "summary", str),
        {label: _stack(_field(places, label, list)) for label in places},
    )
