"""Suppression files: rules for the findings that the user does not want reported.

Each line is a kind, or ``*``, followed by any of three conditions::

    version 1
    leak file=loader.py function=cache_*   # a bounded cache
    uninitialised-read file="third party/" at=read

A rule applies if one of the lines that a finding names meets all of its conditions.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from arena_core.findings import KINDS, Finding, Frame, frames_of, printable

VERSION = 1
MOST_BYTES = 256 * 1024
MOST_RULES = 1000
LONGEST_LINE = 1000

_MOST_COUNTED = 100_000
_PLACES = {
    "allocated": "allocated",
    "viewed": "viewed",
    "reclaimed": "reclaimed",
    "read": "used",
    "used": "used",
    "noticed": "used",
}
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?:^|\s)#.*""")
_CONDITION = re.compile(r"""\s*(\w+)\s*[=:]\s*(?:"([^"]+)"|'([^']+)'|([^\s"'=]+))(?=\s|$)""")
_CURLY_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")


class Rule(NamedTuple):
    """``source`` names the rule's file in the summary. An empty field stands for any value."""

    source: str
    kind: str = ""
    file: str = ""
    line: int = 0
    function: str = ""
    at: str = ""

    def matches(self, finding: Finding) -> bool:
        if self.kind not in ("", finding.kind):
            return False
        if not (self.file or self.function):
            return True
        fields = [self.at] if self.at else set(_PLACES.values())
        places = (getattr(finding, field) for field in fields)
        return any(self._names(frame) for place in places for frame in frames_of(place))

    def _names(self, frame: Frame) -> bool:
        """A file's pattern matches whole parts of a path, so a folder covers all that is in it."""
        return (
            self.line in (0, frame.line)
            and fnmatchcase(frame.function, self.function or "*")
            and fnmatchcase(f"/{frame.file}/", f"*/{self.file or '*'}/*")
        )


class Suppressions:
    """The built-in rules and the user's, and the findings that they have suppressed."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._rules = (*_built_in(), *rules)
        self._sources: dict[object, str] = {}  # by the suppressed finding's signature

    def apply_to(self, finding: Finding) -> bool:
        rule = next((rule for rule in self._rules if rule.matches(finding)), None)
        if rule and len(self._sources) < _MOST_COUNTED:
            self._sources.setdefault(finding.signature, rule.source)
        return rule is not None

    def describe(self) -> list[str]:
        """Return a sentence for each file whose rules have suppressed something."""
        sources = list(self._sources.values())
        counts = {source: sources.count(source) for source in dict.fromkeys(sources)}
        return [
            f"{count:,} finding{' was' if count == 1 else 's were'} suppressed by {source}"
            for source, count in counts.items()
        ]


@functools.cache
def _built_in() -> tuple[Rule, ...]:
    text = Path(__file__).with_name("default.supp").read_text("utf-8")
    return parse_rules(text, "the built-in rules for libraries")


def read_rules(path: str | os.PathLike[str]) -> tuple[Rule, ...]:
    """Read a suppression file.

    Raises:
        ValueError: The file cannot be read, or is not valid. The message names the line.
    """
    name = printable(os.fspath(path))
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise ValueError(f"{name} is over the limit of {MOST_BYTES // 1024} KiB")
    return parse_rules(data.decode("utf-8-sig", "replace"), name)


def parse_rules(text: str, source: str) -> tuple[Rule, ...]:
    rules: list[Rule] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        try:
            rules += _rules_on(line, source)
            if len(rules) > MOST_RULES:
                raise ValueError(f"a file may have {MOST_RULES:,} rules at most")
        except ValueError as problem:
            raise ValueError(f"{source}, line {number}: {problem}") from None
    return tuple(rules)


def _rules_on(line: str, source: str) -> list[Rule]:
    if len(line) > LONGEST_LINE:
        raise ValueError(f"a line may have {LONGEST_LINE:,} characters at most")
    code = _COMMENT.sub(lambda found: found[1] or "", line.translate(_CURLY_QUOTES)).strip()
    if "\0" in line or "\ufffd" in code:
        raise ValueError("this is not UTF-8 text; save the file as UTF-8")
    if not code:
        return []
    if version := re.fullmatch(r"version[\s=:]*(.*)", code, re.IGNORECASE):
        if version[1] != str(VERSION):
            raise ValueError(f"this release reads version {VERSION}, not {version[1]!r}")
        return []
    word, *rest = code.split(maxsplit=1)
    kind = word.lower().removesuffix(":").replace("initialized", "initialised")
    if kind not in (*KINDS, "*"):
        raise ValueError(f"a rule starts with one of {', '.join(KINDS)} or *, not {word!r}")
    given = dict(_conditions("".join(rest)))
    file, row = _file_pattern(given["file"]) if "file" in given else ("", 0)
    function, at = given.get("function", "").removesuffix("()"), given.get("at", "").lower()
    if "function" in given and not re.fullmatch(r"[\w*?<>]+", function):
        raise ValueError(f"function= takes a bare name, with no class or module, not {function!r}")
    if at and at not in _PLACES:
        raise ValueError(f"at= takes one of {', '.join(_PLACES)}, not {at!r}")
    if not (file or function) and (at or kind == "*"):
        raise ValueError("this rule needs file= or function= too")
    return [Rule(source, kind.strip("*"), file, row, function, _PLACES.get(at, ""))]


def _conditions(text: str) -> Iterator[tuple[str, str]]:
    unused, position = ["file", "function", "at"], 0
    while position < len(text):
        found = _CONDITION.match(text, position)
        if not found or (key := found[1].lower()) not in unused:
            raise ValueError(
                "expected file=PATH, function=NAME or at=PLACE, once each and with quotes round "
                f"any spaces, not {text[position:].strip()!r}"
            )
        unused.remove(key)
        position = found.end()
        yield key, found[2] or found[3] or found[4]


def _file_pattern(text: str) -> tuple[str, int]:
    """Return the pattern, in which only * and ? are special, and the line that follows a colon."""
    found = re.fullmatch(r"(.*):([1-9][0-9]{0,8})", text)
    path, line = (found[1], int(found[2])) if found else (text, 0)
    parts = [part for part in re.split(r"[/\\]", path.strip()) if part not in ("", ".")]
    if not parts or ".." in parts or parts[0] == "~" or re.search(r"[:,;][\d-]*$", path):
        raise ValueError(f"file= takes the end of a path, or PATH:LINE, not {text!r}")
    return "/".join(parts).replace("[", "[[]"), line
