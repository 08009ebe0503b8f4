"""Events as a `message`, or as its stream."""

import secrets
from typing import Any

from pydantic_core import from_json

from simonlm.api.anthropic.errors import error_body
from simonlm.api.encoding import sse
from simonlm.api.replies import Whole, remarks
from simonlm.api.search_tool import query_of
from simonlm.errors import SimonError
from simonlm.events import (
    CallArguments,
    CallStarted,
    Done,
    Event,
    Finished,
    Reasoning,
    Started,
    Text,
    Waiting,
)
from simonlm.request import ChatRequest, Json

REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
SIGNATURE = "simonlm"
"""Clients drop a thinking block that has none."""


class MessageReply:
    slow_ending = False

    def __init__(
        self, request: ChatRequest, shows_thoughts: bool, shows_search: bool = False
    ) -> None:
        """`shows_search` is for a request whose `web_search` tool runs."""
        self._query = query_of(request) if shows_search else None
        self._stops, self._shows_thoughts = request.stop, shows_thoughts
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }
        self._blocks: list[str] = []
        self._calls: list[int] = []
        self._ending: Json = {}
        self._extras: Json = {}

    def whole(self, whole: Whole) -> Json:
        (choice,) = whole.choices
        self._note(whole.started)
        content = self._search_blocks(whole.started)
        if choice.reasoning and self._shows_thoughts:
            thinking = "".join(choice.reasoning)
            content.append({"type": "thinking", "thinking": thinking, "signature": SIGNATURE})
        if choice.text:
            content.append({"type": "text", "text": "".join(choice.text)})
        for call in choice.calls:
            content.append(_tool_use(call.id, call.name, _parsed("".join(call.arguments))))
        ending = self._stop(next(e for e in whole.events if isinstance(e, Finished)))
        filled = {"content": content, "usage": _usage(whole.done)}
        return self._message | filled | ending | self._extras | remarks(whole.done)

    def opening(self, first: Waiting | Started) -> bytes:
        self._note(first)
        count = first.prompt_tokens if isinstance(first, Started) else 0
        usage = {"input_tokens": count, "output_tokens": 0}
        start = _event("message_start", message=self._message | {"usage": usage})
        return start + self.chunk(first)

    def chunk(self, event: Event) -> bytes:
        match event:
            case Started():
                self._note(event)
                return b"".join(map(self._open, self._search_blocks(event)))
            case Reasoning() if self._shows_thoughts:
                opened = self._continue({"type": "thinking", "thinking": "", "signature": ""})
                return opened + self._delta("thinking_delta", thinking=event.text)
            case Text():
                opened = self._continue({"type": "text", "text": ""})
                return opened + self._delta("text_delta", text=event.text)
            case CallStarted():
                self._calls.append(len(self._blocks))
                return self._open(_tool_use(event.id, event.name, {}))
            case CallArguments():
                at = self._calls[event.index]
                return self._delta("input_json_delta", at, partial_json=event.text)
            case Finished():
                self._ending = self._stop(event)
                return self._close()
            case Done():
                more = {"usage": _usage(event), **self._extras, **remarks(event)}
                return _event("message_delta", delta=self._ending, **more) + _event("message_stop")
        return b""

    def failure(self, error: SimonError) -> bytes:
        return sse(error_body(error), "error")

    def heartbeat(self) -> bytes:
        return _event("ping")

    def _note(self, first: Waiting | Started) -> None:
        self._message["model"] = first.model
        if isinstance(first, Started) and first.sources:
            self._extras = {"sources": [vars(source) for source in first.sources]}

    def _search_blocks(self, started: Started) -> list[Json]:
        if self._query is None:
            return []
        use_id = f"srvtoolu_{secrets.token_hex(12)}"
        use = {"id": use_id, "name": "web_search", "input": {"query": self._query}}
        results: object = [
            {"type": "web_search_result", "title": s.title, "url": s.url, "encrypted_content": ""}
            for s in started.sources
        ] or {"type": "web_search_tool_result_error", "error_code": "unavailable"}
        return [
            {"type": "server_tool_use", **use},
            {"type": "web_search_tool_result", "tool_use_id": use_id, "content": results},
        ]

    def _stop(self, finished: Finished) -> Json:
        if finished.reason == "stop" and finished.stop in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": finished.stop}
        return {"stop_reason": REASONS[finished.reason], "stop_sequence": None}

    def _continue(self, block: Json) -> bytes:
        return b"" if self._blocks[-1:] == [block["type"]] else self._open(block)

    def _open(self, block: Json) -> bytes:
        closed = self._close()
        self._blocks.append(block["type"])
        index = len(self._blocks) - 1
        return closed + _event("content_block_start", index=index, content_block=block)

    def _close(self) -> bytes:
        if not self._blocks:
            return b""
        signs = self._blocks[-1] == "thinking"
        signed = self._delta("signature_delta", signature=SIGNATURE) if signs else b""
        return signed + _event("content_block_stop", index=len(self._blocks) - 1)

    def _delta(self, kind: str, index: int | None = None, **fields: str) -> bytes:
        index = len(self._blocks) - 1 if index is None else index
        return _event("content_block_delta", index=index, delta={"type": kind, **fields})


def _event(kind: str, **fields: Any) -> bytes:
    return sse({"type": kind, **fields}, kind)


def _tool_use(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _parsed(arguments: str) -> Json:
    """As far as they go, if `max_tokens` cut them."""
    try:
        value = from_json(arguments, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _usage(done: Done) -> Json:
    """Anthropic counts the cached tokens apart from the rest."""
    usage = done.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
