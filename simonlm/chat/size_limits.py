"""Refusing a request that can't fit the context, before it is escaped, rendered or tokenised whole.

Those steps copy their input several times, and escaping can make it four times as long. With these
checks their cost depends on the context length, not on the request's size.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from simonlm.engine.backend import Vocabulary
from simonlm.errors import BadRequest, PromptTooLong
from simonlm.request import ChatRequest, Media, Message

MAX_CHARACTERS_PER_TOKEN = 16  # Prose has about four. Only long runs of one character have more.
ALWAYS_ALLOWED_CHARACTERS = 2**20  # The character limit is never lower, however small the context.
MAX_JSON_CHARACTERS = 2**22  # The limit on each of: all tools, the schema, the template arguments.
JSON_VALUE_CHARACTERS = 8  # Each key and value counts this much extra, to limit their number too.
SAMPLE_CHARACTERS = 2**15
MAX_MEASURED_TEXTS = 2**17  # Measuring stops here, once a prompt is over the character limit.


class PromptLimits:
    def __init__(self, name: str, n_ctx: int, vocabulary: Vocabulary) -> None:
        self._name, self.n_ctx, self.vocabulary = name, n_ctx, vocabulary
        self.max_characters = max(ALWAYS_ALLOWED_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * n_ctx)

    def check_tokens(self, count: int, estimated: bool = False) -> None:
        if count >= self.n_ctx:
            has = f"about {count:,}" if estimated else f"{count:,}"
            cause = f"{has} tokens and {self._name} holds {self.n_ctx:,}, its reply included"
            raise self._too_long(cause, count)

    def check_texts(self, texts: Iterable[str]) -> None:
        """Tokenise the parts of a huge prompt only as far as it takes to see that it can't fit."""
        size, head = 0, []
        for number, text in enumerate(texts):
            if size <= self.max_characters:
                head.append(text[: self.max_characters - size])
            elif number > MAX_MEASURED_TEXTS:
                break
            size += len(text) + 1
        if size <= 8 * self.n_ctx and len(head) < self.n_ctx:
            return
        sample, tokens, sampled = "\n".join(head), 0, 0
        if size > self.max_characters:  # The prompt is refused in any case, so an estimate will do.
            sample = sample[: 4 * SAMPLE_CHARACTERS]
        while sampled < len(sample) and tokens <= 2 * self.n_ctx:
            text = sample[sampled : sampled + SAMPLE_CHARACTERS]
            tokens += len(self.vocabulary.encode(text))
            sampled += len(text)
        if tokens > 2 * self.n_ctx or size > self.max_characters:
            self.check_tokens(tokens * size // max(1, sampled), estimated=True)
        if size > self.max_characters:
            cause = f"{size:,} characters and {self._name} takes {self.max_characters:,}"
            raise self._too_long(cause, size // MAX_CHARACTERS_PER_TOKEN)

    def _too_long(self, cause: str, tokens: int) -> PromptTooLong:
        error = PromptTooLong(f"the prompt has {cause}; shorten it or raise n_ctx", "messages")
        error.numbers = tokens, self.n_ctx - 1
        return error


def check_json_fields(request: ChatRequest) -> None:
    """Limit tools, schema and template arguments, which may be huge even if the prompt is short."""
    fields = {
        "tools": [[tool.name, tool.description, tool.parameters.body] for tool in request.tools],
        "response_format": request.schema.body if request.schema else None,
        "chat_template_kwargs": dict(request.template_kwargs),
    }
    for param, value in fields.items():
        size = 0
        for text in _json_texts(value):
            size += len(text) + JSON_VALUE_CHARACTERS
            if size > MAX_JSON_CHARACTERS:
                raise BadRequest(
                    f"`{param}` is over {MAX_JSON_CHARACTERS:,} characters, counting "
                    f"{JSON_VALUE_CHARACTERS} more for each key and value; send less",
                    param,
                )


def shown_texts(message: Message) -> Iterator[str]:
    """The parts of a message that every template shows. Many templates drop its reasoning."""
    yield from (part.text for part in message.content if not isinstance(part, Media))
    if message.name:
        yield message.name
    for call in message.calls:
        yield call.name
        yield from _json_texts(call.arguments)


def _json_texts(value: Any) -> Iterator[str]:
    """Each key and string of a JSON value, for measuring. Other values count as one character."""
    stack = [iter([value])]
    while stack:
        for item in stack[-1]:
            yield item if item and isinstance(item, str) else "0"
            if item and isinstance(item, dict | list):
                stack.append(chain(item, item.values()) if isinstance(item, dict) else iter(item))
                break
        else:
            stack.pop()
