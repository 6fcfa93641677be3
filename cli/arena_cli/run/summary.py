"""The few lines that end a run, however many processes and arenas it had."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from arena_cli.run.findings import MOST_SHOWN, Entry
from arena_cli.run.frameworks import IDLE
from arena_cli.run.outcomes import Outcome, Report
from arena_core.findings import format_place
from arena_core.sizes import format_size


def describe(reports: Sequence[Report], findings: Sequence[Entry], notes: Sequence[str]) -> str:
    outcomes = [outcome for report in reports for outcome in report.outcomes]
    lines = [
        *_figures(reports),
        *_feature_notes(reports),
        *_mentions(outcomes),
        *_traces(reports),
        *_limits(reports),
        *notes,
        *(error for outcome in outcomes for error in outcome.errors),
    ]
    if findings or any(outcome.debug for outcome in outcomes):
        lines.append("\n  ".join(_verdict(findings)))
    unseen = [str(entry) for entry in findings[:MOST_SHOWN] if not entry.shown]
    return "\n".join([*unseen, *(f"arena-broker run: {line}" for line in dict.fromkeys(lines))])


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def _figures(reports: Sequence[Report]) -> Iterator[str]:
    """Yield a line for each device and broker, and one for the program's own arenas on a device."""
    groups: dict[tuple[str, str | None], list[Outcome]] = {}
    for report in reports:
        for outcome in report.outcomes:
            groups.setdefault((outcome.device, outcome.broker), []).append(outcome)
    has_own = any(broker is None for _, broker in groups)
    for (device, broker), outcomes in groups.items():
        many = len(outcomes) > 1
        if broker is None:
            where = f"the program's {len(outcomes):,} own arenas"
            where = where if many else "the program's own arena"
        elif has_own and not any(each.counters.get("allocations") for each in outcomes):
            continue
        else:
            where = f"on {broker}" + (f", {_count(len(outcomes), 'process')}" if many else "")
        yield f"{device}, {where}: {', '.join(_parts(outcomes)) or 'no figures'}"


def _parts(outcomes: Sequence[Outcome]) -> Iterator[str]:
    def each(name: str) -> list[int]:
        return [outcome.counters[name] for outcome in outcomes if outcome.counters]

    if not each("allocations"):
        return
    live = max(each("peak_live_bytes"))
    yield _count(sum(each("allocations")), "allocation")
    yield f"{'highest ' if len(outcomes) > 1 else ''}peak {format_size(live)} live"
    yield f"{format_size(max(live, *each('peak_reserved_bytes')))} reserved"
    if steps := max(each("step")):
        yield _count(steps, "step")
        yield _count(sum(each("survivors")), "survivor")
    if any(outcome.poison for outcome in outcomes):
        yield _count(sum(each("poison_fills")), "poison fill")


def main_report(reports: Sequence[Report]) -> Report:
    """Return the report of the process that did the job's work, as against a launcher or worker."""

    def weight(report: Report) -> tuple[bool, bool, int]:
        return report.allocations > 0, not report.process.worker, report.allocations

    return max(reports, key=weight)


def _feature_notes(reports: Sequence[Report]) -> Iterator[str]:
    """Every process would list much the same call sites, so only the main one's notes are shown."""
    if reports:
        main = main_report(reports)
        where = f"in {main.process}, " if len(reports) > 1 and not main.process.obvious else ""
        yield from (where + note for note in main.notes)


def _mentions(outcomes: Sequence[Outcome]) -> Iterator[str]:
    distinct = {each.signature: each for outcome in outcomes for each in outcome.mentions}
    for each in sorted(distinct.values(), key=lambda each: -each.nbytes)[:MOST_SHOWN]:
        yield "\n".join([each.summary, *format_place("allocated", each.allocated)])


def _traces(reports: Sequence[Report]) -> Iterator[str]:
    lines = []
    for report in sorted(reports, key=lambda report: bool(report.process.worker)):
        whose = "" if report.process.obvious or len(reports) == 1 else f" in {report.process}"
        traced = (each for each in report.outcomes if each.trace)
        lines += [f"the trace of {each.device}{whose} is in {each.trace}" for each in traced]
    yield from lines[:MOST_SHOWN]
    if len(lines) > MOST_SHOWN:
        yield f"the same folder has {_count(len(lines) - MOST_SHOWN, 'more trace')}"


def _limits(reports: Sequence[Report]) -> Iterator[str]:
    """Yield what the run did not look at."""
    frameworks = [pair for report in reports for pair in report.frameworks.items()]
    if not reports:
        yield "no Python process under the command imported NumPy, CuPy or PyTorch and was hooked"
    elif not frameworks and all(report.concluded for report in reports):
        yield "the program imported none of NumPy, CuPy and PyTorch, so nothing was hooked"
    for name, note in frameworks:
        if note and not (note == IDLE and (name, "") in frameworks):  # a launcher is idle
            yield f"{name} {note}"
    if ("NumPy", "") in frameworks and not any(report.allocations for report in reports):
        yield "only --poison, --debug and --record put NumPy arrays under 256 bytes in the arena"
    if unwatched := dict.fromkeys(each for report in reports for each in report.unwatched):
        yield f"not watched: {', '.join(unwatched)}"
    if cut_short := [report for report in reports if not report.concluded]:
        how_many = _count(len(cut_short), "process")
        yield f"no final figures or checks from {how_many}, killed or still running"


def _verdict(findings: Sequence[Entry]) -> Iterator[str]:
    """Yield the count and a line for each finding, whose full text may have scrolled away."""
    yield _count(len(findings), "finding")
    for number, entry in enumerate(findings[:MOST_SHOWN], 1):
        finding = entry.finding
        is_read = finding.kind in ("use-after-free", "uninitialised-read")
        place = (is_read and finding.used) or finding.allocated or finding.used
        parts = [finding.kind + (f" at {place[0].file}:{place[0].line}" if place else "")]
        if not entry.process.obvious:
            parts.append(f"in {entry.process}")
        if finding.kind == "leak":
            parts += [f"holding {format_size(finding.nbytes)}"] if finding.nbytes else []
        elif finding.count > 1:
            parts.append(f"seen {finding.count:,} times")
        yield f"{number}. {', '.join(parts)}"
    if len(findings) > MOST_SHOWN:
        yield f"{MOST_SHOWN} findings are shown; --findings FILE writes them all"
