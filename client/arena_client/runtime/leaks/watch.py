"""Gathers the evidence about one arena's growing call sites, and logs the verdicts."""

from __future__ import annotations

import gc
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from arena_client.runtime.findings_log import FindingsLog
from arena_client.runtime.leaks import holders, rules, source
from arena_client.runtime.leaks.graphs import GraphWatch, Keeper
from arena_client.runtime.leaks.rules import Suspect, Verdict
from arena_core.climbs import Climb, KeptBlock, SiteTotal
from arena_core.findings import Finding, format_place
from arena_core.records import Leak
from arena_core.sizes import format_size

_log = logging.getLogger("arena")

# Autograd graphs are looked at after this many steps or allocations, and whenever those double.
_FIRST_LOOK_STEP = 8
_FIRST_LOOK_CLOCK = 1024
_LEAST_NODES = 500

_NO_FINDING = "growth, not a finding"
_NOT_YET = "growth, not a finding so far"


class Counts(Protocol):
    """An allocator's counts for each call site. core/native/heap/growth.h explains the methods."""

    def now(self) -> tuple[int, int]: ...
    def set_alarm(self, clock: int, /) -> None: ...
    def take_news(self) -> list[Climb]: ...
    def climbs(self) -> list[Climb]: ...
    def totals(self) -> list[SiteTotal]: ...
    def sample(self, site: int, since: int, /) -> list[KeptBlock]: ...
    def sites_at(self, addresses: Sequence[int], /) -> list[int]: ...


class LeakWatch:
    """``trends`` returns the growth by the step. A heap in the broker has that, but no counts.

    Attributes:
        warn: Is given a text about large growth at once, before it can be judged.
    """

    def __init__(
        self,
        counts: Counts | None,
        trends: Callable[[], list[Leak]],
        log: FindingsLog,
        *,
        on_host: bool,
    ) -> None:
        self.warn: Callable[[str], None] = _log.warning
        self._trends = trends
        self._log = log
        self._on_host = on_host
        self._growth = counts
        self._suspects: dict[int, Suspect] = {}
        self._reported: dict[int, Finding] = {}  # by site
        self._graph_mentions: dict[int, Finding] = {}
        self._busy = threading.Lock()
        self._concluded = False
        self._next_step, self._next_clock = _FIRST_LOOK_STEP, _FIRST_LOOK_CLOCK
        if self._growth:
            self._graphs = GraphWatch(self._growth.sites_at)
            self._growth.set_alarm(self._next_clock)

    def totals(self) -> list[SiteTotal]:
        return self._growth.totals() if self._growth else []

    def attend(self) -> None:
        """Examine the sites that have grown. Any thread may call this, from inside an allocator."""
        growth = self._growth
        if not growth or not self._busy.acquire(blocking=False):
            return
        try:
            news = growth.take_news()
            clock, step = growth.now()
            due = step >= self._next_step or clock >= self._next_clock
            if due:
                self._next_step = max(2 * step, _FIRST_LOOK_STEP)
                self._next_clock = max((4 if step else 2) * clock, _FIRST_LOOK_CLOCK)
                growth.set_alarm(self._next_clock)
            if self._concluded:
                return
            rising = [climb for climb in news if not climb.ended]
            if rising or due:
                with holders.unobserved(holders.loaded_torch()):
                    self._examine(growth, rising)
            for climb in news:
                if climb.ended:
                    self._end(climb)
        finally:
            self._busy.release()

    def _examine(self, growth: Counts, rising: Sequence[Climb]) -> None:
        samples = {each.site: growth.sample(each.site, each.began) for each in rising}
        holdings = holders.examine(samples)
        for climb in rising:
            if not (suspect := self._suspects.get(climb.site)):
                collected = source.in_comprehension(self._log.place(climb.site))
                suspect = self._suspects[climb.site] = Suspect(climb, collected=collected)
            suspect.climb = climb
            suspect.holding = holdings.get(climb.site, suspect.holding)
        # The next look comes at twice the size, by when the growth could have been judged.
        large = [each.site for each in rising if 2 * each.nbytes >= rules.LEAST_BYTES]
        if (large := [s for s in large if self._suspects[s].holding.visible]) and gc.isenabled():
            gc.collect()
            for site in large:
                left = growth.sites_at([each.address for each in samples[site]])
                self._suspects[site].in_cycles |= 2 * left.count(0) > len(left)
        if torch := holders.loaded_torch():
            for keeper in self._graphs.look(torch):
                self._blame(keeper)
        for climb in rising:
            verdict = rules.while_growing(self._suspects[climb.site])
            if verdict and self._record(climb.site, verdict):
                place = format_place("allocated", self._log.place(climb.site))
                self.warn("\n".join([f"{_NOT_YET}: {verdict.summary}", *place]))

    def _end(self, climb: Climb) -> None:
        if suspect := self._suspects.get(climb.site):
            if climb.began == suspect.climb.began:
                suspect.climb = climb
            self._record(climb.site, rules.after_epoch(suspect, climb), climb.nbytes)

    def _blame(self, keeper: Keeper) -> None:
        """Charge the growth that the program cannot reach to a tensor that keeps its graphs."""
        hidden = [
            each
            for each in self._suspects.values()
            if each.holding.framework and not each.holding.visible and not each.climb.ended
        ]
        for each in hidden:
            each.kept_by_graph = True
        nbytes = sum(each.climb.nbytes for each in hidden)
        summary = (
            f"a tensor keeps the autograd graphs of earlier iterations, {keeper.nodes:,} nodes"
            + (f" and {format_size(nbytes)} of saved tensors" if nbytes else "")
            + " so far; keep its .item() or .detach() instead"
        )
        kept = source.accumulating_place(self._log.place(keeper.site))
        largest = max(hidden, key=lambda each: each.climb.nbytes, default=None)
        allocated = self._log.place(largest.climb.site) if largest else kept
        finding = Finding(
            "leak", summary, nbytes, allocated=allocated, used=() if kept == allocated else kept
        )
        if keeper.spent and keeper.nodes >= _LEAST_NODES:
            finding = self._note(keeper.site, finding)
            self._reported.update({each.climb.site: finding for each in hidden})
        elif keeper.spent:
            self._graph_mentions[keeper.site] = finding

    def _finding(self, site: int, summary: str, nbytes: int | None = None) -> Finding:
        nbytes = self._suspects[site].climb.nbytes if nbytes is None else nbytes
        return Finding("leak", summary, nbytes, allocated=self._log.place(site))

    def _record(self, site: int, verdict: Verdict | None, nbytes: int | None = None) -> bool:
        """Log a verdict, and return whether it is a site's first mention."""
        if not verdict:
            return False
        finding = self._finding(site, verdict.summary, nbytes)
        if verdict.fails:
            self._note(site, finding)
        return site not in self._reported and self._mention(finding)

    def _mention(self, finding: Finding) -> bool:
        return self._log.mention(replace(finding, summary=f"{_NO_FINDING}: {finding.summary}"))

    def _note(self, site: int, finding: Finding) -> Finding:
        """A site has one finding, whose figures are kept current."""
        if first := self._reported.get(site):
            finding = replace(first, summary=finding.summary, nbytes=finding.nbytes)
        self._reported[site] = finding
        if self._log.note(finding):
            self._log.show([finding])
        return finding

    def pending(self) -> list[Finding]:
        """Return the further leaks that there are if the program ends now, and log the mentions."""
        if self._concluded:
            return []
        self.attend()
        verdicts: dict[int, tuple[bool, Finding]] = {}
        suspects = self._suspects.copy()
        if self._growth:
            for climb in self._growth.climbs():
                if climb.site in suspects:
                    suspects[climb.site].climb = climb
            now, _ = self._growth.now()
            for site, suspect in suspects.items():
                if suspect.holding.slice_bytes and suspect.large:
                    self._record(site, rules.while_growing(suspect))
                if verdict := rules.at_end(suspect, now):
                    verdicts[site] = verdict.fails, self._finding(site, verdict.summary)
        cpu_tensors = self._on_host and holders.loaded_torch() is not None
        for leak in self._trends():
            verdict = rules.by_steps(leak, suspects.get(leak.site), cpu_tensors=cpu_tensors)
            finding = self._finding(leak.site, verdict.summary, leak.nbytes)
            verdicts[leak.site] = (
                verdict.fails,
                replace(finding, bytes_per_step=leak.bytes_per_step),
            )
        for site, mention in self._graph_mentions.copy().items():
            if site not in verdicts or not verdicts[site][0]:
                verdicts[site] = False, mention
        leaks = []
        for site, (fails, finding) in verdicts.items():
            if site in self._reported:
                continue
            if fails:
                leaks.append(finding)
            else:
                self._mention(finding)
        return leaks

    def conclude(self) -> None:
        """Log the pending leaks. Checks of memory come after this, since they touch every block."""
        leaks, self._concluded = self.pending(), True
        self._log.show([each for each in leaks if self._log.note(each)])
