"""Arithmetic on ranges of addresses."""

from __future__ import annotations

from collections.abc import Iterable

Span = tuple[int, int]  # begin, end


def merge(spans: Iterable[Span]) -> list[Span]:
    """Sort spans, and join those that touch or overlap."""
    merged: list[Span] = []
    for begin, end in sorted(spans):
        if merged and begin <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif begin < end:
            merged.append((begin, end))
    return merged


def subtract(spans: Iterable[Span], others: Iterable[Span]) -> list[Span]:
    """Return the parts of ``spans`` that lie in none of ``others``, the lowest first."""
    cuts, parts = merge(others)[::-1], []
    for begin, end in merge(spans):
        while cuts and cuts[-1][0] < end:
            if begin < cuts[-1][0]:
                parts.append((begin, cuts[-1][0]))
            begin = max(begin, cuts[-1][1])
            if begin > end:
                break
            cuts.pop()
        if begin < end:
            parts.append((begin, end))
    return parts


def total(spans: Iterable[Span]) -> int:
    return sum(end - begin for begin, end in spans)
