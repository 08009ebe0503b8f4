"""`POST /v1/completions`: the continuation of a raw prompt, with no chat template."""

import codecs
import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Literal

from pydantic import StrictInt

from simonlm.api.fields import Choices, MaxTokens, TopLogprobs
from simonlm.api.generation import GenerationBody
from simonlm.api.logprobs import MIN_LOGPROB
from simonlm.api.openai.chat_reply import ChoiceFields, ChoicesWriter, ReplyFields
from simonlm.api.openai.chat_request import StreamOptions
from simonlm.api.replies import CollectedChoice, CollectedReply
from simonlm.errors import BadRequest
from simonlm.events import Event, Finished, Logprob, Text
from simonlm.request import ChatRequest, Json, Raw
from simonlm.wire import Many

DEFAULT_MAX_TOKENS = 16
MAX_LIST_CHOICES = 256
Prompt = str | Many[StrictInt]


class CompletionBody(GenerationBody):
    prompt: Prompt | Many[Prompt]
    suffix: str = ""
    stream_options: StreamOptions = StreamOptions()
    max_tokens: MaxTokens = None
    n: Choices = 1
    logprobs: TopLogprobs | None = None
    echo: bool = False

    @cached_property
    def prompts(self) -> list[Raw]:
        given = prompts_in(self.prompt)
        if len(given) > 1 and len(given) * self.n > MAX_LIST_CHOICES:
            problem = f"`prompt` and `n` make over {MAX_LIST_CHOICES} choices; send fewer"
            raise BadRequest(problem, "prompt")
        return [Raw(prompt, self.suffix, echo=self.echo) for prompt in given]

    def to_request(self) -> ChatRequest:
        """The request for the first prompt. The others differ from it only in `prompt`."""
        if self.echo and self.suffix:
            raise BadRequest("`echo` can't go with `suffix`; leave one out", "echo")
        limit = self.max_tokens
        if limit is None and self.shared.max_tokens is None:
            limit = DEFAULT_MAX_TOKENS
        request = ChatRequest(self.prompts[0], max_tokens=limit, n=self.n, logprobs=self.logprobs)
        return self.with_shared_fields(request)


def prompts_in(given: Prompt | list[Prompt]) -> list[str | tuple[int, ...]]:
    """The prompts in a field that holds one text, one list of token ids, or a list of either."""
    if isinstance(given, str):
        return [given]
    prompts = [p if isinstance(p, str) else tuple(p) for p in given if not isinstance(p, int)]
    return prompts or [tuple(token for token in given if isinstance(token, int))]


class TextChoice(ChoiceFields):
    text: str


class Completion(ReplyFields):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class CompletionWriter(ChoicesWriter[Completion]):
    chunk_object, id_prefix = "text_completion", "cmpl"

    def full_body(self, reply: CollectedReply) -> Completion:
        choices = [self._full_choice(i, choice) for i, choice in enumerate(reply.choices)]
        return {"object": "text_completion", "choices": choices, **self._reply_fields(reply)}

    def _full_choice(self, index: int, choice: CollectedChoice) -> TextChoice:
        logprobs = self._legacy_logprobs(choice.logprobs, 0)
        text = "".join(choice.text)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": choice.reason}

    def _chunk_for(self, event: Event) -> Json:
        if isinstance(event, Finished):
            return self._chunk(event.choice, {}, finish_reason=event.reason)
        assert isinstance(event, Text)
        logprobs = self._legacy_logprobs(event.logprobs, self._text_lengths[event.choice])
        self._text_lengths[event.choice] += len(event.text)
        return self._chunk(event.choice, {}, text=event.text, logprobs=logprobs)

    def _choice_in_chunk(self, delta: object) -> Json:
        return {"text": "", "logprobs": None}

    def _legacy_logprobs(self, logprobs: Sequence[Logprob], offset: int) -> Json | None:
        if self._request.logprobs is None:
            return None
        tokens = [logprob.token.decode(errors="replace") for logprob in logprobs]
        return {
            "tokens": tokens,
            "token_logprobs": [
                None if math.isnan(each.logprob) else max(MIN_LOGPROB, each.logprob)
                for each in logprobs
            ],
            "top_logprobs": [partial(_alternatives, logprob) for logprob in logprobs],
            "text_offset": [offset + start for start in _text_offsets(logprobs)],
        }


def _alternatives(logprob: Logprob) -> dict[str, float] | None:
    """As OpenAI does, name a token by its bytes if it holds only part of a character."""
    if math.isnan(logprob.logprob):
        return None
    alternatives = {}
    for other in logprob.alternatives:
        try:
            name = other.token.decode()
        except UnicodeDecodeError:
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in other.token)
        alternatives[name] = max(MIN_LOGPROB, other.logprob)
    return alternatives


def _text_offsets(logprobs: Sequence[Logprob]) -> list[int]:
    """Where each token begins in the text. Several tokens may make up one character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    lengths = (len(decoder.decode(logprob.token)) for logprob in logprobs)
    return list(accumulate(lengths, initial=0))[:-1]
