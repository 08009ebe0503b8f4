"""The size at which a model is shown a picture: never enlarged, and within a token budget."""

import math
from bisect import bisect_left

from simonlm.engine.images import Projector, Size

LOW_DETAIL_EDGE = 512
MIN_EDGE = 64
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
    fewest_tokens = projector.count_rows((MIN_EDGE, MIN_EDGE))
    count = min(
        math.ceil(height / width / MAX_HEIGHT_RATIO), MAX_BANDS, max_tokens // fewest_tokens
    )
    if count <= 1 or low_detail or height <= LOW_DETAIL_EDGE:
        edge = LOW_DETAIL_EDGE if low_detail else projector.max_edge
        return [(0, 1)], _largest_fit(projector, within(size, edge), max_tokens)
    share = (1 + OVERLAP) / count
    tops = [number * (1 - share) / (count - 1) for number in range(count)]
    band_size = within((width, round(height * share)), projector.max_edge)
    bands = [(top, min(top + share, 1)) for top in tops]
    return bands, _largest_fit(projector, band_size, max_tokens // count)


def _largest_fit(projector: Projector, size: Size, max_tokens: int) -> Size:
    edges = range(min(max(size), MIN_EDGE), max(size) + 1)
    # A projector may have a minimum above `max_tokens`, which a smaller image wouldn't lower.
    max_tokens = max(max_tokens, projector.count_rows(within(size, edges[0])))

    def is_too_large(edge: int) -> bool:
        scaled = within(size, edge)
        return projector.count_rows(scaled) > max_tokens or not projector.can_decode(scaled)

    if not is_too_large(edges[-1]):
        return size
    return within(size, edges[max(0, bisect_left(edges, True, key=is_too_large) - 1)])


def within(size: Size, edge: int) -> Size:
    scale = min(1, edge / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
