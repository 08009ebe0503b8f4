"""Mending a history, as little as it takes, until the template shows every message of it."""

import itertools
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from simonlm.chat.reasoning import ReasoningFormat
from simonlm.chat.template import Template, TemplateRejected
from simonlm.chat.tools.detection import ToolSupport
from simonlm.chat.tools.past_calls import as_text, one_call_a_turn
from simonlm.request import Message

History = list[Message]
# Claude Code begins its system prompt with this line, which in some versions is never the same.
NOISE = re.compile(r"\s*+x-anthropic-billing-header:.*\n*")
LABEL = f"label{secrets.token_hex(6)}n"
"""It is secret, so that nothing that a client wrote is taken for a label."""


def mend(
    messages: Sequence[Message],
    template: Template,
    protocol: ToolSupport,
    variables: Mapping[str, Any],
) -> History:
    for spelt in _spellings(_one_leading_system(list(messages)), protocol):
        tried = None
        for history in itertools.accumulate(MENDS, lambda h, step: step(h), initial=spelt):
            if history != tried and shows_all(tried := history, template, variables):
                return history
    template.render(history, variables)  # Its own reason, if it gives one, is the better one.
    raise TemplateRejected("the model's chat template drops messages; use a chat model", "messages")


def without_noise(history: Sequence[Message]) -> History:
    """Less what means nothing to a model, and would keep the rest from being cached."""
    count = _leading_system(history)
    quiet = list(history)
    for at, message in enumerate(history[:count]):
        if noise := NOISE.match(message.content):
            quiet[at] = replace(message, content=message.content[noise.end() :])
    return quiet


def with_speaker(message: Message, thoughts: ReasoningFormat) -> Message:
    """Move the speaker's name into the text, where every template shows it and joining keeps it.

    A tool message's name is its function's, which the call already gives.
    """
    if not (message.name and message.content) or message.role == "tool":
        return message
    thought, text = "", message.content
    if message.role == "assistant":
        if thoughts.left_open(text):
            return message
        # Templates drop the thoughts of earlier turns, along with any text before them.
        before, closer, after = text.rpartition(thoughts.closer)
        if closer:
            thought, text = before + closer, after.lstrip()
    if not text.startswith(f"{message.name}:"):
        text = f"{message.name}: {text}"
    return replace(message, content=thought + text, name="")


def with_instruction(history: Sequence[Message], text: str) -> History:
    """After the client's own system prompt, which then stays cached whatever we add."""
    at = _leading_system(history)
    return [*history[:at], Message("system", text), *history[at:]]


def shown_reasoning(
    history: History, template: Template, protocol: ToolSupport, variables: Mapping[str, Any]
) -> History:
    """The history without the reasoning that the template drops, found by rendering labels."""
    labelled = [
        replace(message, reasoning=message.reasoning and f"{LABEL}{at}y")
        for at, message in enumerate(history)
    ]
    text = template.render(mend(labelled, template, protocol, variables), variables)
    shown = set(map(int, re.findall(rf"{LABEL}(\d+)y", text)))
    last = len(history) - 1  # It is shown if it is continued.
    return [
        message if at in shown or at == last else replace(message, reasoning="")
        for at, message in enumerate(history)
    ]


def shows_all(history: History, template: Template, variables: Mapping[str, Any]) -> bool:
    """Tried with a label for each text and call, since templates trim and rewrite the real ones."""
    in_place: list[bool] = []

    def label(stays: bool) -> str:
        in_place.append(stays)
        return f"{LABEL}{len(in_place) - 1}x"

    labelled = []
    for at, message in enumerate(history):
        # Templates move the first system message, and the text beside a call, but nothing else.
        stays = not message.calls and (at > 0 or message.role != "system")
        content = message.content and label(stays)
        calls = tuple(replace(call, arguments={"key": label(True)}) for call in message.calls)
        reasoning = message.reasoning and "reasoning"
        labelled.append(replace(message, content=content, reasoning=reasoning, calls=calls))
    try:
        shown = re.findall(rf"{LABEL}(\d+)x", template.render(labelled, variables))
    except TemplateRejected:
        return False
    first_shown = [int(i) for i in dict.fromkeys(shown) if int(i) < len(in_place)]
    in_order = [i for i in first_shown if in_place[i]]
    return len(first_shown) == len(in_place) and in_order == sorted(in_order)


def _spellings(history: History, protocol: ToolSupport) -> Iterator[History]:
    if protocol.writes_calls:
        yield history
        if not any(message.calls or message.role == "tool" for message in history):
            return
        yield one_call_a_turn(history)
    yield as_text(history, protocol.format)


def _leading_system(history: Sequence[Message]) -> int:
    return next((i for i, m in enumerate(history) if m.role != "system"), len(history))


def _one_leading_system(history: History) -> History:
    count = _leading_system(history)
    return [_join(history[:count]), *history[count:]] if count else history


def _late_system_as_user(history: History) -> History:
    """In place, so that the prompt before it stays cached."""
    return [
        replace(m, role="user") if m.role == "system" and i else m for i, m in enumerate(history)
    ]


def _alternate(history: History) -> History:
    turns: History = []
    for role, group in itertools.groupby(history, key=lambda message: message.role):
        run = list(group)
        if role == "assistant" and all(turn.role == "system" for turn in turns[:2]):
            turns.append(Message("user", ""))
        turns += run if role == "tool" else [_join(run)]
    return turns


def _system_as_user(history: History) -> History:
    return _alternate([replace(m, role="user") if m.role == "system" else m for m in history])


def _join(messages: History) -> Message:
    return replace(messages[-1], content="\n\n".join(m.content for m in messages if m.content))


MENDS: tuple[Callable[[History], History], ...] = (
    _late_system_as_user,
    _alternate,
    _system_as_user,
)
