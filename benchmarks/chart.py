"""The README's chart: the arena's time as a share of CuPy's."""

from collections.abc import Sequence
from html import escape

from benchmarks.harness import Row

_WIDTH, _LEFT, _BAR, _TOP, _PITCH = 760, 230, 360, 84, 26
_OURS, _THEIRS, _INK, _FAINT = "#1f6feb", "#d8dee4", "#1f2328", "#59636e"


def _text(x: float, y: float, text: str, fill: str = _INK, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{fill}"{more}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" rx="2" fill="{fill}"/>'


def _label(row: Row) -> str:
    if row.work.startswith("`alloc"):
        return f"alloc and free, {row.work.rpartition(', ')[2]}"
    return f"{row.work.split('`')[1]}, per operation"


def draw(rows: Sequence[Row], hardware: str) -> str:
    bars = [(row, row.value) for row in rows if row.value and row.beside == "CuPy's pool"]
    unit = _BAR / max([1.0, *(ratio for _, ratio in bars)])
    height = _TOP + _PITCH * len(bars) + 34
    title = "Time to allocate from Python, beside CuPy's memory pool (shorter is better)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        f'width="{_WIDTH}" font-family="Helvetica, Arial, sans-serif" font-size="13" role="img">',
        f"<title>{escape(title)}</title>",
        _box(0, 0, _WIDTH, height, "#fff"),
        _text(20, 32, title, more=' font-size="16" font-weight="bold"'),
    ]
    for x, name, fill in ((_LEFT, "arena-broker", _OURS), (_LEFT + 130, "CuPy's pool", _THEIRS)):
        parts += [_box(x, 54, 12, 12, fill), _text(x + 18, 65, name)]
    for index, (row, ratio) in enumerate(bars):
        y = _TOP + _PITCH * index
        parts += [
            _text(_LEFT - 12, y + 14, _label(row), more=' text-anchor="end"'),
            _box(_LEFT, y, unit, 18, _THEIRS),
            _box(_LEFT, y, unit * ratio, 18, _OURS),
            _text(_LEFT + unit * ratio + 6, y + 14, f"{ratio:.2f}{row.unit}"),
            _text(_LEFT + _BAR + 12, y + 14, row.detail, _FAINT),
        ]
    note = f"Bookkeeping only, with no GPU. Medians of interleaved runs on {hardware}."
    return "\n".join([*parts, _text(20, height - 14, note, _FAINT, ' font-size="11"'), "</svg>\n"])
