"""The calls and results in a history: putting them in order, and in forms that a template takes."""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from simonlm.chat.tools.format import ToolCallFormat
from simonlm.request import Message, ToolCall

NO_RESULT = "(no result)"
AFTER_RESULTS = "Answer the user in plain text now, unless you need another tool."
"""Without it, SmolLM3 thinks the result over and then makes the same call again."""


@dataclass
class _Slot:
    call: ToolCall
    result: str | None = None


def pair_results(history: Sequence[Message]) -> list[Message]:
    """Each call is followed by one result, in the order of the calls, as templates assume."""
    turns = [(message, [_Slot(call) for call in message.calls]) for message in history]
    ahead = {call.id for message in history for call in message.calls}
    # Some clients number their calls afresh in each turn, so the latest call with an id has it.
    waiting: dict[str, list[_Slot]] = {}
    early: dict[str, str] = {}
    latest: list[_Slot] = []
    kept = []
    for message, slots in turns:
        if message.role != "tool":
            latest = slots[::-1]
            waiting |= {slot.call.id: [] for slot in slots}
            for slot in latest:
                ahead.discard(slot.call.id)
                waiting[slot.call.id].append(slot)
                slot.result = early.pop(slot.call.id, None)
        elif message.call_id in ahead:
            ahead.remove(message.call_id)
            early[message.call_id] = message.content
            continue
        elif _answer(waiting.get(message.call_id, latest), message.content):
            continue
        kept.append((message, slots))
    return [each for message, slots in kept for each in _with_results(message, slots)]


def one_call_a_turn(history: Sequence[Message]) -> list[Message]:
    """For templates that take a single call, and no text beside it."""
    turns: list[Message] = []
    waiting: deque[Message] = deque()
    for message in history:
        if message.calls:
            first, *others = message.calls
            waiting = deque(Message("assistant", "", calls=(call,)) for call in others)
            waiting.appendleft(Message("assistant", "", message.reasoning, (first,)))
            if message.content:
                turns.append(replace(message, reasoning="", calls=()))
            continue
        if waiting:
            turns.append(waiting.popleft())
        turns.append(message)
    return turns


def as_text(history: Sequence[Message], written_as: ToolCallFormat) -> list[Message]:
    """For templates that know nothing of calls."""
    turns: list[Message] = []
    for are_results, group in groupby(history, key=lambda message: message.role == "tool"):
        if are_results:
            results = (f"<tool_response>\n{m.content}\n</tool_response>\n" for m in group)
            turns.append(Message("user", "".join(results) + AFTER_RESULTS))
            continue
        for message in group:
            parts = filter(None, [message.content, *map(written_as.write, message.calls)])
            turns.append(replace(message, content="\n".join(parts), calls=()))
    return turns


def repeats(history: Sequence[Message]) -> int:
    """How many times in a row the paired history ends in the same calls with the same results."""
    rounds: list[object] = []
    end = len(history)
    for at in reversed(range(end)):
        if history[at].role == "tool":
            continue
        calls = [(call.name, call.arguments) for call in history[at].calls]
        this = calls, [message.content for message in history[at + 1 : end]]
        if not calls or (rounds and this != rounds[0]):
            break
        rounds.append(this)
        end = at
    return len(rounds)


def _answer(slots: list[_Slot], result: str) -> bool:
    while slots:
        if (slot := slots.pop()).result is None:
            slot.result = result
            return True
    return False


def _with_results(message: Message, slots: list[_Slot]) -> list[Message]:
    calls = tuple(replace(s.call, id=_short_id(s.call.id, n)) for n, s in enumerate(slots))
    results = (NO_RESULT if slot.result is None else slot.result for slot in slots)
    answers = (Message("tool", r, call_id=c.id) for c, r in zip(calls, results, strict=True))
    return [replace(message, calls=calls), *answers]


def _short_id(given: str, number: int) -> str:
    """Mistral's templates, the only ones that show an id, refuse any but nine letters or digits."""
    if len(given) == 9 and given.isalnum():
        return given
    return hashlib.sha256(f"{given}/{number}".encode()).hexdigest()[:9]
