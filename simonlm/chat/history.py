"""Mending a history, as little as it takes, until the template shows every message of it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from simonlm.chat.template import Refused, Template
from simonlm.request import Message

History = list[Message]


def mend(messages: Sequence[Message], template: Template, variables: Mapping[str, Any]) -> History:
    history = _one_leading_system(list(messages))
    for step in MENDS:
        mended = step(history)
        if step is _as_it_is or mended != history:
            history = mended
            if shows_all(history, template, variables):
                return history
    template.render(history, variables)  # Its own reason, if it gives one, is the better one.
    raise Refused("the model's chat template drops messages; use a chat model", "messages")


def shows_all(history: History, template: Template, variables: Mapping[str, Any]) -> bool:
    """Tried with a label for each message's text, since templates trim and rewrite the real one."""
    labelled = [replace(m, content=f"label{i}x") if m.content else m for i, m in enumerate(history)]
    try:
        shown = re.findall(r"label(\d+)x", template.render(labelled, variables))
    except Refused:
        return False
    first_shown = [int(i) for i in dict.fromkeys(shown)]
    # Some templates move the first system message, but nothing else may change its place.
    in_order = [i for i in first_shown if i or history[0].role != "system"]
    expected = {i for i, message in enumerate(history) if message.content}
    return set(first_shown) == expected and in_order == sorted(in_order)


def _one_leading_system(history: History) -> History:
    count = next((i for i, m in enumerate(history) if m.role != "system"), len(history))
    return [_join(history[:count]), *history[count:]] if count else history


def _as_it_is(history: History) -> History:
    return history


def _late_system_as_user(history: History) -> History:
    """In place, so that the prompt before it stays cached."""
    return [
        replace(m, role="user") if m.role == "system" and i else m for i, m in enumerate(history)
    ]


def _alternate(history: History) -> History:
    turns: History = []
    for role, group in groupby(history, key=lambda message: message.role):
        run = list(group)
        if role == "assistant" and all(turn.role == "system" for turn in turns[:2]):
            turns.append(Message("user", ""))
        turns += run if role == "tool" else [_join(run)]
    return turns


def _only_user_and_assistant(history: History) -> History:
    return _alternate([m if m.role == "assistant" else replace(m, role="user") for m in history])


def _join(messages: History) -> Message:
    return replace(messages[-1], content="\n\n".join(m.content for m in messages if m.content))


MENDS: tuple[Callable[[History], History], ...] = (
    _as_it_is,
    _late_system_as_user,
    _alternate,
    _only_user_and_assistant,
)
