"""The README's chart."""

from __future__ import annotations

from html import escape

WIDTH, LABELS, LONGEST_BAR, ROW = 720, 190, 430, 26
OURS, THEIRS = "#1f6feb", "#8c959f"


def text(x: float, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def draw(groups: dict[str, dict[str, float]], caption: str) -> str:
    """Each group has its own scale, from zero."""
    shapes, y = [text(16, 28, caption, 'font-size="16" font-weight="bold"')], 36
    for title, rates in groups.items():
        y += ROW
        shapes.append(text(16, y, title, 'font-weight="bold"'))
        for name, rate in sorted(rates.items(), key=lambda it: not it[0].startswith("spanmq")):
            y += ROW
            length = max(1, LONGEST_BAR * rate / max(rates.values()))
            colour = OURS if name.startswith("spanmq") else THEIRS
            shapes += [
                text(LABELS - 10, y, name, 'text-anchor="end"'),
                f'<rect x="{LABELS}" y="{y - 14}" width="{length:.0f}" height="18"'
                f' fill="{colour}"/>',
                text(LABELS + length + 8, y, f"{float(f'{rate:.3g}'):,.0f}"),
            ]
        y += ROW // 2
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 8}"'
        ' font-family="sans-serif" font-size="14" fill="#1f2328">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
