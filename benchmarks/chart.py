"""Draws the ratios to Triton on varied requests as a bar chart, in SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_WIDTH, _LABELS, _BARS, _TOP, _STEP = 780, 340, 385, 62, 24
_BAR, _INK, _GRID = "#2b6cb0", "#1a202c", "#d5dbe3"


@dataclass(frozen=True)
class Bar:
    label: str
    ratio: float


def draw(title: str, bars: Sequence[Bar]) -> str:
    largest = math.ceil(max(bar.ratio for bar in bars))
    bottom = _TOP + _STEP * len(bars)

    def x(ratio: float) -> float:
        return round(_LABELS + _BARS * ratio / largest, 1)

    def text(left: float, top: float, content: str, style: str = "") -> str:
        return f'<text x="{left}" y="{top}" {style}>{escape(content)}</text>'

    def upright(left: float, top: float, end: float, colour: str) -> str:
        return f'<path d="M{left} {top}V{end}" stroke="{colour}"/>'

    shapes = [
        # A background of its own keeps it legible on a dark page.
        '<rect width="100%" height="100%" fill="white"/>',
        text(12, 24, title, 'font-size="16" font-weight="bold"'),
        text(
            12,
            44,
            "Triton is the line at 1. Each request has its own id, trace, parameter and values.",
        ),
    ]
    for tick in range(largest + 1):
        shapes.append(upright(x(tick), _TOP - 6, bottom, _GRID))
        shapes.append(text(x(tick), bottom + 16, str(tick), 'text-anchor="middle"'))
    for index, bar in enumerate(bars):
        top = _TOP + _STEP * index
        length = x(bar.ratio) - _LABELS
        shapes += [
            text(_LABELS - 8, top + 13, bar.label, 'text-anchor="end"'),
            f'<rect x="{_LABELS}" y="{top}" width="{length:.1f}" height="16" fill="{_BAR}"/>',
            text(x(bar.ratio) + 6, top + 13, f"{bar.ratio:.2f}"),
        ]
    shapes.append(upright(x(1), _TOP - 6, bottom, _INK))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 28}" '
            f'role="img" font-family="sans-serif" font-size="13" fill="{_INK}">',
            f"<title>{escape(title)}</title>",
            *shapes,
            "</svg>\n",
        ]
    )
