"""Draws docs/performance.svg from the first table of docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, WIDTH, ROW, TOP = 250, 560, 28, 34


def main() -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([^|]+) \|[^|]*\| \*\*([\d.]+)\*\* \| ([\d.]+) \|", page, re.MULTILINE)
    bottom, right = TOP + ROW * len(rows), LEFT + WIDTH + 10
    unit = WIDTH / max(float(figure) for row in rows for figure in row[1:])
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{right}" height="{bottom + 12}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="20">Times the speed of the peer (dashes); target in red</text>',
    ]
    for index, (name, ratio, target) in enumerate(rows):
        y, width, mark = TOP + ROW * index, unit * float(ratio), LEFT + unit * float(target)
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="20" fill="#9cc3e6"/>',
            f'<text x="{LEFT + 6}" y="{y + 15}">{ratio}</text>',
            f'<path d="M{mark:.0f} {y - 2}v24" stroke="#c0392b" stroke-width="2"/>',
        ]
    parts.append(
        f'<path d="M{LEFT + unit:.0f} {TOP - 4}V{bottom}" stroke="#333" stroke-dasharray="4"/>'
    )
    (DOCS / "performance.svg").write_text("\n".join([*parts, "</svg>\n"]), encoding="utf-8")


if __name__ == "__main__":
    main()
