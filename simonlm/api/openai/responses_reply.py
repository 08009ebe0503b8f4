"""Events as a `response`, or as its stream, in the order that the SDK needs."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

from simonlm.api.encoding import Later, sse, to_json
from simonlm.api.openai.chat_reply import logprob_entries
from simonlm.api.openai.chat_tools import custom_input
from simonlm.api.openai.errors import error_detail
from simonlm.api.openai.responses_items import Item, flat_name, new_id
from simonlm.api.openai.responses_request import ResponsesBody
from simonlm.api.replies import Whole, citations, remarks
from simonlm.errors import BodyTooLarge, SimonError
from simonlm.events import (
    CallArguments,
    CallStarted,
    Done,
    Event,
    Finished,
    Reasoning,
    Source,
    Started,
    Text,
    Waiting,
)
from simonlm.request import Json

# For each type of part: the list in its item that holds it, and its two families of events.
PARTS = {
    "output_text": ("content", "content_part", "output_text"),
    "reasoning_text": ("content", "content_part", "reasoning_text"),
    "summary_text": ("summary", "reasoning_summary_part", "reasoning_summary_text"),
}
MOST_ECHOED_BYTES = 2**23
"""Every heartbeat repeats the echoed fields, and is encoded on the event loop."""
INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponseReply:
    slow_ending = True

    def __init__(
        self,
        body: ResponsesBody,
        on_done: Callable[[Json], None],
        history: Sequence[Item] = (),
        search_query: str | None = None,
    ) -> None:
        """`search_query` is for a request whose `web_search` tool runs."""
        self._on_done, self._search_query = on_done, search_query
        self._streams = True
        self._tools = {
            flat_name(space, tool.name): (space, tool) for space, tool in body.flat_tools(history)
        }
        # Clients that ask for a summary show nothing else of the thoughts.
        self._thoughts = "reasoning_text" if body.reasoning.summary == "none" else "summary_text"
        self._response = _echo(body)
        if len(to_json(self._response)) > MOST_ECHOED_BYTES:
            raise BodyTooLarge(
                f"`instructions`, `tools`, `text` and `metadata` are over {MOST_ECHOED_BYTES:,} "
                "bytes together; send less"
            )
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._calls: list[int] = []
        self._part: Json = {}
        self._sources: Sequence[Source] = ()
        self._incomplete = ""
        """Why the reply was cut short, if it was."""

    def whole(self, whole: Whole) -> Json:
        self._streams = False
        for event in whole.events:
            self.chunk(event)
        return self._response

    def opening(self, first: Waiting | Started) -> bytes:
        self._note(first)
        return (
            self._event("created", response=self._response) + self.heartbeat() + self.chunk(first)
        )

    def chunk(self, event: Event) -> bytes:
        match event:
            case Started():
                self._note(event)
                if self._search_query is not None:
                    return self._open(_search_call(self._search_query, event.sources))
            case Reasoning():
                return self._write(self._thoughts, event.text)
            case Text():
                return self._write("output_text", event.text, logprob_entries(event.logprobs))
            case CallStarted():
                self._calls.append(len(self._output))
                return self._open(self._call(event))
            case CallArguments():
                item = self._output[at := self._calls[event.index]]
                item[_arguments_key(item)] += event.text
                if item["type"] == "function_call":
                    return self._event("function_call_arguments.delta", at, delta=event.text)
            case Finished():
                self._incomplete = INCOMPLETE.get(event.reason, "")
                return self._close()
            case Done():
                return self._finish(event)
        return b""

    def failure(self, error: SimonError) -> bytes:
        """Codex reads the first event, and the SDK raises on the second."""
        detail = error_detail(error)
        failed = self._response | {"status": "failed", "output": self._output, "error": detail}
        first = self._event("failed", response=failed)
        more = {"type": "error", "error": detail, "sequence_number": next(self._numbers)}
        return first + sse(detail | more, "error")

    def heartbeat(self) -> bytes:
        return self._event("in_progress", response=self._response)

    def _note(self, first: Waiting | Started) -> None:
        self._response["model"] = first.model
        self._sources = first.sources if isinstance(first, Started) else ()

    def _write(self, kind: str, text: str, logprobs: list[Later] | None = None) -> bytes:
        holder, parts, texts = PARTS[kind]
        place, chunks = {f"{holder}_index": 0}, b""
        if self._part.get("type") != kind:
            item = _message() if kind == "output_text" else _reasoning()
            chunks = self._open(item)
            self._part = {"type": kind, "text": ""}
            self._part |= {} if logprobs is None else {"annotations": [], "logprobs": []}
            item[holder] = [self._part]
            chunks += self._event(f"{parts}.added", -1, **place, part=self._part)
        self._part["text"] += text
        more = {} if logprobs is None else {"logprobs": logprobs}
        self._part.get("logprobs", []).extend(logprobs or ())
        return chunks + self._event(f"{texts}.delta", -1, **place, delta=text, **more)

    def _call(self, event: CallStarted) -> Json:
        namespace, tool = self._tools.get(event.name, ("", None))
        kind = "custom_tool_call" if tool and tool.type == "custom" else "function_call"
        item = {
            "type": kind,
            "id": new_id("fc"),
            "call_id": event.id,
            "name": tool.name if tool else event.name,
        }
        return item | {_arguments_key(item): ""} | ({"namespace": namespace} if namespace else {})

    def _open(self, item: Json) -> bytes:
        closed = self._close()
        item["status"] = "in_progress"
        self._output.append(item)
        return closed + self._event(
            "output_item.added", output_index=len(self._output) - 1, item=item
        )

    def _close(self) -> bytes:
        if not self._output:
            return b""
        item, part, self._part = self._output[-1], self._part, {}
        item["status"] = "incomplete" if self._incomplete else "completed"
        if part:
            chunks = self._close_part(part)
        elif item["type"] == "function_call":
            said = {"name": item["name"], "arguments": item["arguments"]}
            chunks = self._event("function_call_arguments.done", -1, **said)
        elif item["type"] == "web_search_call":
            item["status"] = "completed" if self._sources else "failed"
            chunks = self._event("web_search_call.completed", -1)
        else:
            item["input"] = custom_input(item["input"])
            chunks = self._event("custom_tool_call_input.delta", -1, delta=item["input"])
            chunks += self._event("custom_tool_call_input.done", -1, input=item["input"])
        return chunks + self._event(
            "output_item.done", output_index=len(self._output) - 1, item=item
        )

    def _close_part(self, part: Json) -> bytes:
        holder, parts, texts = PARTS[part["type"]]
        place, more = {f"{holder}_index": 0}, {}
        if part["type"] == "output_text":
            cited = citations(self._sources, len(part["text"]))
            part["annotations"] = [{"type": "url_citation", **citation} for citation in cited]
            more = {"logprobs": part["logprobs"]}
        done = self._event(f"{texts}.done", -1, **place, text=part["text"], **more)
        return done + self._event(f"{parts}.done", -1, **place, part=part)

    def _finish(self, done: Done) -> bytes:
        status = "incomplete" if self._incomplete else "completed"
        self._response |= {"status": status, "output": self._output, "usage": _usage(done)}
        if self._incomplete:
            self._response["incomplete_details"] = {"reason": self._incomplete}
        self._response |= remarks(done)
        self._on_done(self._response)
        return self._event(status, response=self._response)

    def _event(self, name: str, item_at: int | None = None, /, **fields: Any) -> bytes:
        if not self._streams:
            return b""
        if item_at is not None:
            item_at %= len(self._output)
            fields |= {"item_id": self._output[item_at]["id"], "output_index": item_at}
        kind = f"response.{name}"
        return sse({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _echo(body: ResponsesBody) -> Json:
    same = {"metadata", "parallel_tool_calls", "previous_response_id", "store", "max_output_tokens"}
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "output": [],
        **dict.fromkeys(["error", "incomplete_details", "usage"]),
        **body.model_dump(include={*same, "temperature", "top_p"}),
        "instructions": body.instructions or None,
        "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools],
        "tool_choice": body.tool_choice.to_choice(True).mode,
        "text": body.text.model_dump(exclude_unset=True, by_alias=True),
    }


def _message() -> Json:
    return {"type": "message", "id": new_id("msg"), "role": "assistant", "content": []}


def _reasoning() -> Json:
    return {"type": "reasoning", "id": new_id("rs"), "summary": [], "content": []}


def _search_call(query: str, sources: Sequence[Source]) -> Json:
    urls = [{"type": "url", "url": source.url} for source in sources]
    action = {"type": "search", "query": query, "queries": [query], "sources": urls}
    return {"type": "web_search_call", "id": new_id("ws"), "action": action}


def _arguments_key(call: Json) -> str:
    return "arguments" if call["type"] == "function_call" else "input"


def _usage(done: Done) -> Json:
    usage = done.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
