"""Draws the charts as SVG. They hold only numbers and fixed words, never a trace's own text."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from itertools import pairwise

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from arena_cli.report.analysis import FREE, UNMAPPED, Analysis, Layout
from arena_core.sizes import format_size

# The last is for all the groups that have none of their own.
COLOURS = ("#3b6fd4", "#f0a030", "#2a9d8f", "#8e63ce", "#6cc0ec", "#d9779f", "#a3b83c", "#a2acba")
FREE_COLOUR = "#e9edf2"
MAP_ROWS, MAP_COLUMNS = 8, 512

_INK, _FAINT, _RULE, _ALARM = "#1b2430", "#5d6979", "#e3e7ed", "#cf2e3c"
_WIDTH_INCHES, _LEFT, _RIGHT = 14.5, 0.074, 0.975
_MOST_STEP_MARKS = 32
_MOST_FINDING_MARKS = 50
_WIDE_CELLS = 2  # a block this wide has its own outline

_STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "arena",  # the same trace gives the same page
    "font.size": 12,
    "text.color": _FAINT,
    "axes.labelcolor": _FAINT,
    "axes.edgecolor": _RULE,
    "xtick.color": _FAINT,
    "ytick.color": _FAINT,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 6,
    "ytick.major.pad": 8,
}


def timeline(analysis: Analysis) -> str:
    trace, (times, layers, reserved) = analysis.trace, analysis.timeline()
    top = max(analysis.peak_live, analysis.peak_reserved, 1)
    unit = 1024 ** min(4, int(math.log(max(top / 4, 1), 1024)))
    with matplotlib.style.context(["default", _STYLE]):
        figure, axes = _new_chart(height=4.0, bottom=0.13, top=0.92)
        axes.set(xlim=(0, max(trace.duration, 1)), ylim=(0, top * 1.14 / unit))
        axes.set_xlabel("allocations and frees so far")
        axes.xaxis.set_major_locator(MaxNLocator(10, steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
        axes.yaxis.set_major_formatter(f"{{x:g}} {format_size(unit).split()[1]}")
        axes.grid(axis="y", color=_RULE)
        if trace.has_reserved:
            axes.fill_between(times, reserved / unit, step="post", color=FREE_COLOUR, linewidth=0)
            axes.step(times, reserved / unit, where="post", color=_INK, linewidth=1.4)
        if layers:
            # The steadiest go underneath, so that what grows or swings stands on level ground.
            swings = [np.abs(np.diff(each)).sum(dtype=float) / (each.mean() + 1) for each in layers]
            order = np.argsort(swings).tolist()
            stacked = [layers[i] / unit for i in order]
            axes.stackplot(times, stacked, colors=[COLOURS[i] for i in order], linewidth=0)
        if trace.step_ends:
            _mark_steps(axes, analysis)
        axes.plot(
            analysis.peak_time, analysis.peak_live / unit, "o", c=_INK, mec="w", clip_on=False
        )
        # A leak has no moment of its own.
        found = sorted({each.time for each in trace.findings if each.kind != "leak"})
        for time in found[:_MOST_FINDING_MARKS]:
            axes.axvline(time, color=_ALARM, linewidth=1.2, ymax=0.96, clip_on=False)
            axes.plot(time, top * 1.1 / unit, "v", color=_ALARM, markersize=9, clip_on=False)
        return _svg(figure)


def _mark_steps(axes: Axes, analysis: Analysis) -> None:
    """Rule off each step, or every 2nd, 5th, 10th and so on, and number it where it begins."""
    trace = analysis.trace
    starts = [0, *trace.step_ends]
    strides = MaxNLocator(_MOST_STEP_MARKS, steps=[1, 2, 5, 10], integer=True)
    steps = [int(n) for n in strides.tick_values(0, len(starts)) if 0 <= n < len(starts)]
    marked = [starts[step] for step in steps if step]
    axes.vlines(marked, 0, 1, _INK, transform=axes.get_xaxis_transform(), alpha=0.2, lw=0.8)
    axes.text(-0.008, 1.02, "step", transform=axes.transAxes, ha="right", va="bottom")
    room = trace.duration * len(str(analysis.first_step + len(starts))) / 110
    taken = trace.duration
    for step in reversed(steps):
        if starts[step] + room < taken:
            taken, label = starts[step], str(analysis.first_step + step)
            axes.text(taken, 1.02, label, transform=axes.get_xaxis_transform(), va="bottom")


def arena_map(analysis: Analysis, layout: Layout) -> str:
    shapes: dict[str, list[Path]] = {}
    for row, cells in enumerate(layout.blocks.reshape(MAP_ROWS, MAP_COLUMNS)):
        for colour, begin, end, outlined in _runs(analysis, cells.tolist()):
            left, right = begin, end - 0.35 * outlined
            corners = [(left, row), (right, row), (right, row + 0.8), (left, row + 0.8)]
            shapes.setdefault(colour, []).append(Path([*corners, corners[0]], closed=True))
    with matplotlib.style.context(["default", _STYLE]):
        figure, axes = _new_chart(height=2.3, bottom=0, top=1)
        for colour, paths in shapes.items():
            axes.add_artist(PathPatch(Path.make_compound_path(*paths), facecolor=colour, lw=0))
        rows, columns = np.divmod(np.unique(layout.breaks // layout.cell_bytes), MAP_COLUMNS)
        axes.vlines(columns, rows - 0.06, rows + 0.86, color=_INK, linewidth=1.5, clip_on=False)
        offsets = [format_size(row * MAP_COLUMNS * layout.cell_bytes) for row in range(MAP_ROWS)]
        axes.set_yticks(np.arange(MAP_ROWS) + 0.4, offsets)
        axes.set(xlim=(0, MAP_COLUMNS), ylim=(MAP_ROWS, 0), xticks=[])
        axes.spines[:].set_visible(False)
        return _svg(figure)


def _runs(analysis: Analysis, cells: Sequence[int]) -> list[tuple[str, int, int, bool]]:
    """Return a row's rectangles. Narrow neighbours of one colour become one."""
    runs: list[tuple[str, int, int, bool]] = []
    edges = [0, *(np.flatnonzero(np.diff(cells)) + 1).tolist(), len(cells)]
    for begin, end in pairwise(edges):
        if (block := cells[begin]) == UNMAPPED:
            continue
        colour = FREE_COLOUR if block == FREE else COLOURS[analysis.colours[block]]
        outlined = block != FREE and end - begin >= _WIDE_CELLS
        if runs and runs[-1][0] == colour and not (outlined or runs[-1][3]):
            begin = runs.pop()[1]
        runs.append((colour, begin, end, outlined))
    return runs


def _new_chart(height: float, bottom: float, top: float) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH_INCHES, height))
    axes = figure.add_axes((_LEFT, bottom, _RIGHT - _LEFT, top - bottom), axisbelow=True)
    axes.spines[["top", "left", "right"]].set_visible(False)
    return figure, axes


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", transparent=True, metadata=nothing)
    document = text.getvalue()
    return document[document.index("<svg") :]
