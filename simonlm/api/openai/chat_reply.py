"""Events as a `chat.completion`, or as its chunks."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing

from sse_starlette import ServerSentEvent

from simonlm.api.openai.errors import error_body
from simonlm.api.replies import Choice, Events, Whole
from simonlm.errors import SimonError
from simonlm.events import (
    CallArguments,
    CallStarted,
    Done,
    Event,
    Finished,
    Logprob,
    Reasoning,
    Started,
    Text,
)
from simonlm.request import ChatRequest

Json = dict[str, object]
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class ChatReply:
    def __init__(self, request: ChatRequest, started: Started) -> None:
        self._request = request
        self._head: Json = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": started.model,
        }

    def whole(self, whole: Whole) -> Json:
        choices = [self._whole_choice(i, choice) for i, choice in enumerate(whole.choices)]
        body = {**self._head, "object": "chat.completion", "choices": choices}
        return body | {"usage": _usage(whole.done)} | _remarks(whole.done)

    async def chunks(self, events: Events, include_usage: bool) -> AsyncIterator[bytes]:
        opening: Json = {"role": "assistant", "content": ""}
        unfinished = self._request.n
        last: Json = {}
        async with aclosing(events):
            yield b"".join(_sse(self._chunk(i, opening)) for i in range(self._request.n))
            try:
                async for event in events:
                    if isinstance(event, Done):
                        yield self._ending(last, event, include_usage)
                        continue
                    unfinished -= isinstance(event, Finished)
                    if unfinished:
                        yield _sse(self._translate(event))
                    else:
                        last = self._translate(event)  # It waits for the warnings.
            except SimonError as error:
                yield _sse(error_body(error))

    def heartbeat(self) -> ServerSentEvent:
        """An empty chunk, since clients that time out don't count a comment as a sign of life."""
        return ServerSentEvent(_encode(self._chunk(0, {})), sep="\n")

    def _ending(self, last: Json, done: Done, include_usage: bool) -> bytes:
        chunks = [last]
        if include_usage:
            chunks.append({**last, "choices": [], "usage": _usage(done)})
        chunks[-1] = chunks[-1] | _remarks(done)
        return b"".join(map(_sse, chunks)) + b"data: [DONE]\n\n"

    def _translate(self, event: Event) -> Json:
        match event:
            case Text():
                logprobs = self._logprobs(event.logprobs)
                return self._chunk(event.choice, {"content": event.text}, logprobs=logprobs)
            case Reasoning():
                return self._chunk(event.choice, {"reasoning_content": event.text})
            case CallStarted():
                call = {"index": event.index, **_call(event.id, event.name, "")}
                return self._chunk(event.choice, {"tool_calls": [call]})
            case CallArguments():
                call = {"index": event.index, "function": {"arguments": event.text}}
                return self._chunk(event.choice, {"tool_calls": [call]})
            case Finished():
                return self._chunk(event.choice, {}, finish_reason=event.reason)
        raise AssertionError(event)

    def _chunk(self, index: int, delta: Json, **more: object) -> Json:
        choice = {"index": index, "delta": delta, "finish_reason": None, **more}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    def _whole_choice(self, index: int, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": "".join(choice.text)}
        if choice.calls:
            calls = [_call(call.id, call.name, "".join(call.arguments)) for call in choice.calls]
            message |= {"content": message["content"] or None, "tool_calls": calls}
        if choice.reasoning:
            message["reasoning_content"] = "".join(choice.reasoning)
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(choice.logprobs),
            "finish_reason": choice.reason,
        }

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json | None:
        if self._request.logprobs is None:
            return None
        content = [
            _logprob(entry) | {"top_logprobs": [_logprob(other) for other in entry.alternatives]}
            for entry in logprobs
        ]
        return {"content": content}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _logprob(entry: Logprob) -> Json:
    text = entry.token.decode(errors="replace")
    # JSON has no -Infinity; OpenAI writes this instead.
    return {"token": text, "logprob": max(-9999.0, entry.logprob), "bytes": list(entry.token)}


def _usage(done: Done) -> Json:
    usage = done.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _remarks(done: Done) -> Json:
    warnings: Json = {"warnings": list(done.warnings)} if done.warnings else {}
    return {"timings": vars(done.timings), **warnings}


def _sse(chunk: Json) -> bytes:
    text = _encode(chunk)
    if not text.isascii():  # Some clients end a line at these too.
        text = text.translate({0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"})
    return f"data: {text}\n\n".encode()
