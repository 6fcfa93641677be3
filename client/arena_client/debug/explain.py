"""``arena.explain``: tells which block an array is in, and where its NaNs came from."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from arena_client.debug.locate import Subject, locate
from arena_client.debug.nan_scan import Array, NanCounts, Tally, count_nans
from arena_client.memory.handles import handle_of
from arena_client.runtime.base import Runtime
from arena_client.runtime.findings_log import death_of
from arena_client.runtime.owner import Owner
from arena_core._native import Checks
from arena_core.access import Extent
from arena_core.errors import ArenaError, PausedError
from arena_core.findings import DEBUG_HINT, Place, format_place, format_places
from arena_core.policy import POISON_WORDS
from arena_core.records import BlockInfo

_MOST_RELATED = 3
_GUARD_BYTES = 256  # how far from a block an address is still counted as beside it


@dataclass(frozen=True)
class Explanation:
    """What ``arena.explain`` found. ``str()`` gives the report. Places need debug mode.

    Attributes:
        verdict: One of these.
            ``reclaimed``: its block is dead, even if another block has the address now.
            ``out-of-bounds``: it reaches outside its block.
            ``uninitialised``: its block is live and holds poison.
            ``from-poison``: it holds NaNs that were computed from poison.
            ``computed-nan``: it holds NaNs that are not poison.
            ``live``: its block is live, and none of the above was seen.
            ``unknown``: it is in no block that this arena knows of.
        summary: The same, in a sentence or two.
        count: How many elements the verdict is about, for the three that concern values.
        index: The first of those elements.
        allocated: Where its block was allocated.
        viewed: Where the block's latest raw view was made.
        reclaimed: Where the block was reclaimed.
        asked: Where ``explain`` was called.
        related: Other relevant blocks: an address's new owner, or a NaN's likely sources.
    """

    verdict: str
    summary: str
    count: int = 0
    index: tuple[int, ...] | None = None
    allocated: Place = ()
    viewed: Place = ()
    reclaimed: Place = ()
    asked: Place = ()
    related: tuple[Explanation, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {self.summary}", *_places(self)]
        for other in self.related:
            lines.append(textwrap.indent("\n".join([other.summary, *_places(other)]), "  "))
        if not (self.asked or self.allocated) and self.verdict not in ("live", "unknown"):
            lines.append(f"  {DEBUG_HINT}")
        return "\n".join(lines)


def _places(report: Explanation) -> list[str]:
    life = format_places(report.allocated, report.viewed, report.reclaimed)
    return [*life, *format_place("asked", report.asked)]


def explain(runtime: Runtime, subject: Any) -> Explanation:
    """Report which block a storage, an array or an address is in, and what happened to it."""
    runtime.life.raise_failure()
    if runtime.life.paused:
        raise PausedError
    report = _Inquiry(runtime, locate(subject)).answer()
    return dataclasses.replace(report, asked=runtime.log.place(runtime.site()))


def explain_in_any(runtimes: Sequence[Runtime], subject: Any) -> Explanation:
    """Ask the arena that holds the subject. With none, the subject's values may still tell."""
    found = locate(subject)
    if not runtimes:
        return Explanation("unknown", f"{found.label} is in no arena, since this process has none")
    holders = (each for each in runtimes if _Inquiry(each, found).holds_it())
    return explain(next(holders, None) or max(runtimes, key=lambda each: each.debug), subject)


class _Inquiry:
    def __init__(self, runtime: Runtime, subject: Subject) -> None:
        self._runtime = runtime
        self._subject = subject
        self._word = runtime.engine.policy.word
        self._on_gpu = not runtime.device.host_addressable
        self._low, self._high = subject.layout.span

    def answer(self) -> Explanation:
        subject, runtime = self._subject, self._runtime
        if subject.storage is not None:
            owner = handle_of(subject.storage).owner
            if owner.session is not runtime.session:
                return Explanation("unknown", f"{subject.label} belongs to another arena")
            block = owner.heap.info(subject.block)
            assert block  # a storage keeps its block's record
            return self._about(block, owner)
        if subject.on_gpu not in (None, self._on_gpu):
            return self._outside()
        if not (candidates := self._candidates()):
            return self._beside_a_block() or self._outside()
        report = self._about(candidates[0], runtime)
        alternatives = tuple(
            self._report_on("reclaimed", f"it may instead be left over from {_dead(block)}", block)
            for block in candidates[1 : 1 + _MOST_RELATED]
            if block.fate != "live" and (block.views or block.framework)
        )
        return dataclasses.replace(report, related=alternatives or report.related)

    # Which block it is.

    def holds_it(self) -> bool:
        if (storage := self._subject.storage) is not None:
            return handle_of(storage).owner.session is self._runtime.session
        if self._subject.on_gpu not in (None, self._on_gpu):
            return False
        return any(map(self._contains_it, self._candidates())) or bool(self._beside_a_block())

    def _contains_it(self, block: BlockInfo) -> bool:
        """A block's id alone does not say, since each arena numbers its own."""
        return 0 <= (self._subject.base or self._low) - block.address < max(block.size, 1)

    def _candidates(self) -> list[BlockInfo]:
        """Return the blocks that it could belong to, the likeliest first."""
        subject, heap = self._subject, self._runtime.heap
        if subject.block and (known := heap.info(subject.block)):
            return [known]
        address = subject.base or self._low
        # Only this process knows which of an rpc arena's dead blocks it still has views of.
        stale = heap.reports.stale_blocks()
        blocks = {block.id: block for block in stale if 0 <= address - block.address < block.size}
        with contextlib.suppress(ArenaError):  # a closed rpc arena has no broker to ask
            blocks = {block.id: block for block in heap.reports.blocks_at(address)} | blocks
        found = list(blocks.values())
        if subject.on_gpu is not None:  # an array holds its block; a bare address does not
            own = [block for block in found if block.framework and block.address == subject.base]
            if subject.readable is not None:  # it owns its memory, so it is no view of a block
                return own
            found = own or [block for block in found if block.views or block.framework] or found
        return sorted(found, key=lambda b: (b.fate == "live", b.died_step), reverse=True)

    def _live(self) -> list[BlockInfo]:
        return self._runtime.heap.reports.live_blocks() if self._runtime.heap.usable else []

    # What became of it.

    def _report_on(self, verdict: str, summary: str, block: BlockInfo) -> Explanation:
        allocated, viewed, reclaimed = map(
            self._runtime.log.place, (block.born_site, block.view_site, block.died_site)
        )
        return Explanation(verdict, summary, 0, None, allocated, viewed, reclaimed)

    def _about(self, block: BlockInfo, owner: Owner) -> Explanation:
        if block.fate != "live":
            return self._reclaimed(block)
        if self._low < block.address or self._high > block.address + block.size:
            return self._out_of_bounds(block)

        def read(address: int, out: Array) -> None:
            offset = address - block.address
            extent = Extent(block.id, offset, min(out.nbytes, block.size - offset))
            owner.access.read(extent, out.ctypes.data)

        where = f"{self._subject.label} is {self._part_of(block)}{_alive(block)}"
        try:
            if block.framework:  # it may have been used on any stream
                owner.access.settle(block.id)
                owner.device.synchronize(None)
            counts = self._count_nans(read, self._on_gpu)
        except ArenaError as error:
            return self._report_on("live", f"{where}. Its contents are unknown: {error}", block)
        return self._add_nan_verdict(counts, self._report_on("live", where, block))

    def _part_of(self, block: BlockInfo) -> str:
        offset = self._subject.layout.address - block.address
        return f"at offset {offset} of " if offset else "in "

    def _reclaimed(self, block: BlockInfo) -> Explanation:
        summary = f"{self._subject.label} is {self._part_of(block)}{_dead(block)}"
        new_owners = [
            other
            for other in self._live()
            if other.address < self._high and self._low < other.address + other.size
        ]
        if new_owners:
            summary += ". Its memory has a new owner, so it shows that one's data"
        related = tuple(
            self._report_on("live", f"the new owner is {_alive(other)}", other)
            for other in new_owners[:_MOST_RELATED]
        )
        return dataclasses.replace(self._report_on("reclaimed", summary, block), related=related)

    def _out_of_bounds(self, block: BlockInfo) -> Explanation:
        before, after = block.address - self._low, self._high - block.address - block.size
        reach = f"{before} before the start" if before > 0 else f"{after} past the end"
        summary = f"{self._subject.label} reaches byte {reach} of {_alive(block)}"
        return self._report_on("out-of-bounds", summary, block)

    def _beside_a_block(self) -> Explanation | None:
        def distance(block: BlockInfo) -> int:
            return max(block.address - self._low, self._low - block.address - block.size + 1)

        if self._subject.readable is not None or not self._subject.layout.size:
            return None
        nearest = min((block for block in self._live() if block.size), key=distance, default=None)
        beside = nearest and distance(nearest) <= _GUARD_BYTES
        return self._out_of_bounds(nearest) if nearest and beside else None

    def _outside(self) -> Explanation:
        subject = self._subject
        plain = Explanation("unknown", f"{subject.label} is in no block of this arena")
        if subject.readable is None:
            return plain

        def read(address: int, out: Array) -> None:
            start = max(address, self._low)
            nbytes = min(address + out.nbytes, self._high) - start
            out[:] = 0  # outside an arena, the bytes beside an array are not poison
            ctypes.memmove(out.ctypes.data + start - address, start, nbytes)

        counts = self._count_nans(read, on_gpu=False)
        # Outside an arena, any poison was copied or computed from an arena's memory.
        firsts = [tally.first for tally in counts[:2] if tally.first is not None]
        carried = Tally(counts.poison.total + counts.derived.total, min(firsts, default=None))
        return self._add_nan_verdict(NanCounts(Tally(), carried, counts.other_nans), plain)

    # What it holds.

    def _count_nans(self, read: Callable[[int, Array], None], on_gpu: bool) -> NanCounts:
        def read_without_tags(address: int, out: Array) -> None:
            read(address, out)
            if self._word == POISON_WORDS["nan"]:  # no other pattern has room for a tag
                Checks.strip_tags((out.ctypes.data, out.ctypes.data + out.nbytes))

        return count_nans(self._subject.layout, read_without_tags, self._word, on_gpu)

    def _add_nan_verdict(self, counts: NanCounts, plain: Explanation) -> Explanation:
        if counts.poison.total:
            verdict, tally = "uninitialised", counts.poison
            cause = "poison: never written, or else copied or computed from poison"
        elif counts.derived.total:
            verdict, tally = "from-poison", counts.derived
            cause = "NaN with the bits of poison: computed from reclaimed or unwritten memory"
        elif counts.other_nans.total:
            verdict, tally = "computed-nan", counts.other_nans
            cause = "NaN but not poison: the program computed that"
            if not self._word:
                cause = "NaN: computed, or else left by an earlier owner, since poison is off"
            elif self._on_gpu:
                cause += ", perhaps from poison, whose bits a GPU's arithmetic does not keep"
        else:
            return plain
        size = self._subject.layout.size
        subject = "It is" if tally.first == () else f"{tally.total} of {size} elements"
        if tally.first:
            at = ", ".join(map(str, tally.first))
            subject += f", at [{at}], is" if tally.total == 1 else f", from [{at}], are"
        suspicious = verdict != "computed-nan" or self._on_gpu or not self._word
        return dataclasses.replace(
            plain,
            verdict=verdict,
            summary=f"{plain.summary}. {subject} {cause}",
            count=tally.total,
            index=tally.first,
            related=self._suspects() if suspicious else (),
        )

    def _suspects(self) -> tuple[Explanation, ...]:
        """Return the dead blocks that arrays still point into, the longest dead first.

        Recent ones are usually a loop's variables, which are harmless. Older ones suggest a cache.
        """
        stale = sorted(self._runtime.heap.reports.stale_blocks(), key=lambda block: block.died_step)
        return tuple(
            self._report_on(
                "reclaimed", f"suspect: an array still points into {_dead(block)}", block
            )
            for block in stale[:_MOST_RELATED]
        )


def _dead(block: BlockInfo) -> str:
    return f"a block of {block.size} bytes that was {death_of(block)}"


def _alive(block: BlockInfo) -> str:
    kind = "persistent" if block.persistent else "pinned" if block.pins else "live"
    scope = f" in scope {block.scope!r} (depth {block.depth})" if block.scope else ""
    return f"a {kind} block of {block.size} bytes{scope}"
