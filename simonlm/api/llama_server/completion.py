"""The bodies and the reply of `/completion` and `/infill`."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import AliasChoices, Field, StrictInt

from simonlm import events
from simonlm.api.encoding import sse
from simonlm.api.fields import TopLogprobs
from simonlm.api.generation import GenerationBody
from simonlm.api.logprobs import lazy_logprobs
from simonlm.api.replies import CollectedReply, ReplyWriter, extra_fields
from simonlm.errors import SimonError
from simonlm.request import ChatRequest, Json, Raw
from simonlm.wire import Many, Wire

MAX_EXTRA_FILES = 1024


class LlamaServerBody(GenerationBody):
    n: int = Field(1, ge=1, validation_alias=AliasChoices("n_cmpl", "n"))
    n_probs: TopLogprobs = 0
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: float = 0
    response_fields: Many[str] = Field([], max_length=100)

    def _request(self, raw: Raw) -> ChatRequest:
        seconds = max(0.0, self.t_max_predict_ms / 1000)
        raw = replace(raw, min_indent=self.n_indent, max_seconds=seconds)
        return self.with_shared_fields(ChatRequest(raw, n=self.n, logprobs=self.n_probs or None))


class LlamaCompletionBody(LlamaServerBody):
    prompt: str | Many[StrictInt]

    def to_request(self) -> ChatRequest:
        return self._request(
            Raw(self.prompt if isinstance(self.prompt, str) else tuple(self.prompt))
        )


class ExtraFile(Wire):
    filename: str = ""
    text: str


class InfillBody(LlamaServerBody):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: Many[ExtraFile] = Field([], max_length=MAX_EXTRA_FILES)
    prompt: str = Field("", description="The start of the cursor's line. It follows the prefix.")

    def to_request(self) -> ChatRequest:
        files = tuple((file.filename, file.text) for file in self.input_extra)
        prefix = self.input_prefix + self.prompt
        return self._request(Raw(prefix, self.input_suffix, fills_in=True, files=files))


class LlamaServerWriter(ReplyWriter[Json | list[Json]]):
    """A reply has no fixed keys, since the request's `response_fields` choose them."""

    def __init__(self, request: ChatRequest, fields: Sequence[str]) -> None:
        self._request, self._fields = request, fields
        self._started = events.Started("", 0)
        self._ends: list[events.Finished] = []

    def full_body(self, reply: CollectedReply) -> Json | list[Json]:
        self._started = reply.started
        ends = {e.choice: e for e in reply.events if isinstance(e, events.Finished)}
        results = []
        for index, choice in enumerate(reply.choices):
            result = self._piece(index, "".join(choice.text), choice.logprobs)
            results.append(self._selected(result | self._ending(ends[index], reply.done)))
        return results if self._request.n > 1 else results[0]

    def chunk(self, event: events.Event) -> bytes:
        match event:
            case events.Started():
                self._started = event
            case events.Text():
                return sse(self._piece(event.choice, event.text, event.logprobs))
            case events.Finished():
                self._ends.append(event)
            case events.Done():
                last = (self._piece(end.choice) | self._ending(end, event) for end in self._ends)
                return b"".join(sse(self._selected(result)) for result in last)
        return b""

    def error_chunk(self, error: SimonError) -> bytes:
        return sse(error_body(error))

    def heartbeat(self) -> bytes:
        return sse(self._piece(0))

    def _piece(self, index: int, text: str = "", logprobs: Sequence[events.Logprob] = ()) -> Json:
        piece: Json = {"index": index, "content": text, "tokens": [], "stop": False}
        if logprobs:
            piece["completion_probabilities"] = lazy_logprobs(logprobs)
        return piece

    def _ending(self, end: events.Finished, done: events.Done) -> Json:
        return {
            "stop": True,
            "model": self._started.model,
            "stop_type": "limit" if end.reason == "length" else "word" if end.stop else "eos",
            "stopping_word": end.stop,
            "tokens_predicted": done.usage.completion_tokens,
            "tokens_evaluated": done.usage.prompt_tokens,
            "tokens_cached": done.usage.prompt_tokens + done.usage.completion_tokens,
            "truncated": bool(self._started.truncation),
            "generation_settings": {},
            **extra_fields(done),
        }

    def _selected(self, result: Json) -> Json:
        """Keep the `response_fields`, where `timings/prompt_n` names a nested one, and warnings."""
        if not self._fields:
            return result
        nested = {f"timings/{key}": value for key, value in vars(result["timings"]).items()}
        found = result | nested
        return {name: found[name] for name in (*self._fields, "warnings") if name in found}


def error_body(error: SimonError) -> Json:
    return {"error": {"code": error.status, "message": str(error), "type": error.code}}
