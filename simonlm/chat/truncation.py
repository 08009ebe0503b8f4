"""Making a conversation fit, in steps so large that the cached prefix outlasts many turns."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from simonlm.chat.bounds import shown_texts
from simonlm.events import Truncation
from simonlm.request import Message

GAP = "\n[…]\n"
SHORTEST = 32
History = Sequence[Message]


def truncate(history: History, fits: Callable[[History], bool], n_ctx: int) -> History:
    """As much as fits, or the least that there can be. Calls must be paired with their results."""
    if fits(history):
        return history
    users = [at for at, message in enumerate(history) if message.role == "user"]
    head = users[0] + 1 if users else len(history)
    # In an agent's loop the question is many turns back, and no answer makes sense without it.
    question = users[-1] if users else 0

    def from_turn(at: int) -> History:
        return [
            *history[:head],
            *([history[question]] if head <= question < at else []),
            *history[at:],
        ]

    cuts = _cuts(history, head, step=n_ctx)  # That many bytes are about a quarter of the window.
    enough = bisect_left(cuts, True, key=lambda at: fits(from_turn(at)))
    if enough < len(cuts):
        return from_turn(cuts[enough])
    least = from_turn(cuts[-1]) if cuts else history
    limits = [int(16 * n_ctx * 0.9**n) for n in range(150)]
    limits = [limit for limit in limits if limit > SHORTEST] + [SHORTEST]
    enough = bisect_left(limits, True, key=lambda limit: fits(_shortened(least, limit)))
    return _shortened(least, limits[min(enough, len(limits) - 1)])


def loss(whole: History, kept: History) -> Truncation | None:
    if kept is whole:
        return None
    characters = sum(map(_size, whole)) - sum(map(_size, kept))
    return Truncation(len(whole) - len(kept), characters)


def _cuts(history: History, head: int, step: int) -> list[int]:
    """Where the kept turns may begin. Counted from the front, so later turns don't move them."""
    offsets = [0, *accumulate(_size(message, _utf8_length) + 16 for message in history)]
    starts = [
        at
        for at in range(head + 1, len(history))
        if history[at].role == "user" or (history[at].calls and history[at - 1].role == "tool")
    ]
    first_in_step: dict[int, int] = {}
    for at in starts:
        first_in_step.setdefault((offsets[at] - offsets[head]) // step, at)
    first_in_step.pop(0, None)
    return sorted({*first_in_step.values(), *starts[-1:]})


def _shortened(history: History, limit: int) -> History:
    def cut(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cut(item) for key, item in value.items()}
        if isinstance(value, list):
            return [cut(item) for item in value]
        if not isinstance(value, str) or len(value) <= limit + len(GAP):
            return value
        return value[: limit // 2] + GAP + value[-(limit // 2) :]

    def shorten(message: Message) -> Message:
        calls = tuple(replace(call, arguments=cut(call.arguments)) for call in message.calls)
        return replace(
            message, content=cut(message.content), reasoning=cut(message.reasoning), calls=calls
        )

    return [message if message.role == "system" else shorten(message) for message in history]


def _size(message: Message, length: Callable[[str], int] = len) -> int:
    return length(message.reasoning) + sum(map(length, shown_texts(message)))


def _utf8_length(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(len(text[at : at + 2**20].encode()) for at in range(0, len(text), 2**20))
