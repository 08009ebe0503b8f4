"""Checks an upstream's finished reply for signs that it ignored fields of the request."""

from collections.abc import Iterator, Sequence

import regex
from llguidance import LLMatcher, LLTokenizer

from simonlm.chat.choice import Choice
from simonlm.chat.sandbox import Sandbox
from simonlm.chat.text_constraints import validate_constraint
from simonlm.errors import BadRequest
from simonlm.events import Usage
from simonlm.request import ChatRequest, Constraint


def ignored_field_warnings(
    request: ChatRequest, choices: Sequence[Choice], usage: Usage, sandbox: Sandbox
) -> Iterator[str]:
    if request.tool_choice.mode == "required" and not all(choice.calls for choice in choices):
        yield "`tool_choice` asks for a call, but the upstream made none"
    if not request.tool_choice.parallel and any(len(choice.calls) > 1 for choice in choices):
        yield "`parallel_tool_calls` is off, but the upstream made several calls"
    for choice in choices:
        text = choice.text
        if any(stop in text for stop in request.stop):
            yield "the answer holds a `stop` string, which the upstream ignored"
        try:
            banned = request.banned_words
            if len(banned) > 0 and sandbox(_has_word, text, banned):
                yield "the answer holds a banned word, so the upstream ignored `bad_words`"
            # `schema_violations` already checks a constraint that is a list of choices.
            if (constraint := request.constraint) and not (constraint.choices or choice.calls):
                # A stop string or a stop token may end the text before the constraint does.
                whole = choice.reason == "stop" and not (request.stop or request.stop_tokens)
                if not sandbox(_matches, text, constraint, whole):
                    yield f"the answer doesn't match `{constraint.param}`: the upstream ignored it"
        except BadRequest:
            yield "the answer could not be checked against the request's constraint or banned words"
    ended = all(choice.reason == "stop" for choice in choices) and not request.stop
    if ended and 0 < usage.completion_tokens < request.min_tokens * len(choices):
        yield "the reply has fewer tokens than `min_tokens`, which the upstream ignored"
    answer_tokens = usage.completion_tokens - usage.reasoning_tokens
    if request.max_tokens and answer_tokens > request.max_tokens * len(choices):
        yield "the reply has more tokens than `max_tokens`, which the upstream ignored"


def _has_word(text: str, words: Sequence[str]) -> bool:
    """Match whole words only: a server that bans the tokens of "cat" may still write "category"."""
    return bool(regex.search(r"(?<!\w)\L<words>(?!\w)", text, words=[w for w in words if w]))


def _matches(text: str, constraint: Constraint, whole: bool) -> bool:
    """Whether `text` matches the constraint. Unless `whole`, a prefix of a match is enough."""
    matcher = LLMatcher(LLTokenizer("byte"), validate_constraint(constraint).grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and (not whole or matcher.is_accepting())
