"""`POST /v1/completions`: a prompt that no template touches, and its continuation."""

import codecs
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from pydantic import AliasChoices, Field, StrictInt

from simonlm.api.fields import OpenAISampling, Stops, refuse_unsupported
from simonlm.api.foreign import with_foreign_fields
from simonlm.api.openai.chat_reply import LEAST_LOGPROB, ChatReply
from simonlm.api.openai.chat_request import UNSUPPORTED, StreamOptions
from simonlm.api.replies import Choice
from simonlm.errors import BadRequest
from simonlm.events import Event, Finished, Logprob, Text
from simonlm.request import ChatRequest, Json, Raw
from simonlm.wire import Many

DEFAULT_MAX_TOKENS = 16
Prompt = str | Many[StrictInt]


class CompletionBody(OpenAISampling, extra="allow"):
    prompt: Prompt | Many[Prompt]
    suffix: str = ""
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=-1)
    n: int = Field(1, ge=1, validation_alias=AliasChoices("n", "n_cmpl"))
    stop: Stops = Field([])
    ignore_eos: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)

    def to_request(self) -> ChatRequest:
        refuse_unsupported(self, UNSUPPORTED)
        if self.web_search:
            raise BadRequest("`web_search` needs a chat; use /v1/chat/completions", "web_search")
        prompt, *more = texts_in(self.prompt)
        if more:
            raise BadRequest("`prompt` holds several prompts; send a request for each", "prompt")
        request = ChatRequest(
            messages=(),
            raw=Raw(prompt, self.suffix),
            model=self.model,
            sampling=self.sampling,
            banned_words=self.banned_words,
            max_tokens=self.max_tokens,
            n=self.n,
            stop=tuple(filter(None, self.stop)),
            logprobs=self.logprobs,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            streamed=self.stream,
        )
        return with_foreign_fields(request, self.model_extra, DEFAULT_MAX_TOKENS)


def texts_in(given: Prompt | list[Prompt]) -> list[str | tuple[int, ...]]:
    """One text, one list of ids, or a list of either."""
    if isinstance(given, str):
        return [given]
    many = [
        each if isinstance(each, str) else tuple(each)
        for each in given
        if not isinstance(each, int)
    ]
    return many or [tuple(each for each in given if isinstance(each, int))]


class CompletionReply(ChatReply):
    whole_object = chunk_object = "text_completion"
    id_prefix = "cmpl"

    def _whole_choice(self, index: int, choice: Choice) -> Json:
        logprobs = self._legacy(choice.logprobs, 0)
        text = "".join(choice.text)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": choice.reason}

    def _translate(self, event: Event) -> Json:
        if isinstance(event, Finished):
            return self._chunk(event.choice, {}, finish_reason=event.reason)
        assert isinstance(event, Text)
        logprobs = self._legacy(event.logprobs, self._lengths[event.choice])
        self._lengths[event.choice] += len(event.text)
        return self._chunk(event.choice, {}, text=event.text, logprobs=logprobs)

    def _choice_in_chunk(self, delta: Json) -> Json:
        return {"text": "", "logprobs": None}

    def _legacy(self, logprobs: Sequence[Logprob], offset: int) -> Json | None:
        if self._request.logprobs is None:
            return None
        tokens = [entry.token.decode(errors="replace") for entry in logprobs]
        return {
            "tokens": tokens,
            "token_logprobs": [max(LEAST_LOGPROB, entry.logprob) for entry in logprobs],
            "top_logprobs": [partial(_alternatives, entry) for entry in logprobs],
            "text_offset": [offset + start for start in _starts(logprobs)],
        }


def _alternatives(entry: Logprob) -> dict[str, float]:
    """Tokens that hold part of a character are told apart by their bytes, as OpenAI does."""
    alternatives = {}
    for other in entry.alternatives:
        try:
            name = other.token.decode()
        except UnicodeDecodeError:
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in other.token)
        alternatives[name] = max(LEAST_LOGPROB, other.logprob)
    return alternatives


def _starts(logprobs: Sequence[Logprob]) -> list[int]:
    """Where each token begins in the text. Several tokens may make up one character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    lengths = (len(decoder.decode(entry.token)) for entry in logprobs)
    return list(accumulate(lengths, initial=0))[:-1]
