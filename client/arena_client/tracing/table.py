"""Turns a file into rows, however it was encoded and separated."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from arena_client.tracing.format import COLUMNS

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
_MOST_BLANK_LINES = 1000  # before the header
_LONGEST_LINE = 1 << 20
_OTHER_KINDS = "an RMM log, a PyTorch memory snapshot or a torch.profiler trace"


class Header(NamedTuple):
    """A kind of table. Its first three columns are required."""

    columns: tuple[str, ...]
    text: str


TRACE_HEADER = Header(COLUMNS, "op,id,bytes")
_NO_HEADER = f"expected the header {TRACE_HEADER.text}"


class Table:
    """Raises ValueError for what is broken, and ``line`` then says where.

    Attributes:
        line: Where the latest row began.
        unterminated: Whether the latest line was the last, and had no line end.
    """

    def __init__(self, content: io.BufferedReader) -> None:
        self.line = 1
        self.unterminated = False
        self.delimiter = ","
        self._count = 0
        self._lines = self._read_lines(content)
        self._names: list[str] = []
        self._columns: tuple[str, ...] = ()

    def _read_lines(self, content: io.BufferedReader) -> Iterator[str]:
        start = content.peek(4)[:4]
        if start in _WORKBOOKS:
            raise ValueError("this is a workbook or a zip archive; save the trace as CSV")
        # A trace is ASCII, so a stray byte is either in an ignored cell or refused later.
        with io.TextIOWrapper(content, json.detect_encoding(start), errors="replace") as text:
            while line := text.readline(_LONGEST_LINE):
                if len(line) == _LONGEST_LINE:
                    raise ValueError("the line is too long to be a trace's")
                self._count += 1
                self.unterminated = line[-1] != "\n"
                yield line

    def read_header(self, *others: Header) -> Header:
        """Pass over any title, and learn the kind of table, its delimiter and its columns."""
        titles = 0
        for line in self._lines:
            for delimiter in _DELIMITERS:
                names = _header_cells(line, delimiter)
                for header in (TRACE_HEADER, *others):
                    if len(set(header.columns[:3]).intersection(names)) > 1:
                        self.line, self.delimiter, self._names = self._count, delimiter, names
                        return self._accept(header)
                if {"alloc", "free"}.intersection(names):
                    self.line = self._count
                    texts = " or ".join(header.text for header in (TRACE_HEADER, *others))
                    raise ValueError(f"expected the header {texts} before the first row")
            titles += bool(line.strip())
            if titles > _MOST_TITLE_LINES:
                break
            if self._count - titles > _MOST_BLANK_LINES:
                raise ValueError(f"{_NO_HEADER}, but found over {_MOST_BLANK_LINES:,} blank lines")
        if not titles:
            raise ValueError(f"the file is empty; {_NO_HEADER}")
        raise ValueError(f"{_NO_HEADER}, or {_OTHER_KINDS}")

    def _accept(self, header: Header) -> Header:
        for name in header.columns[:3]:
            if (count := self._names.count(name)) != 1:
                fault = "more than one" if count else "no"
                raise ValueError(f"the header has {fault} {name!r} column; expected {header.text}")
        self._columns = header.columns
        return header

    def rows(self) -> Iterator[tuple[str, ...]]:
        """Yield each row's cells in the ``Header``'s order, empty where the file has none."""
        names = self._names
        width = max(index for index, name in enumerate(names) if name) + 1
        pick = itemgetter(*(names.index(name) if name in names else -1 for name in self._columns))
        padding = [""] * width
        self.line = self._count + 1
        try:
            for cells in csv.reader(
                self._lines, delimiter=self.delimiter, skipinitialspace=True, strict=True
            ):
                row = pick(cells + padding)
                # A spreadsheet's #N/A in some other column does not make a row a comment.
                if cells and not (cells[0].startswith("#") and row[0] in ("", cells[0])):
                    if len(cells) > width and "".join(cells[width:]).strip():
                        raise ValueError(f"the row has more cells than the header's {width}")
                    yield row
                self.line = self._count + 1
        except csv.Error as error:
            raise ValueError(f"a quoted cell is not closed properly ({error})") from None


def _header_cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip().lower() for cell in cells]
