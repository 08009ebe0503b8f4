"""What is decided from a conversation's text: its branch, and whether and for what to search."""

from __future__ import annotations

import functools
from dataclasses import replace
from importlib.resources import files
from typing import TYPE_CHECKING, NamedTuple

from simonlm.catalogue.entries import Branch, BranchEntry
from simonlm.request import ChatRequest, Message, Raw, Typed

if TYPE_CHECKING:
    from simonlm.service.routers.sorter import Classes, Examples, Sorter, Text

MIN_LEAD = 0.05
"""A branch that leads the next by less is an unsure choice."""
MIN_FOLLOW_UP_LEAD = 0.5
"""A follow-up says little by itself, so it takes this lead to move its conversation up."""
MAX_FOLLOW_UP_CHARACTERS = 80
MAX_TURNS = 64
"""Of a longer conversation's user messages, the first and the latest count."""
MAX_SUBJECT_CHARACTERS = 200
NEAREST_EXAMPLES = 5

Router = dict[str, Branch]
"""The branches by name, from the least capable to the most."""


class Explanation(NamedTuple):
    branch: str
    scores: dict[str, float]
    nearest: list[tuple[str, str]]
    """The most similar examples, each after the name of its branch."""


@functools.cache
def shipped_examples(name: str) -> Examples:
    """The examples are model-labelled, in English, French, Spanish and Portuguese."""
    return tuple((files(__package__) / "examples" / f"{name}.txt").read_text("utf-8").splitlines())


async def choose_branch(router: Router, request: ChatRequest, sorter: Sorter) -> str:
    """The server keeps no conversations, so it replays the choice over each user message."""
    asked = [message for message in request.messages if message.role == "user"]
    texts = [message.text for message in asked[:1] + asked[1:][1 - MAX_TURNS :]]
    if isinstance(raw := request.prompt, Raw) and isinstance(raw.prompt, str):
        texts = [raw.prompt]
    classifier = await sorter.classifier(_examples(router))
    turns = await sorter.read(texts or [""], request.cache_salt)
    rank = _best(classifier.scores(*turns[0])) if turns[0].text else len(router) - 1
    for turn in turns[1:]:
        if rank == len(router) - 1:
            break
        scores = classifier.scores(*turn)
        if turn.text and (best := _best(scores)) > rank:
            is_clear = scores[best] - scores[rank] >= MIN_FOLLOW_UP_LEAD
            if is_clear or not await _is_follow_up(turn, sorter):
                rank = best
    return list(router)[rank]


async def explain(router: Router, text: str, sorter: Sorter) -> Explanation:
    branch = await choose_branch(router, ChatRequest((Message("user", text),)), sorter)
    classifier, names = await sorter.classifier(_examples(router)), list(router)
    (turn,) = await sorter.read([text], "")
    nearest = classifier.nearest(*turn, NEAREST_EXAMPLES)
    return Explanation(
        branch,
        dict(zip(names, classifier.scores(*turn), strict=True)),
        [(names[classifier.labels[index]], classifier.examples[index]) for index in nearest],
    )


def with_branch_defaults(request: ChatRequest, branch: BranchEntry) -> ChatRequest:
    asks_for_reasoning = request.effort or request.thinking_budget is not None
    if request.think is None and not asks_for_reasoning:
        request = replace(request, think=branch.think)
    if request.think is not False and not asks_for_reasoning:
        request = replace(request, thinking_budget=branch.thinking_budget)
    max_tokens = branch.max_tokens if request.max_tokens is None else request.max_tokens
    return replace(request, sampling=request.sampling.over(branch.sampling), max_tokens=max_tokens)


async def decide_search(request: ChatRequest, sorter: Sorter) -> ChatRequest:
    """Make `web_search` true or false, and put a follow-up's subject in its query."""
    asked = [message for message in request.messages if message.role == "user"][-MAX_TURNS:]
    if not asked:
        return replace(request, web_search=False)
    classifier = await sorter.classifier((shipped_examples("timeless"), shipped_examples("fresh")))
    (last,) = await sorter.read([asked[-1].text], request.cache_salt)
    is_follow_up = len(asked) > 1 and await _is_follow_up(last, sorter)
    if is_follow_up and (subject := await _subject(asked[:-1], request.cache_salt, sorter)):
        (last,) = await sorter.read([f"{subject} {last.text}"], request.cache_salt)
        if all(isinstance(part, Typed) for part in asked[-1].content):
            request = replace(request, search_query=request.search_query or last.text)
    timeless, fresh = classifier.scores(*last)
    return replace(request, web_search=fresh - timeless >= MIN_LEAD)


async def _subject(earlier: list[Message], salt: str, sorter: Sorter) -> str:
    """The latest question that stands alone. A document or a paste never becomes a query."""
    for message in reversed(earlier):
        is_paste = len(message.text) > MAX_SUBJECT_CHARACTERS or "\n" in message.text.strip()
        if message.has_documents or is_paste:
            break
        (turn,) = await sorter.read([message.text], salt)
        if not await _is_follow_up(turn, sorter):
            return turn.text
    return ""


async def _is_follow_up(turn: Text, sorter: Sorter) -> bool:
    if len(turn.text) > MAX_FOLLOW_UP_CHARACTERS:
        return False
    standalone = shipped_examples("timeless") + shipped_examples("fresh")
    classifier = await sorter.classifier((standalone, shipped_examples("follow-up")))
    alone, following = classifier.scores(*turn)
    return following > alone


def _best(scores: list[float]) -> int:
    """The index of the highest score or, if that is an unsure choice, the last."""
    second, first = sorted(scores)[-2:]
    return scores.index(first) if first - second >= MIN_LEAD else len(scores) - 1


def _examples(router: Router) -> Classes:
    return tuple(
        branch.examples + (shipped_examples(branch.examples_from) if branch.examples_from else ())
        for branch, _ in router.values()
    )
