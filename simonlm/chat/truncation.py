"""Truncating a conversation to fit, in steps so large that the cached prefix lasts many turns."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from simonlm.chat.size_limits import shown_texts
from simonlm.engine.images import TokenisedImage
from simonlm.events import Truncation
from simonlm.request import Content, Media, Message, Omission, Part, TextPart

ELLIPSIS = "\n[…]\n"
DROPPED_IMAGE = Omission("[image]")
IMAGE_CHARACTERS = 25
"""An image counts as this much text where a message is measured or cut."""
MIN_TEXT_CHARACTERS = 32
BYTES_PER_TOKEN = 4
Messages = Sequence[Message]


def images_in(*messages: Message) -> list[TokenisedImage]:
    return [part for m in messages for part in m.content if isinstance(part, TokenisedImage)]


def truncate(history: Messages, fits: Callable[[Messages], bool], n_ctx: int) -> Messages:
    """Drop old turns, then images, then shorten texts. Calls must be paired with their results.

    The result is the last history that `fits` accepted, or else the shortest possible one.
    """
    if fits(history):
        return history
    users = [at for at, message in enumerate(history) if message.role == "user"]
    head = users[0] + 1 if users else len(history)
    # Always keep the last user message, which in an agent's loop may be many tool calls back.
    question = users[-1] if users else 0

    def from_turn(at: int) -> Messages:
        return [
            *history[:head],
            *([history[question]] if head <= question < at else []),
            *history[at:],
        ]

    sizes = [_size(m, _utf8_length) + 16 + BYTES_PER_TOKEN * _image_tokens(m) for m in history]
    # Each step drops about a quarter of the context.
    cuts = _cut_points(history, sizes, head, step=n_ctx)
    first_fit = bisect_left(cuts, True, key=lambda at: fits(from_turn(at)))
    if first_fit < len(cuts):
        return from_turn(cuts[first_fit])
    fewest_turns = from_turn(cuts[-1]) if cuts else history
    images = [len(images_in(message)) for message in fewest_turns]
    counts = range(1, sum(images))  # The newest image goes only with the text around it.
    first_fit = bisect_left(counts, True, key=lambda n: fits(_without_images(fewest_turns, n)))
    if first_fit < len(counts):
        return _without_images(fewest_turns, counts[first_fit])
    if any(images):
        fewest_turns = _without_images(fewest_turns, sum([n for n in images if n][:-1]))
    limits = [int(16 * n_ctx * 0.9**n) for n in range(150)]
    limits = [limit for limit in limits if limit > MIN_TEXT_CHARACTERS] + [MIN_TEXT_CHARACTERS]
    first_fit = bisect_left(limits, True, key=lambda limit: fits(_shortened(fewest_turns, limit)))
    return _shortened(fewest_turns, limits[min(first_fit, len(limits) - 1)])


def measure_truncation(whole: Messages, kept: Messages) -> Truncation | None:
    if kept is whole:
        return None
    characters = sum(map(_size, whole)) - sum(map(_size, kept))
    return Truncation(len(whole) - len(kept), characters)


def _cut_points(history: Messages, sizes: list[int], head: int, step: int) -> list[int]:
    """Indices at which the kept turns may begin, about `step` bytes apart.

    Bytes are counted from the front, so new turns don't move a cut and the cached prefix survives.
    """
    offsets = [0, *accumulate(sizes)]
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


def _without_images(history: Messages, count: int) -> Messages:
    """Drop the first `count` images."""
    dropped = set(map(id, images_in(*history)[:count]))
    return [
        replace(m, content=tuple(DROPPED_IMAGE if id(p) in dropped else p for p in m.content))
        for m in history
    ]


def _shortened(history: Messages, limit: int) -> Messages:
    def cut(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cut(item) for key, item in value.items()}
        if isinstance(value, list):
            return [cut(item) for item in value]
        if not isinstance(value, str) or len(value) <= limit + len(ELLIPSIS):
            return value
        return value[: limit // 2] + ELLIPSIS + value[len(value) - limit // 2 :]

    def shorten(message: Message) -> Message:
        calls = tuple(replace(call, arguments=cut(call.arguments)) for call in message.calls)
        content, length = message.content, sum(map(_length, message.content))
        if length > limit + len(ELLIPSIS):
            start, end = (
                _slice(content, 0, limit // 2),
                _slice(content, length - limit // 2, length),
            )
            content = (*start, Omission(ELLIPSIS), *end)
        return replace(message, content=content, reasoning=cut(message.reasoning), calls=calls)

    return [message if message.role == "system" else shorten(message) for message in history]


def _slice(content: Content, start: int, end: int) -> Iterator[Part]:
    """The parts between two offsets. A text is cut there, and an image is whole or left out."""
    for part in content:
        if isinstance(part, TextPart):
            if text := part.text[max(0, start) : max(0, end)]:
                yield replace(part, text=text)
        elif start <= 0 and _length(part) <= end:
            yield part
        start, end = start - _length(part), end - _length(part)


def _length(part: Part) -> int:
    """Search results count for nothing, since they are never cut."""
    if isinstance(part, TextPart):
        return len(part.text)
    return IMAGE_CHARACTERS if isinstance(part, Media) else 0


def _image_tokens(message: Message) -> int:
    return sum(len(image.tokens) for image in images_in(message))


def _size(message: Message, length: Callable[[str], int] = len) -> int:
    size = length(message.reasoning) + sum(map(length, shown_texts(message)))
    return size + IMAGE_CHARACTERS * len(images_in(message))


def _utf8_length(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(len(text[at : at + 2**20].encode()) for at in range(0, len(text), 2**20))
