"""The size at which a model is shown a picture: never enlarged, and within a token budget."""

import math
from bisect import bisect_right

from simonlm.engine.images import Projector, Size

LOW_DETAIL_EDGE = 512
MAX_HEIGHT_RATIO = 4
"""A taller picture, such as a scrolled screenshot, is cut into bands. Whole, it can't be read."""
MAX_BANDS = 8
OVERLAP = 0.03
"""Each band repeats this much of the next, so that a line of text at a cut is whole in one."""

Band = tuple[float, float]


def fit(
    projector: Projector, size: Size, max_tokens: int, low_detail: bool
) -> tuple[list[Band], Size]:
    """Return the picture's bands, and the size that each is scaled to."""
    width, height = size
    fewest_tokens = projector.count_rows(_within((LOW_DETAIL_EDGE,) * 2, LOW_DETAIL_EDGE // 8))
    count = min(
        math.ceil(height / width / MAX_HEIGHT_RATIO), MAX_BANDS, max_tokens // fewest_tokens
    )
    if count <= 1 or low_detail or height <= LOW_DETAIL_EDGE:
        edge = LOW_DETAIL_EDGE if low_detail else projector.max_edge
        return [(0, 1)], _largest_fit(projector, _within(size, edge), max_tokens)
    share = (1 + OVERLAP) / count
    tops = [number * (1 - share) / (count - 1) for number in range(count)]
    band_size = _within((width, round(height * share)), projector.max_edge)
    bands = [(top, min(top + share, 1)) for top in tops]
    return bands, _largest_fit(projector, band_size, max_tokens // count)


def _largest_fit(projector: Projector, size: Size, max_tokens: int) -> Size:
    """A projector may have a minimum above `max_tokens`, which a smaller image wouldn't lower."""
    if projector.count_rows(size) <= max_tokens:
        return size
    edges = range(min(max(size), LOW_DETAIL_EDGE // 8), max(size) + 1)

    def tokens_at(edge: int) -> int:
        return projector.count_rows(_within(size, edge))

    fitting = bisect_right(edges, max(max_tokens, tokens_at(edges[0])), key=tokens_at)
    return _within(size, edges[fitting - 1])


def _within(size: Size, edge: int) -> Size:
    scale = min(1, edge / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
