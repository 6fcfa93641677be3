"""Whole numbers as spreadsheets write them. One that may have lost digits is refused."""

from __future__ import annotations

import re

_LIMIT = 1 << 63
_LONGEST = 40

_ZERO_FRACTION = re.compile(r"([0-9]+)(?:[.,]0*)?")
_GROUPED = re.compile(
    r"(?P<whole>[1-9][0-9]{0,2}(?P<mark>[.,'\u2019 \xa0\u202f])(?:[0-9]{2,3}(?P=mark))*[0-9]{3})"
    r"(?:(?!(?P=mark))[.,]0+)?"
)
_THOUSANDS_OR_UNITS = re.compile(r"[1-9][0-9]{0,2}([.,])000")
_SCIENTIFIC = re.compile(r"([0-9]+)(?:[.,]([0-9]+))?[eE]\+?([0-9]{1,2})")


class Numbers:
    """Reads one file's numbers. ``1.000`` is a thousand only in a file that groups with dots."""

    def __init__(self, delimiter: str) -> None:
        self._dots_may_group = delimiter != ","
        self._grouping = {",": {","}, ";": {"."}}.get(delimiter, set())

    def read(self, text: str, column: str) -> int:
        if len(text) < 19 and text.isdigit() and text.isascii():
            return int(text)
        text = text.strip()
        if not text:
            raise ValueError(f"the {column} column is empty")
        try:
            if len(text) > _LONGEST or (number := self._spelled(text.removeprefix("+"))) >= _LIMIT:
                raise ValueError("is too long for a number")
        except ValueError as error:
            raise ValueError(f"{column} {text[:_LONGEST]!r} {error}") from None
        return number

    def _spelled(self, text: str) -> int:
        if (match := _THOUSANDS_OR_UNITS.fullmatch(text)) and match[1] not in self._grouping:
            raise ValueError(f"could be {text[:-4]} or {text[:-4]}000; write it in plain digits")
        if (match := _GROUPED.fullmatch(text)) and (match["mark"] != "." or self._dots_may_group):
            self._grouping.add(match["mark"])
            return int(match["whole"].replace(match["mark"], ""))
        if match := _ZERO_FRACTION.fullmatch(text):
            return int(match[1])
        if match := _SCIENTIFIC.fullmatch(text):
            whole, fraction, exponent = match[1], match[2] or "", int(match[3])
            if len(fraction) < exponent:
                raise ValueError("may have been rounded; save the column with all of its digits")
            if not fraction[exponent:].strip("0"):
                return int(whole + fraction[:exponent])
        raise ValueError("is negative" if text.startswith("-") else "is not a whole number")
