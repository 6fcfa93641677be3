"""Decides which reads of unwritten memory are bugs.

Correct programs compute on a partly written buffer, and then slice or mask the bad results away.
So the first computation on unwritten memory is only remembered, and its results are followed. It
becomes a finding when:

- a bad value reaches Python, through ``item``, ``tolist``, ``equal`` or a condition;
- an unwritten value is used as an index;
- nothing but bad values go into an operator whose result cannot show them as NaN; or
- the result is bad throughout, and nothing masks it or overwrites it.

A GPU answers scans late, so each operator leaves an ``Event``, and events are judged in order.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from arena_client.frameworks.torch.checks.scans import Extent, Scan

_CLEAN_READS_FOR_TRUST = 3
_MOST_EVENTS = 8192


@dataclass(slots=True, eq=False)
class Allocation:
    site: int
    nbytes: int
    reported: bool = False


@dataclass(slots=True, eq=False)
class Read:
    """The first computation on an allocation's unwritten memory."""

    allocation: Allocation
    reader: str
    site: int
    masked: bool = False  # some of its bad results were thrown away
    overdue: bool = False


class Holds(enum.Enum):
    PATTERN = enum.auto()  # unwritten memory, or a copy of some
    NANS = enum.auto()  # results, of which the bad ones are NaN
    HIDDEN = enum.auto()  # results, of which the bad ones look like any other


@dataclass(slots=True, eq=False)
class Mark:
    """Says that a storage may hold bad values."""

    holds: Holds
    word: int = 0
    allocation: Allocation | None = None  # None until the event that made the mark is judged
    read: Read | None = None
    clean: bool = False
    stream: Any = None  # on which a fill was queued

    @property
    def obsolete(self) -> bool:
        return self.clean or bool(self.allocation and self.allocation.reported)


class Input(NamedTuple):
    mark: Mark
    scan: Scan
    whole: bool  # the operator read all of the storage
    decisive: Extent | None  # how much of it must be bad for this read alone to be a bug
    hides: bool  # its bad values will not be NaN in the results


@dataclass(slots=True)
class Event:
    reader: str
    site: int
    inputs: list[Input]
    outputs: list[tuple[Mark, Scan | None]] = field(default_factory=list)
    moves: bool = False
    hides: bool = False  # the outputs were marked on account of an input that hides
    masks: bool = False  # what it moves joins other data, and may be sliced away from it
    in_place: bool = False
    by_library: bool = False


class Verdicts:
    """Callers hold a lock.

    Attributes:
        events: Those that wait for a scan.
        unconfirmed: Reads whose results are bad throughout, one for each pair of sites.
    """

    def __init__(self, report: Callable[[Read], None]) -> None:
        self._report = report
        self.events: deque[Event] = deque()
        self.unconfirmed: dict[tuple[int, int], Read] = {}
        self._clean_reads: dict[int, int] = {}  # by site; negative once one was not clean

    def worth_following(self, site: int) -> bool:
        """Return whether to follow an operator's results before its inputs' scans have answered.

        Custom kernels fill ``torch.empty`` tensors unseen, many times a step. If each of those
        were followed until its scan answered, every tensor on a busy GPU would be scanned.
        """
        trusted = self._clean_reads.get(site, 0) >= _CLEAN_READS_FOR_TRUST
        return not trusted and len(self.events) < _MOST_EVENTS

    def add(self, event: Event) -> None:
        scans = [each.scan for each in event.inputs] + [scan for _, scan in event.outputs if scan]
        marks = [each.mark for each in event.inputs]
        if all(s.extent is not None for s in scans) and all(m.allocation for m in marks):
            self._judge(event)
        elif len(self.events) < 2 * _MOST_EVENTS:
            self.events.append(event)

    def advance(self) -> None:
        """Judge the events whose scans have answered."""
        while self.events and self._judge(self.events[0]):
            self.events.popleft()

    def settle(self, spared: Iterable[Read | None] = (), *, final: bool = False) -> None:
        """Report the unconfirmed reads that nothing has masked since the call before this one."""
        kept = set(spared)
        for sites, read in list(self.unconfirmed.items()):
            if read.masked or final or (read.overdue and read not in kept):
                del self.unconfirmed[sites]
                if not read.masked:
                    self._confirm(read)
            read.overdue = True

    def _confirm(self, read: Read) -> None:
        if not read.allocation.reported:
            read.allocation.reported = True
            self._report(read)

    def _judge(self, event: Event) -> bool:
        """Return False if a scan that matters has not answered."""
        inputs = [each for each in event.inputs if each.mark.allocation and not each.mark.obsolete]
        if any(each.scan.extent is None for each in inputs):
            return False
        # Results come before unwritten memory, since they lead back to an earlier read.
        bad = sorted((each for each in inputs if each.scan.extent), key=lambda i: not i.mark.read)
        for each in bad:
            if each.decisive and (each.scan.extent or 0) >= each.decisive:
                self._confirm(_first_read(each, event))
        if bad and any(scan and scan.extent is None for _, scan in event.outputs):
            return False

        for each in inputs:
            each.mark.clean |= each.whole and not each.scan.extent
        count = self._clean_reads.get(event.site, 0)
        self._clean_reads[event.site] = -1 if bad or count < 0 else count + 1
        if event.hides:
            bad = [each for each in bad if each.hides]
        for mark, scan in event.outputs:
            mark.clean = not bad or bool(scan and not scan.extent)
        if bad and event.outputs:
            self._pass_on(bad, event)
        return True

    def _pass_on(self, bad: list[Input], event: Event) -> None:
        read = _first_read(bad[0], event)
        for mark, _ in event.outputs:
            mark.allocation = read.allocation
            mark.read = None if mark.holds is Holds.PATTERN else read
        extents = [scan.extent for _, scan in event.outputs if scan]
        throughout = bool(extents) and all(extent is Extent.ALL for extent in extents)
        if event.masks or not throughout:
            for each in bad:
                if each.mark.read:
                    each.mark.read.masked = True
        elif not (event.moves or event.by_library) and (event.in_place or not bad[0].mark.read):
            sites = read.allocation.site, read.site
            if sites not in self.unconfirmed or self.unconfirmed[sites].masked:
                read.masked = False
                self.unconfirmed[sites] = read


def _first_read(bad: Input, event: Event) -> Read:
    assert bad.mark.allocation
    return bad.mark.read or Read(bad.mark.allocation, event.reader, event.site)
