"""Draws the ratios as an SVG: a panel for each setting, with works down and sizes across."""

import math
from statistics import geometric_mean

from tests.benchmarks.grid.cells import show_size

LEFT, WIDTH, HEIGHT, GAP, TOP = 124, 40, 22, 14, 76
WIN, LOSS = (67, 147, 195), (230, 120, 50)  # blue and orange, which colour-blind readers tell apart
FULL_COLOUR = 8  # the ratio, or its inverse, that gets the whole colour


def show_ratio(ratio):
    """Rounded down, so that a loss never shows as 1.0."""
    digits = 0 if ratio >= 10 else 1 if ratio >= 1 else 2
    return f"{math.floor(ratio * 10**digits) / 10**digits:.{digits}f}"


def _colour(ratio):
    depth = min(1, 0.12 + abs(math.log(ratio, FULL_COLOUR)))
    return "#" + "".join(f"{round(255 + (part - 255) * depth):02x}" for part in (WIN if ratio >= 1 else LOSS))


def _text(x, y, words, attributes=""):
    return f'<text x="{x}" y="{y}"{attributes}>{words}</text>'


def draw(ratios, peer):
    """`ratios` has, for each setting, the ratio of each cell."""
    cells = list(next(iter(ratios.values())))
    titles = list(dict.fromkeys(cell.title for cell in cells))
    sizes = sorted({cell.nbytes for cell in cells} - {0})
    panel = max(len(sizes), 4) * WIDTH + GAP
    width, height = max(480, LEFT + len(ratios) * panel), TOP + len(titles) * HEIGHT + GAP
    caption = f"{peer}'s time over rpcdist's: blue where rpcdist is faster, orange where it is slower"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="11" text-anchor="middle">',
        f'<title>{caption}</title><rect width="100%" height="100%" fill="#fff"/>',
        _text(width // 2, 18, caption),
    ]
    for row, title in enumerate(titles):
        parts.append(_text(LEFT - 6, TOP + row * HEIGHT + 14, title, ' text-anchor="end"'))
    for index, (setting, found) in enumerate(ratios.items()):
        left = LEFT + index * panel
        heading = f"{setting}: mean {show_ratio(geometric_mean(found.values()))}"
        parts.append(_text(left + (panel - GAP) // 2, TOP - 28, heading, ' font-weight="bold"'))
        for column, nbytes in enumerate(sizes):
            parts.append(_text(left + column * WIDTH + WIDTH // 2, TOP - 8, show_size(nbytes), ' font-size="9"'))
        for cell, ratio in found.items():
            x = left + (sizes.index(cell.nbytes) * WIDTH if cell.nbytes else 0)
            y = TOP + titles.index(cell.title) * HEIGHT
            box = f'<rect x="{x}" y="{y}" width="{WIDTH - 1}" height="{HEIGHT - 1}" fill="{_colour(ratio)}"/>'
            parts.append(box + _text(x + WIDTH // 2, y + 14, show_ratio(ratio)))
    return "\n".join([*parts, "</svg>\n"])
