"""Refusing a request that can't fit the context, before it is quoted, rendered or tokenised whole.

Those steps copy their input several times, and quoting can make it four times as long. With these
checks their cost depends on the context length, not on the request's size.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from simonlm.engine.backend import Vocabulary
from simonlm.errors import BadRequest, PromptTooLong
from simonlm.request import ChatRequest, Message

CHARACTERS_PER_TOKEN = 16
"""Prose has about four. Only long runs of one character have more than this."""
LEAST_PROMPT_CHARACTERS = 2**20
JSON_CHARACTERS = 2**22
"""The limit on each of a request's tools together, its schema, and its template arguments."""
JSON_VALUE_CHARACTERS = 8
"""What each key and value counts for beside its text, so that their number is bounded too."""
SAMPLE_CHARACTERS = 2**15
MEASURED_TEXTS = 2**17
"""A prompt that is over the limit is measured no further than this many strings."""


class PromptBounds:
    def __init__(self, name: str, n_ctx: int, vocabulary: Vocabulary) -> None:
        self.characters = max(LEAST_PROMPT_CHARACTERS, CHARACTERS_PER_TOKEN * n_ctx)
        self._name = name
        self._n_ctx = n_ctx
        self._vocabulary = vocabulary

    def check_tokens(self, count: int) -> None:
        if count >= self._n_ctx:
            raise self._too_long(count)

    def check_texts(self, texts: Iterable[str]) -> None:
        """Tokenise the parts of a huge prompt only as far as it takes to see that it can't fit."""
        size, head = 0, []
        for number, text in enumerate(texts):
            if size <= self.characters:
                head.append(text[: self.characters - size])
            elif number > MEASURED_TEXTS:
                break
            size += len(text) + 1
        if size <= 8 * self._n_ctx and len(head) < self._n_ctx:
            return
        sample, count, counted = "\n".join(head), 0, 0
        if size > self.characters:  # It is refused in any case, so an estimate is enough.
            sample = sample[: 4 * SAMPLE_CHARACTERS]
        while counted < len(sample) and count <= 2 * self._n_ctx:
            text = sample[counted : counted + SAMPLE_CHARACTERS]
            count += len(self._vocabulary.encode(text))
            counted += len(text)
        estimate = count * size // max(1, counted)
        if count > 2 * self._n_ctx or (size > self.characters and estimate >= self._n_ctx):
            raise self._too_long(estimate, "about ")
        if size > self.characters:
            error = PromptTooLong(
                f"the prompt has {size:,} characters and {self._name} takes "
                f"{self.characters:,}; shorten it or raise n_ctx",
                "messages",
            )
            error.numbers = size // CHARACTERS_PER_TOKEN, self._n_ctx - 1
            raise error

    def _too_long(self, count: int, hedge: str = "") -> PromptTooLong:
        error = PromptTooLong(
            f"the prompt has {hedge}{count:,} tokens and {self._name} holds {self._n_ctx:,}, "
            "its reply included; shorten it or raise n_ctx",
            "messages",
        )
        error.numbers = count, self._n_ctx - 1
        return error


def check_json_fields(request: ChatRequest) -> None:
    """A template may show little of these fields, so they have a limit of their own."""
    fields = {
        "tools": [[tool.name, tool.description, tool.parameters.body] for tool in request.tools],
        "response_format": request.schema.body if request.schema else None,
        "chat_template_kwargs": dict(request.template_kwargs),
    }
    for param, value in fields.items():
        size = 0
        for text in json_texts(value):
            size += len(text) + JSON_VALUE_CHARACTERS
            if size > JSON_CHARACTERS:
                raise BadRequest(
                    f"`{param}` is over {JSON_CHARACTERS:,} characters, counting "
                    f"{JSON_VALUE_CHARACTERS} more for each key and value; send less",
                    param,
                )


def shown_texts(message: Message) -> Iterator[str]:
    """The parts of a message that are in the prompt on any template. Its reasoning is not one."""
    yield message.content
    yield from filter(None, (message.name, message.quoted))
    for call in message.calls:
        yield call.name
        yield from json_texts(call.arguments)


def json_texts(value: Any) -> Iterator[str]:
    """Each key and string of a JSON value, and a digit in place of anything else."""
    stack = [iter([value])]
    while stack:
        for item in stack[-1]:
            yield item if item and isinstance(item, str) else "0"
            if item and isinstance(item, dict | list):
                stack.append(chain(item, item.values()) if isinstance(item, dict) else iter(item))
                break
        else:
            stack.pop()
