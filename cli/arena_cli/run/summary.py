"""What a run leaves behind: a few lines on stderr, and its findings as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from arena_cli.run.arenas import Outcome
from arena_client import Finding
from arena_core.findings import format_place
from arena_core.sizes import format_size

FINDINGS_FORMAT = "arena-broker-findings"
FINDINGS_VERSION = 1

_MOST_SHOWN = 20


def describe(outcomes: Sequence[Outcome], notes: Sequence[str]) -> str:
    findings = [str(finding) for outcome in outcomes for finding in outcome.findings]
    stepped = any(outcome.stats and outcome.stats.step for outcome in outcomes)
    shown = [each for n, each in enumerate(outcomes) if n < _MOST_SHOWN or each.findings]
    lines = [*(line for outcome in shown for line in _lines(outcome, stepped)), *notes]
    if len(findings) > _MOST_SHOWN:
        lines.append(f"{_MOST_SHOWN} findings are shown; --findings FILE writes them all")
    return "\n".join([*findings[:_MOST_SHOWN], *(f"arena-broker run: {line}" for line in lines)])


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _lines(outcome: Outcome, stepped: bool) -> Iterator[str]:
    arena, stats = outcome.arena, outcome.stats
    parts = []
    if stats:
        parts += [
            _count(stats.allocations, "allocation"),
            f"peak {format_size(stats.peak_live_bytes)} live",
            f"{format_size(max(stats.peak_reserved_bytes, stats.peak_live_bytes))} reserved",
        ]
        if stats.step:
            parts += [_count(stats.step, "step"), _count(stats.survivors, "survivor")]
        if arena.poison:
            parts.append(_count(stats.poison_fills, "poison fill"))
    if arena.debug:
        parts.append(_count(len(outcome.findings), "finding"))
    broker = "a private broker" if outcome.private else arena.address
    where = "the program's own arena" if outcome.programs_own else f"on {broker}"
    yield f"{arena.device}, {where}: {', '.join(parts) or 'no figures'}"
    if arena.debug and stats and not stepped:
        yield "leaks were not looked for, since the program made no steps"
    for each in outcome.slow_growth[:_MOST_SHOWN]:
        text = f"CPU tensors accumulate, too slowly to count as a leak: {each.summary}"
        yield "\n".join([text, *format_place("allocated", each.allocated)])
    if outcome.trace:
        yield f"the trace of {arena.device} is in {outcome.trace}"
    yield from outcome.errors


def require_replaceable(path: Path) -> None:
    """``--findings train.py``, with the file's name forgotten, must not cost the script."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if FINDINGS_FORMAT.encode() not in file.read(100):
                raise ValueError(f"{path} exists and is not a findings file, so it is left alone")


def write_findings(path: Path, findings: Sequence[Finding]) -> None:
    document = {
        "format": FINDINGS_FORMAT,
        "version": FINDINGS_VERSION,
        "findings": [finding.as_dict() for finding in findings],
    }
    path.write_text(json.dumps(document, indent=2) + "\n")
