"""An SVG of the contest's bandwidths: a panel for each kind of work, and bars for each case."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from suite.contest import CPP_CLIENT, PYTHON_CLIENT, ROW_SUFFIX
from suite.rows import Row

_COLOURS = {CPP_CLIENT: "#0b4f8a", PYTHON_CLIENT: "#3b97e3"}
_LIMIT_COLOUR, _PEER_COLOUR = "#8c959f", "#e08a2e"
_FONT = 'font-family="sans-serif" font-size="12"'
_MARGIN, _LABEL_WIDTH, _BAR_WIDTH, _PANEL_WIDTH, _LINE = 16, 112, 270, 440, 15

# For each case, the name, colour and GB/s of each bar.
_Panel = dict[str, list[tuple[str, str, float]]]


def _panels(rows: Sequence[Row]) -> dict[str, _Panel]:
    panels: dict[str, _Panel] = {}
    for row in rows:
        if row.unit != "B/s" or not row.name.endswith(ROW_SUFFIX) or not row.baseline:
            continue
        bars = panels.setdefault(row.name.removesuffix(ROW_SUFFIX), {}).setdefault(row.case, [])
        series = [(row.baseline_name, _LIMIT_COLOUR if row.control else _PEER_COLOUR, row.baseline)]
        if row.control:
            clients = row.beside | {PYTHON_CLIENT: row.ours}
            series += [(name, _COLOURS[name], values) for name, values in clients.items()]
        bars += [(name, colour, statistics.median(each) / 1e9) for name, colour, each in series]
    return panels


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def _lines(title: str, panel: _Panel, left: int) -> Iterator[tuple[int, str]]:
    """The height of each line, and its shapes around a baseline at 0."""
    longest = max(value for bars in panel.values() for _, _, value in bars)
    yield (
        2 * _LINE,
        _text(left, 0, f"{title.capitalize()}, GB/s", 'font-size="15" font-weight="bold"'),
    )
    for case, bars in panel.items():
        yield _LINE + 7, _text(left, 0, case, 'font-weight="bold"')
        for name, colour, value in bars:
            start, width = left + _LABEL_WIDTH, _BAR_WIDTH * value / longest
            bar = f'<rect x="{start}" y="-10" width="{width:.1f}" height="12" fill="{colour}"/>'
            label = _text(start - 6, 0, name, 'text-anchor="end"')
            yield _LINE, label + bar + _text(start + width + 5, 0, f"{value:.1f}")


def draw(rows: Sequence[Row]) -> str:
    """Two columns of panels, each to its own scale."""
    shapes, top, bottom = [], 0, 0
    for column, (title, panel) in zip(itertools.cycle((0, 1)), _panels(rows).items()):
        y = top = top if column else bottom
        for height, line in _lines(title, panel, _MARGIN + column * _PANEL_WIDTH):
            y += height
            shapes.append(f'<g transform="translate(0 {y})">{line}</g>')
        bottom = max(bottom, y + _MARGIN)
    size = f'width="{2 * _PANEL_WIDTH + _MARGIN}" height="{bottom}"'
    return "\n".join(
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} {_FONT}>',
            f'<rect {size} fill="white"/>',
            *shapes,
            "</svg>\n",
        )
    )
