"""Events as a `chat.completion`, or as its chunks."""

import secrets
import time
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial

from simonlm.api.encoding import Later, sse
from simonlm.api.openai.chat_tools import custom_input
from simonlm.api.openai.errors import error_body
from simonlm.api.replies import Call, Choice, Whole, citations, remarks
from simonlm.errors import SimonError
from simonlm.events import (
    CallArguments,
    CallStarted,
    Done,
    Event,
    Finished,
    Logprob,
    Reasoning,
    Source,
    Started,
    Text,
    Waiting,
)
from simonlm.request import ChatRequest, Json

LEAST_LOGPROB = -9999.0
"""JSON has no -Infinity, and OpenAI writes this instead."""


class ChatReply:
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    id_prefix = "chatcmpl"
    slow_ending = False

    def __init__(
        self,
        request: ChatRequest,
        include_usage: bool,
        custom_tools: Collection[str] = (),
        as_function_call: bool = False,
    ) -> None:
        self._request, self._include_usage = request, include_usage
        self._custom_tools, self._as_function_call = custom_tools, as_function_call
        # The calls to custom tools, by choice and index, with how much of each input has gone out.
        self._custom_calls: dict[tuple[int, int], tuple[str, int]] = {}
        self._head: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
        }
        self._sources: Sequence[Source] = ()
        self._lengths = Counter[int]()
        self._unfinished = request.n
        self._last: Json = {}

    def whole(self, whole: Whole) -> Json:
        self._note(whole.started)
        choices = [self._whole_choice(i, choice) for i, choice in enumerate(whole.choices)]
        body = {**self._head, "object": self.whole_object, "choices": choices}
        return body | {"usage": usage(whole.done)} | remarks(whole.done)

    def opening(self, first: Waiting | Started) -> bytes:
        self._note(first)
        role: Json = {"role": "assistant", "content": ""}
        return b"".join(sse(self._chunk(index, role)) for index in range(self._request.n))

    def chunk(self, event: Event) -> bytes:
        if isinstance(event, Started):
            self._note(event)
            return b""
        if isinstance(event, Done):
            return self._ending(event)
        self._last = self._translate(event)
        self._unfinished -= isinstance(event, Finished)
        return sse(self._last) if self._unfinished else b""  # The last waits for the warnings.

    def failure(self, error: SimonError) -> bytes:
        return sse(error_body(error))

    def heartbeat(self) -> bytes:
        return sse(self._chunk(0, {}))

    def _note(self, first: Waiting | Started) -> None:
        self._head["model"] = first.model
        self._sources = first.sources if isinstance(first, Started) else ()

    def _ending(self, done: Done) -> bytes:
        chunks = [self._last]
        if self._include_usage:
            chunks.append({**self._last, "choices": [], "usage": usage(done)})
        chunks[-1] = chunks[-1] | remarks(done)
        return b"".join(map(sse, chunks)) + b"data: [DONE]\n\n"

    def _annotations(self, length: int) -> Json:
        cited = citations(self._sources, length)
        notes = [{"type": "url_citation", "url_citation": citation} for citation in cited]
        return {"annotations": notes} if notes else {}

    def _translate(self, event: Event) -> Json:
        match event:
            case Text():
                self._lengths[event.choice] += len(event.text)
                logprobs = self._logprobs(event.logprobs)
                return self._chunk(event.choice, {"content": event.text}, logprobs=logprobs)
            case Reasoning():
                return self._chunk(event.choice, {"reasoning_content": event.text})
            case CallStarted():
                if event.name in self._custom_tools:
                    self._custom_calls[event.choice, event.index] = "", 0
                call = {"index": event.index, **self._call(Call(event.id, event.name))}
                return self._chunk(event.choice, self._calls([call]))
            case CallArguments():
                call = {"index": event.index, **self._more_of_call(event)}
                return self._chunk(event.choice, self._calls([call]))
            case Finished():
                notes = self._annotations(self._lengths[event.choice])
                return self._chunk(event.choice, notes, finish_reason=self._reason(event.reason))
        raise AssertionError(event)

    def _call(self, call: Call) -> Json:
        arguments = "".join(call.arguments)
        if call.name in self._custom_tools:
            custom = {"name": call.name, "input": custom_input(arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _more_of_call(self, event: CallArguments) -> Json:
        key = event.choice, event.index
        if key not in self._custom_calls:
            return {"function": {"arguments": event.text}}
        arguments, sent = self._custom_calls[key]
        text = custom_input(arguments := arguments + event.text)
        self._custom_calls[key] = arguments, max(sent, len(text))
        return {"custom": {"input": text[sent:]}}

    def _calls(self, calls: list[Json]) -> Json:
        if self._as_function_call:
            return {"function_call": calls[0]["function"]}
        return {"tool_calls": calls}

    def _reason(self, reason: str) -> str:
        return "function_call" if self._as_function_call and reason == "tool_calls" else reason

    def _chunk(self, index: int, delta: Json, **more: object) -> Json:
        choice = {"index": index, **self._choice_in_chunk(delta), "finish_reason": None, **more}
        return {**self._head, "object": self.chunk_object, "choices": [choice]}

    def _choice_in_chunk(self, delta: Json) -> Json:
        return {"delta": delta}

    def _whole_choice(self, index: int, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": "".join(choice.text)}
        message |= self._annotations(sum(map(len, choice.text)))
        if choice.calls:
            message["content"] = message["content"] or None
            message |= self._calls([self._call(call) for call in choice.calls])
        if choice.reasoning:
            message["reasoning_content"] = "".join(choice.reasoning)
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(choice.logprobs),
            "finish_reason": self._reason(choice.reason),
        }

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json | None:
        return None if self._request.logprobs is None else {"content": logprob_entries(logprobs)}


def logprob_entries(logprobs: Sequence[Logprob]) -> list[Later]:
    """Each entry is built only as it is encoded: all of a long reply's would fill the memory."""
    return [partial(_with_alternatives, entry) for entry in logprobs]


def _with_alternatives(entry: Logprob) -> Json:
    return _logprob(entry) | {"top_logprobs": [_logprob(other) for other in entry.alternatives]}


def _logprob(entry: Logprob) -> Json:
    text = entry.token.decode(errors="replace")
    logprob = max(LEAST_LOGPROB, entry.logprob)
    return {"token": text, "logprob": logprob, "bytes": list(entry.token)}


def usage(done: Done) -> Json:
    usage = done.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
