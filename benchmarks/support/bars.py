"""The README's plots: groups of bars, as SVG."""

from html import escape
from typing import NamedTuple

OURS = "Stokehold"

_WIDTH, _LABELS, _BARS, _ROW = 760, 170, 390, 20
_OUR_COLOUR, _THEIR_COLOUR = "#d9480f", "#868e96"


class Bar(NamedTuple):
    name: str
    value: int
    our_ratio: float | None  # None for our own bar


def draw(heading: str, groups: dict[str, list[Bar]]) -> str:
    """Each group has a scale of its own."""
    shapes, y = [_text(16, 28, heading, bold=True)], 38
    for title, bars in groups.items():
        y += _ROW
        shapes.append(_text(16, y, title, bold=True))
        best = max(bar.value for bar in bars)
        for name, value, our_ratio in bars:
            y += _ROW
            is_ours, length = name == OURS, _BARS * value / best
            ratio = "" if is_ours else f" ({OURS}: {our_ratio:.3g}\u00d7)"
            place = f'x="{_LABELS}" y="{y - 12}" width="{length:.1f}" height="15" rx="2"'
            shapes += [
                _text(16, y, name),
                f'<rect {place} fill="{_OUR_COLOUR if is_ours else _THEIR_COLOUR}"/>',
                _text(_LABELS + length + 8, y, f"{value:,}{ratio}", bold=is_ours),
            ]
        y += _ROW // 2
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 8}" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#212529">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])


def _text(x: float, y: float, text: str, bold: bool = False) -> str:
    return f'<text x="{x:.0f}" y="{y}" font-weight="{600 if bold else 400}">{escape(text)}</text>'
