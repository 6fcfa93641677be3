"""Turns the heap's records into findings that name the user's lines."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from arena_client.runtime.call_sites import new_sites
from arena_client.runtime.suppressions import Suppressions
from arena_core.engine import holder_by_lifetime
from arena_core.errors import CorruptionError
from arena_core.findings import Finding, Frame, LibraryCall, Place
from arena_core.records import BlockInfo, Corruption

_log = logging.getLogger("arena")

_MOST_FINDINGS = 1000
_MOST_SHOWN = 5


def death_of(block: BlockInfo) -> str:
    """Say how a block ended, to follow "it was". A framework's user never calls ``free()``."""
    if block.fate == "dropped":
        return "freed by the loss of its last reference, or by a resize"
    return f"reclaimed by {block.cause}"


def _noun(block: BlockInfo) -> str:
    array = block.framework or block.fate == "dropped"
    return f"{'an array' if array else 'a block'} of {block.size} bytes"


class FindingsLog:
    """One arena's findings. ``note`` is the only way in.

    Attributes:
        listeners: Each is called at once with every new finding, on the thread that found it.
            A finding's count and a leak's figures may change later; ``found`` has the latest.
        suppressions: Decides which findings and mentions are dropped. Logs may share one.
    """

    def __init__(self) -> None:
        self.sites = new_sites()
        self.listeners: list[Callable[[Finding], None]] = []
        self.suppressions = Suppressions()
        self._found: dict[object, Finding] = {}  # by signature
        self._mentions: dict[object, Finding] = {}
        self._unraised: list[Finding] = []
        self.quiet = False  # set by a caller that prints the findings itself

    @property
    def found(self) -> list[Finding]:
        """The first thousand findings, without repeats."""
        return list(self._found.values())

    @property
    def mentions(self) -> list[Finding]:
        """Remarks that are shown and do not fail a run."""
        return list(self._mentions.values())

    def show(self, findings: list[Finding]) -> None:
        for finding in () if self.quiet else {each.signature: each for each in findings}.values():
            _log.warning("%s", finding)

    def show_unraised(self) -> None:
        findings, self._unraised = self._unraised, []
        self.show(findings)

    def place(self, site_number: int) -> Place:
        place = tuple(Frame(*frame) for frame in self.sites.frames(site_number))
        if inside := self.sites.library_frame(site_number):
            place = LibraryCall(place)
            place.inside = Frame(*inside)
        return place

    def name_holder(self, block: BlockInfo) -> str:
        place = self.place(block.born_site)
        return str(place[0]) if place else holder_by_lifetime(block)

    def _about(
        self, kind: str, summary: str, block: BlockInfo, used: int, offset: int | None = None
    ) -> Finding:
        born, viewed, died = map(self.place, (block.born_site, block.view_site, block.died_site))
        return Finding(kind, summary, block.size, offset, born, viewed, died, self.place(used))

    def use_after_free(self, block: BlockInfo, use: str, site_number: int) -> Finding:
        summary = f"{use}, which was reclaimed by {block.cause}"
        return self._about("use-after-free", summary, block, site_number)

    def bad_read(
        self,
        kind: Literal["uninitialised-read", "use-after-free"],
        block: BlockInfo,
        site_number: int,
        *,
        reader: str = "",
        offset: int | None = None,
    ) -> Finding:
        """Describe a read of ``block`` at a site. ``reader`` names an operator, if one is known."""
        which = f"{_noun(block)} was read" + (f" by {reader}" if reader else "")
        if kind == "uninitialised-read":
            summary = f"{which} before it was written"
            block = block._replace(died_site=0)
        else:
            summary = f"{which} after it was {death_of(block)}"
        return self._about(kind, summary, block, site_number, offset)

    def corruption(self, found: Corruption) -> Finding:
        block = found.block
        if not block:
            summary = f"free memory at {found.address:#x} was written to"
            return Finding("stale-write", summary, used=self.place(found.site))
        offset, which = found.address - block.address, _noun(block)
        if not found.overrun:
            summary = f"{which} was written at offset {offset} after it was {death_of(block)}"
            return self._about("stale-write", summary, block, found.site, offset)
        side = "before its start" if offset < 0 else "past its end"
        summary = f"{which} was written {side}, at offset {offset}"
        if block.fate not in ("live", "dropped"):
            summary += f"; it was reclaimed by {block.cause}"
        return self._about("overrun", summary, block, found.site, offset)

    def note(self, finding: Finding) -> bool:
        """Record a finding unless it is suppressed, and return whether it is new.

        A repeat raises the first one's count. A repeat of a leak replaces its figures.
        """
        return not self.suppressions.apply_to(finding) and self._record(finding)

    def _record(self, finding: Finding) -> bool:
        # pytest keeps "path::name (phase)" there, so the processes that a test starts see it too.
        if test := os.environ.get("PYTEST_CURRENT_TEST"):
            finding = replace(finding, test=test.rsplit(" (", 1)[0])
        self._mentions.pop(finding.signature, None)
        if not _merge(self._found, finding):
            return False
        for listener in self.listeners:
            listener(finding)
        return True

    def mention(self, finding: Finding) -> bool:
        """Record a remark as ``note`` records a finding, without calling the listeners."""
        if finding.signature in self._found or self.suppressions.apply_to(finding):
            return False
        return _merge(self._mentions, finding)

    def add(self, corruptions: list[Corruption]) -> None:
        """Keep corruptions for the next ``raise_unraised``."""
        for finding in map(self.corruption, corruptions):
            if self.suppressions.apply_to(finding):
                continue
            self._record(finding)
            if len(self._unraised) < _MOST_FINDINGS:
                self._unraised.append(finding)

    def raise_unraised(self) -> None:
        if not self._unraised:
            return
        findings, self._unraised = self._unraised, []
        distinct: dict[object, Finding] = {}
        for finding in findings:
            distinct.setdefault(finding.signature, finding)
        lines = [str(each) for each in distinct.values()][:_MOST_SHOWN]
        if len(findings) > len(lines):
            lines.append(f"and {len(findings) - len(lines)} more")
        raise CorruptionError("\n".join(lines), findings)


def _merge(known: dict[object, Finding], finding: Finding) -> bool:
    """Add a finding or fold it into its first occurrence, and return whether it was added."""
    signature = finding.signature
    if first := known.get(signature):
        if finding.kind == "leak":
            known[signature] = replace(finding, test=first.test)
        else:
            known[signature] = replace(first, count=first.count + finding.count)
        return False
    return len(known) < _MOST_FINDINGS and known.setdefault(signature, finding) is finding
