"""Interleaved runs, and the result row that every benchmark returns.

A machine's speed drifts, so no time is compared with one taken earlier. The contenders take
turns, each round gives one ratio, and the result is the median of those with its quartiles.

A benchmark is a module with a ``run() -> list[Row]``::

    def run() -> list[Row]:
        times = interleave({"ours": timed(copy), "numpy": timed(array.copy)})
        return [compare("copy", "a NumPy copy", times["ours"], times["numpy"], at_most(1.1))]

    if __name__ == "__main__":
        show(run())
"""

import gc
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

Name = TypeVar("Name")
Trial = Callable[[], float]
"""Does some work once and returns its cost, usually in seconds per operation."""


@dataclass(frozen=True)
class Target:
    bound: float
    upper: bool

    def met_by(self, value: float) -> bool:
        return value <= self.bound if self.upper else value >= self.bound

    def __str__(self) -> str:
        return f"{'≤' if self.upper else '≥'} {self.bound:g}"


def at_most(bound: float) -> Target:
    return Target(bound, upper=True)


def at_least(bound: float) -> Target:
    return Target(bound, upper=False)


@dataclass(frozen=True)
class Row:
    """One line of a result table."""

    work: str
    beside: str
    value: float | None
    """None where it was not measured; ``detail`` then says why."""
    target: Target | None = None
    spread: tuple[float, float] | None = None
    """The quartiles of ``value`` over the rounds. None for a figure that does not vary."""
    detail: str = ""
    """The absolute figures behind the value, such as ``"98 ns beside 540 ns"``."""
    unit: str = "×"  # noqa: RUF001

    @property
    def missed(self) -> bool:
        return bool(self.value is not None and self.target and not self.target.met_by(self.value))

    @property
    def result(self) -> str:
        if self.value is None:
            return "not measured"
        spread = f" ({number(self.spread[0])} to {number(self.spread[1])})" if self.spread else ""
        return self._with_unit(number(self.value)) + spread

    @property
    def goal(self) -> str:
        return self._with_unit(str(self.target)) if self.target else ""

    def _with_unit(self, text: str) -> str:
        return (
            f"{text} {self.unit}" if len(self.unit) > 1 or self.unit.isalpha() else text + self.unit
        )


def timed(work: Callable[[], object] | str, repeat: int = 1, **names: Any) -> Trial:
    """A trial that gives the wall-clock seconds of one of ``repeat`` runs of ``work``.

    Give work that takes under a microsecond as a statement over ``names``, which spares it the
    cost of a Python call: ``timed("alloc(n).free()", 10_000, alloc=arena.alloc, n=4096)``.
    """
    setup = "".join(f"{name} = _names[{name!r}];" for name in names) or "pass"
    timer = timeit.Timer(work, setup, time.perf_counter, {"_names": names})
    return lambda: timer.timeit(repeat) / repeat


def interleave(
    trials: Mapping[Name, Trial], rounds: int = 15, warm_up: int = 1
) -> dict[Name, list[float]]:
    """Run each trial once a round. The order rotates, so that none always goes first."""
    names = list(trials)
    samples: dict[Name, list[float]] = {name: [] for name in names}
    gc.collect()
    for index in range(-warm_up, rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            sample = trials[name]()
            if index >= 0:
                samples[name].append(sample)
    return samples


def compare(
    work: str,
    beside: str,
    ours: Sequence[float],
    theirs: Sequence[float],
    target: Target | None = None,
    *,
    nbytes: int | None = None,
) -> Row:
    """The ratio of our seconds to theirs or, given the bytes moved, of the two bandwidths."""
    typical = statistics.median(ours), statistics.median(theirs)
    if nbytes is None:
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        detail = " beside ".join(map(duration, typical))
    else:
        ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
        detail = " beside ".join(f"{number(nbytes / seconds / 1e9)} GB/s" for seconds in typical)
    return Row(work, beside, statistics.median(ratios), target, quartiles(ratios), detail)


def quartiles(samples: Sequence[float]) -> tuple[float, float] | None:
    if len(samples) < 2:
        return None
    low, _, high = statistics.quantiles(samples, n=4, method="inclusive")
    return low, high


def number(value: float) -> str:
    """About three significant digits, and four just above one, where targets are tight."""
    if abs(value) >= 100 or (value == int(value) and value != 1):
        return f"{value:,.0f}"
    return f"{value:.{1 if value >= 10 else 3 if 0.99 <= value < 1.2 or value < 0.1 else 2}f}"


def size_name(nbytes: int) -> str:
    """``4 KiB``, to the nearest whole unit."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 2)
    return f"{nbytes / 1024**power:,.0f} {('B', 'KiB', 'MiB')[power]}"


def duration(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def show(rows: Iterable[Row]) -> None:
    for row in rows:
        parts = [row.result, row.detail]
        if row.target:
            parts.append(f"target {row.goal}{' MISSED' if row.missed else ''}")
        beside = f" / {row.beside}" if row.beside else ""
        print(f"{row.work}{beside}\n    {'; '.join(filter(None, parts))}", flush=True)
