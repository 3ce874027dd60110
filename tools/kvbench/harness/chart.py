"""Draws a table of ratios as an SVG bar chart, with bars that grow from 1 on a logarithmic axis."""

import math
from html import escape

from harness.figures import Runs
from harness.report import Table, figure

_WIDTH = 760
_LEFT = 250
_RIGHT = 710
_TOP = 64
_BAR = 13
_GAP = 12
# From the palette of Okabe and Ito, which people who are colour-blind can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73")


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    place = f'x="{x:.1f}" y="{y:.0f}" width="{width:.1f}" height="{height:.0f}"'
    return f'<rect {place} fill="{colour}"/>'


def draw(table: Table) -> str:
    """Each row is named by its cells of text, and has a bar for each charted ratio it has."""
    columns = table.charted
    groups = [
        (
            ", ".join(cell for cell in row.values() if isinstance(cell, str)),
            [
                (colour, cell.spread().median)
                for column, colour in zip(columns, _COLOURS, strict=True)
                if isinstance(cell := row.get(column), Runs)
            ],
        )
        for row in table.rows
    ]
    exponents = [math.log10(ratio) for _, bars in groups for _, ratio in bars]
    lowest, highest = math.floor(min([-1, *exponents])), math.ceil(max([1, *exponents]))

    def x_of(ratio: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (math.log10(ratio) - lowest) / (highest - lowest)

    one = x_of(1)
    shapes = []
    y = _TOP
    for name, bars in groups:
        shapes.append(_text(10, y + _BAR * len(bars) / 2 + 4, name))
        for colour, ratio in bars:
            end = x_of(ratio)
            shapes.append(_box(min(one, end), y, abs(end - one), _BAR - 2, colour))
            side = -1 if ratio < 1 else 1
            shapes.append(
                _text(end + 4 * side, y + 10, figure(ratio), "end" if side < 0 else "start")
            )
            y += _BAR
        y += _GAP
    axis = []
    for exponent in range(lowest, highest + 1):
        x = x_of(10**exponent)
        axis.append(_box(x, _TOP - 6, 1, y - _TOP + 6, "#ddd" if exponent else "#444"))
        axis.append(_text(x, y + 14, f"{10**exponent:g}", "middle"))
    axis += [_text(one - 8, _TOP - 12, "kvstore is faster", "end")]
    axis += [_text(one + 8, _TOP - 12, "kvstore is slower")]
    for i, (column, colour) in enumerate(zip(columns, _COLOURS, strict=True)):
        axis += [_box(10 + 130 * i, y + 28, 11, 11, colour), _text(26 + 130 * i, y + 38, column)]
    height = y + 50
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            'font-family="sans-serif" font-size="12">',
            _box(0, 0, _WIDTH, height, "white"),
            _text(10, 22, table.title),
            *axis,
            *shapes,
            "</svg>\n",
        ]
    )
