"""Draws ratios as a bar chart, in SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_WIDTH, _LABELS, _BARS, _TOP, _STEP = 780, 340, 385, 62, 24
_MET, _MISSED, _INK, _GRID = "#2b6cb0", "#c05621", "#1a202c", "#d5dbe3"


@dataclass(frozen=True)
class Bar:
    label: str
    ratio: float
    goal: float


def draw(title: str, bars: Sequence[Bar]) -> str:
    largest = math.ceil(max(max(bar.ratio, bar.goal) for bar in bars))
    bottom = _TOP + _STEP * len(bars)

    def x(ratio: float) -> float:
        return round(_LABELS + _BARS * ratio / largest, 1)

    def text(left: float, top: float, content: str, style: str = "") -> str:
        return f'<text x="{left}" y="{top}" {style}>{escape(content)}</text>'

    def upright(left: float, top: float, end: float, colour: str, width: int = 1) -> str:
        return f'<path d="M{left} {top}V{end}" stroke="{colour}" stroke-width="{width}"/>'

    shapes = [
        # A background of its own keeps it legible on a dark page.
        '<rect width="100%" height="100%" fill="white"/>',
        text(12, 24, title, 'font-size="16" font-weight="bold"'),
        text(12, 44, "Triton is the line at 1. A tick marks each goal; orange bars fall short."),
    ]
    for tick in sorted({1, *range(0, largest + 1, math.ceil(largest / 8))}):
        shapes.append(upright(x(tick), _TOP - 6, bottom, _INK if tick == 1 else _GRID))
        shapes.append(text(x(tick), bottom + 16, str(tick), 'text-anchor="middle"'))
    for index, bar in enumerate(bars):
        top = _TOP + _STEP * index
        length, colour = x(bar.ratio) - _LABELS, _MET if bar.ratio >= bar.goal else _MISSED
        shapes += [
            text(_LABELS - 8, top + 13, bar.label, 'text-anchor="end"'),
            f'<rect x="{_LABELS}" y="{top}" width="{length:.1f}" height="16" fill="{colour}"/>',
            upright(x(bar.goal), top - 2, top + 18, _INK, 2),
            text(x(max(bar.ratio, bar.goal)) + 6, top + 13, f"{bar.ratio:.2f}"),
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 28}" '
            f'role="img" font-family="sans-serif" font-size="13" fill="{_INK}">',
            f"<title>{escape(title)}</title>",
            *shapes,
            "</svg>\n",
        ]
    )
