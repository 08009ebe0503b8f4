"""The chart of docs/reference/performance.md: our speed over the fastest llama-server's."""

import math
from collections.abc import Mapping
from html import escape
from pathlib import Path

PATH = Path(__file__).parents[1] / "docs" / "speedup.svg"
WIDTH, ROW_HEIGHT = 680, 30
LABEL_WIDTH, MAX_BAR_WIDTH = 210, 400


def draw(speedups: Mapping[str, float]) -> str:
    """Return an SVG on a log scale. A bar starts at 1x, and points left if we are slower."""
    logs = {name: math.log(speedup) for name, speedup in speedups.items()}
    low, high = min(0, *logs.values()), max(0.5, *logs.values())
    scale = MAX_BAR_WIDTH / (high - low)
    axis, bottom = LABEL_WIDTH - low * scale, ROW_HEIGHT * len(speedups) + 10
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" '
        f'width="{WIDTH}" font-family="sans-serif" font-size="14">',
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for row, (name, log) in enumerate(logs.items()):
        top = 10 + row * ROW_HEIGHT
        left, right = sorted((axis, axis + log * scale))
        lines += [
            f'<text x="{LABEL_WIDTH - 10}" y="{top + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{left:.0f}" y="{top}" width="{right - left:.0f}" height="20" fill="#26d"/>',
            f'<text x="{right + 8:.0f}" y="{top + 15}">{speedups[name]:.3g}×</text>',
        ]
    lines += [
        f'<path d="M{axis:.0f} 4V{bottom}" stroke="#000" stroke-dasharray="4 3"/>',
        f'<text x="{axis:.0f}" y="{bottom + 20}" text-anchor="middle">the best llama-server</text>',
        f'<text x="{WIDTH - 10}" y="{bottom + 20}" text-anchor="end">log scale</text>',
        "</svg>",
    ]
    return "\n".join(lines) + "\n"
