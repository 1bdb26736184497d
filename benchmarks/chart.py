"""Draws `docs/speed.svg` from the first table of `docs/speed.md`, so that each figure is written once."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/speed.md"
ROW = re.compile(
    r"^\| `(\w+)[^|]*\|[^|]*\| \*\*([\d.]+) s\*\* \| ([^:|]+): ([\d.]+) s \| ([\d.]+) s \|", re.MULTILINE
)
WIDTH, LEFT, TOP, BAR, FLOORS = 720, 200, 16, 22, 20
UNIT = (WIDTH - LEFT - 24) / FLOORS
OURS, THEIRS, INK, GRID = "#1f6feb", "#8c959f", "#24292f", "#d8dee4"


def text(x, y, words, anchor="end", weight="normal"):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-weight="{weight}">{words}</text>'


def line(floors, bottom, colour):
    return f'<path d="M{LEFT + floors * UNIT:.0f} {TOP - 6}V{bottom}" stroke="{colour}"/>'


bars, y = [], TOP
for name, ours_s, peer, peer_s, floor_s in ROW.findall(PAGE.read_text()):
    bars.append(text(12, y + 15, name, "start", "bold"))
    for label, seconds, colour in (("Milepost", ours_s, OURS), (peer, peer_s, THEIRS)):
        length = float(seconds) / float(floor_s) * UNIT
        bars.append(text(LEFT - 8, y + 15, label))
        bars.append(f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="{BAR - 3}" fill="{colour}"/>')
        y += BAR
    y += BAR // 2

ticks = [1, *range(4, FLOORS + 1, 4)]
shapes = [
    '<rect width="100%" height="100%" fill="white"/>',
    *(line(tick, y, GRID) for tick in ticks),
    *bars,
    line(1, y, INK),
    *(text(LEFT + tick * UNIT, y + 16, "floor" if tick == 1 else f"{tick}x", "middle") for tick in ticks),
    text(LEFT + FLOORS * UNIT / 2, y + 38, "Time over the floor on an H200. Shorter is faster.", "middle"),
]
frame = f'width="{WIDTH}" height="{y + 52}" font-family="sans-serif" font-size="13" fill="{INK}"'
PAGE.with_suffix(".svg").write_text(
    "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])
)
