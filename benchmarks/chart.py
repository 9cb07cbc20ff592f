"""The chart of compile times, as SVG."""

import math
from collections.abc import Sequence
from html import escape

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 760, 220, 690, 64, 20
_OURS, _THEIRS, _INK, _GRID = "#1f6feb", "#c4651a", "#24292f", "#d8dee4"


def paired_dots(rows: Sequence[tuple[str, float, float]]) -> str:
    """Each row is a name, our seconds and XLA's. The axis is logarithmic, so equal gaps are equal ratios."""
    seconds = [value for _, *pair in rows for value in pair]
    low, high = math.floor(math.log10(min(seconds))), math.floor(math.log10(max(seconds))) + 1
    bottom = _TOP + _ROW * len(rows)

    def across(value: float) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * (math.log10(value) - low) / (high - low))

    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        _text(12, 22, "Cold compile for an H100, in CPU seconds", 'font-size="15" font-weight="600"'),
        *(_dot(_LEFT, 42, _OURS), _text(_LEFT + 10, 46, "hlod")),
        *(_dot(_LEFT + 70, 42, _THEIRS), _text(_LEFT + 80, 46, "XLA:GPU with cuBLAS GEMMs")),
        _text(_WIDTH - 12, 46, "faster by", 'text-anchor="end"'),
    ]
    for tick in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{across(tick)} {_TOP - 8}V{bottom}" stroke="{_GRID}"/>')
        parts.append(_text(across(tick), bottom + 16, f"{tick:g}", 'text-anchor="middle"'))
    for number, (name, ours, theirs) in enumerate(sorted(rows, key=lambda row: -row[2])):
        y = _TOP + _ROW * number + 4
        parts += [
            _text(_LEFT - 12, y + 4, name, 'text-anchor="end"'),
            f'<path d="M{across(ours)} {y}H{across(theirs)}" stroke="{_GRID}" stroke-width="3"/>',
            _dot(across(theirs), y, _THEIRS),
            _dot(across(ours), y, _OURS),
            _text(_WIDTH - 12, y + 4, f"{theirs / ours:.1f}x", 'text-anchor="end"'),
        ]
    size = f'width="{_WIDTH}" height="{bottom + 28}" viewBox="0 0 {_WIDTH} {bottom + 28}"'
    font = f'font-family="sans-serif" font-size="12" fill="{_INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"])


def _text(x: int, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'


def _dot(x: int, y: int, colour: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="5" fill="{colour}"/>'
