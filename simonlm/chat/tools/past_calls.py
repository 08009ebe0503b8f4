"""Pairs a history's tool calls with their results, and converts them for limited chat templates."""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from simonlm.chat.template import Turn
from simonlm.chat.tools.format import ToolCallFormat
from simonlm.request import Content, Message, ToolCall

NO_RESULT = "(no result)"
AFTER_RESULTS = "Answer the user in plain text now, unless you need another tool."
"""Without this instruction, SmolLM3 reasons about the result and then repeats the call."""


@dataclass
class _CallAndResult:
    call: ToolCall
    result: Content | None = None


def pair_results(history: Sequence[Message]) -> list[Message]:
    """Follow each call by exactly one result, in the order of the calls, as templates assume."""
    turns = [(message, [_CallAndResult(call) for call in message.calls]) for message in history]
    upcoming_ids = {call.id for message in history for call in message.calls}
    # Some clients reuse call ids in every turn, so an id refers to the latest call that has it.
    waiting: dict[str, list[_CallAndResult]] = {}
    early_results: dict[str, Content] = {}  # The results that come before their calls.
    latest: list[_CallAndResult] = []  # A result with an unknown id goes to one of these calls.
    kept = []  # A result that matches no call stays where it is.
    for message, pairs in turns:
        if message.role != "tool":
            latest = pairs[::-1]
            waiting |= {pair.call.id: [] for pair in pairs}
            for pair in latest:
                upcoming_ids.discard(pair.call.id)
                waiting[pair.call.id].append(pair)
                pair.result = early_results.pop(pair.call.id, None)
        elif message.call_id in upcoming_ids:
            upcoming_ids.remove(message.call_id)
            early_results[message.call_id] = message.content
            continue
        elif _assign_result(waiting.get(message.call_id, latest), message.content):
            continue
        kept.append((message, pairs))
    return [each for message, pairs in kept for each in _with_results(message, pairs)]


def one_call_a_turn(history: Sequence[Turn]) -> list[Turn]:
    """Split the turns for a template that takes one call in a message, and no text beside it."""
    turns: list[Turn] = []
    waiting: deque[Turn] = deque()
    for message in history:
        if message.calls:
            first, *others = message.calls
            waiting = deque(Turn("assistant", "", calls=(call,)) for call in others)
            waiting.appendleft(Turn("assistant", "", message.reasoning, (first,)))
            if message.content:
                turns.append(replace(message, reasoning="", calls=()))
            continue
        if waiting:
            turns.append(waiting.popleft())
        turns.append(message)
    return turns


def as_text(history: Sequence[Turn], call_format: ToolCallFormat) -> list[Turn]:
    """Turn calls and results into ordinary messages, for a template without tool support."""
    turns: list[Turn] = []
    for are_results, group in groupby(history, key=lambda message: message.role == "tool"):
        if are_results:
            results = (f"<tool_response>\n{m.content}\n</tool_response>\n" for m in group)
            turns.append(Turn("user", "".join(results) + AFTER_RESULTS))
            continue
        for message in group:
            parts = filter(None, [message.content, *map(call_format.write, message.calls)])
            turns.append(replace(message, content="\n".join(parts), calls=()))
    return turns


def count_repeated_calls(history: Sequence[Message]) -> int:
    """Count the identical rounds of calls and results that end a history from `pair_results`."""
    rounds: list[object] = []
    end = len(history)
    for at in reversed(range(end)):
        if history[at].role == "tool":
            continue
        calls = [(call.name, call.arguments) for call in history[at].calls]
        current = calls, [message.content for message in history[at + 1 : end]]
        if not calls or (rounds and current != rounds[0]):
            break
        rounds.append(current)
        end = at
    return len(rounds)


def _assign_result(pairs: list[_CallAndResult], result: Content) -> bool:
    """Give the result to the last unanswered call in the list. Return False if there is none."""
    while pairs:
        if (pair := pairs.pop()).result is None:
            pair.result = result
            return True
    return False


def _with_results(message: Message, pairs: list[_CallAndResult]) -> list[Message]:
    calls = tuple(replace(p.call, id=_nine_character_id(p.call.id, n)) for n, p in enumerate(pairs))
    results = (NO_RESULT if pair.result is None else pair.result for pair in pairs)
    answers = (Message("tool", r, call_id=c.id) for c, r in zip(calls, results, strict=True))
    return [replace(message, calls=calls), *answers]


def _nine_character_id(given: str, number: int) -> str:
    """Only Mistral's templates show a call id, and they require exactly nine letters or digits."""
    if len(given) == 9 and given.isalnum():
        return given
    return hashlib.sha256(f"{given}/{number}".encode()).hexdigest()[:9]
