"""Fills the page's template. Jinja escapes everything but the charts."""

from __future__ import annotations

from importlib import resources

import jinja2

from arena_cli.report import charts
from arena_cli.report.analysis import NAMED_GROUPS, Analysis
from arena_client.tracing.format import RecordedFinding, Trace
from arena_core.sizes import format_size

_MOST_FINDINGS = 50


def render(trace: Trace, file_name: str) -> str:
    analysis = Analysis(trace)
    layout = analysis.layout(charts.MAP_ROWS * charts.MAP_COLUMNS)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(size=format_size, number="{:,}".format)
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    # Leaks are written last, and must not be crowded out by a bug that repeats at every step.
    distinct: dict[object, RecordedFinding] = {}
    for each in trace.findings:
        distinct.setdefault((each.kind, *(each.places.values() or [each.summary])), each)
    return environment.from_string(template).render(
        file_name=file_name,
        trace=trace,
        analysis=analysis,
        layout=layout,
        steps=len(trace.step_ends if trace.origin or trace.source else trace.step_ends[1:]),
        findings=list(distinct.values())[:_MOST_FINDINGS],
        timeline=charts.timeline(analysis),
        arena_map=charts.arena_map(analysis, layout) if layout else "",
        colours=charts.COLOURS,
        free_colour=charts.FREE_COLOUR,
        named_groups=NAMED_GROUPS,
    )
