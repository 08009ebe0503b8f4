"""How one step's tokens are divided among the running sequences. Pure arithmetic."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Demand:
    tokens: int
    """How many the sequence could add now."""
    reading: bool
    """Whether they are a prompt's, which can be cut anywhere, or a reply's newest."""


def plan(demands: Sequence[Demand], budget: int, max_batch: int) -> list[int]:
    """How many tokens each sequence adds. `demands` come oldest first.

    Replies always advance. Prompts share what is left of `budget`, and at least half of it.
    The shortest prompt goes first, so a simple question doesn't wait for a document, but the
    oldest gets a quarter, so the document is read too.
    """
    counts = [0] * len(demands)
    replies = [i for i, demand in enumerate(demands) if not demand.reading]
    prompts = [i for i, demand in enumerate(demands) if demand.reading]
    for i in replies:
        counts[i] = min(demands[i].tokens, max_batch // len(demands))
    if not prompts:
        return counts
    taken = sum(counts)
    left = min(max(budget - taken, budget // 2, 1), max_batch - taken)
    oldest = prompts[0]
    counts[oldest] = min(demands[oldest].tokens, max(1, left // 4))
    left -= counts[oldest]
    for i in sorted(prompts, key=lambda i: demands[i].tokens):
        more = min(demands[i].tokens - counts[i], left)
        counts[i] += more
        left -= more
    return counts


def guess_lengths(
    odds: Sequence[Sequence[float]], costs: Sequence[float], margin: float
) -> list[int]:
    """How much of each sequence's guess to check, for the most tokens a second.

    `odds` are those of getting as far as each guessed token. `costs[n]` is a step's with n of them
    in all. Guessing must beat not guessing by `margin`.
    """
    likeliest = sorted(((p, i) for i, each in enumerate(odds) for p in each), reverse=True)
    expected = float(len(odds))
    best, best_rate = 0, margin * expected / costs[0]
    for count, ((p, _), cost) in enumerate(zip(likeliest, costs[1:], strict=False), 1):
        expected += p
        if expected / cost > best_rate:
            best, best_rate = count, expected / cost
    chosen = Counter(i for _, i in likeliest[:best])
    return [chosen[i] for i in range(len(odds))]
