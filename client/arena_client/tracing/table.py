"""Turns a file into rows, however it was compressed, encoded and separated."""

from __future__ import annotations

import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from operator import itemgetter

from arena_client.tracing.format import COLUMNS

_GZIP = b"\x1f\x8b"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
_MOST_BLANK_LINES = 1000  # before the header
_LONGEST_LINE = 1 << 20
_NO_HEADER = "expected the header op,id,bytes"


class CutShortError(ValueError):
    def __init__(self) -> None:
        super().__init__("the compressed file is cut short")


class Table:
    """Raises ValueError for what is broken, and ``line`` then says where.

    Attributes:
        line: Where the latest row began.
        unterminated: Whether the latest line was the last, and had no line end.
    """

    def __init__(self, file: io.BufferedReader) -> None:
        self.line = 1
        self.unterminated = False
        self.delimiter = ","
        self._count = 0
        self._lines = self._read_lines(file)
        self._names: list[str] = []

    def _read_lines(self, file: io.BufferedReader) -> Iterator[str]:
        try:
            binary = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP else file
            start = binary.peek(4)[:4]
            if start in _WORKBOOKS:
                raise ValueError("this is a workbook or a zip archive; save the trace as CSV")
            # A trace is ASCII, so a stray byte is either in an ignored cell or refused later.
            with io.TextIOWrapper(binary, json.detect_encoding(start), errors="replace") as text:
                while line := text.readline(_LONGEST_LINE):
                    if len(line) == _LONGEST_LINE:
                        raise ValueError("the line is too long to be a trace's")
                    self._count += 1
                    self.unterminated = line[-1] != "\n"
                    yield line
        except EOFError:
            raise CutShortError from None
        except (gzip.BadGzipFile, zlib.error) as error:
            if repr(_GZIP[:1]) in str(error):  # how gzip reports half of a member's signature
                raise CutShortError from None
            raise ValueError(f"the compressed file is damaged ({error})") from None

    def read_header(self) -> None:
        """Pass over any title, and learn the delimiter and the order of the columns."""
        titles = 0
        for line in self._lines:
            for delimiter in _DELIMITERS:
                names = _header_cells(line, delimiter)
                found = [name for name in COLUMNS[:3] if name in names]
                if len(found) > 1 or {"alloc", "free"}.intersection(names):
                    self.line, self.delimiter, self._names = self._count, delimiter, names
                    return self._check_header(found)
            titles += bool(line.strip())
            if titles > _MOST_TITLE_LINES:
                break
            if self._count - titles > _MOST_BLANK_LINES:
                raise ValueError(f"{_NO_HEADER}, but found over {_MOST_BLANK_LINES:,} blank lines")
        raise ValueError(_NO_HEADER if titles else f"the file is empty; {_NO_HEADER}")

    def _check_header(self, found: list[str]) -> None:
        if len(found) < 2:
            raise ValueError(f"{_NO_HEADER} before the first row")
        for name in COLUMNS[:3]:
            if (count := self._names.count(name)) != 1:
                fault = "more than one" if count else "no"
                raise ValueError(f"the header has {fault} {name!r} column; {_NO_HEADER}")

    def rows(self) -> Iterator[tuple[str, ...]]:
        """Yield each row's cells in the order of ``COLUMNS``, empty where the file has none."""
        names = self._names
        width = max(index for index, name in enumerate(names) if name) + 1
        pick = itemgetter(*(names.index(name) if name in names else -1 for name in COLUMNS))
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
