"""The tools that this server runs: how a request names each, and how each dialect shows it.

A new kind is a `ToolKind` in `KINDS`, and a stage of `Service` that reads the request's
`hosted_tools` and yields `ToolStarted` and `ToolFinished`.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic import AliasChoices, Field

from simonlm.events import Event, ToolEvent, ToolStarted
from simonlm.request import ChatRequest, HostedTool, Json, Message, ToolChoice
from simonlm.wire import Wire

SEARCH = "web_search"
SEARCH_NOT_RUN = (
    f"the hosted tool `{SEARCH}` was left out: it runs only as the sole tool or the "
    "`tool_choice`, with web access, on a server that allows searching"
)
# The types of Anthropic's blocks and Responses' items that the kinds write, for OpenAPI.
BlockType = Literal["server_tool_use", "web_search_tool_result"]
ItemType = Literal["web_search_call"]


class ToolOptions(Wire):
    """An entry of `tools`, with the fields that become a `HostedTool`'s options."""

    type: str = "function"
    external_web_access: bool = Field(True, description="False disables a `web_search` tool.")
    search_options: Any = Field(
        None,
        validation_alias=AliasChoices(
            "filters", "allowed_domains", "blocked_domains", "user_location"
        ),
        exclude=True,
    )


class ShownItem(NamedTuple):
    fields: Json
    status: Literal["completed", "failed"]
    closing_event: str = ""
    """The X of the `response.X` event that precedes `response.output_item.done`, if any does."""


class ToolKind(ABC):
    """Whatever the kind, each dialect cites a `ToolFinished`'s sources where it can."""

    item_types: tuple[ItemType, ...]

    @abstractmethod
    def anthropic_blocks(self, event: ToolEvent) -> list[Json]:
        """A `*_tool_use` or `*_tool_result` block. content.py reads these back from a history."""

    @abstractmethod
    def responses_items(self, event: ToolEvent) -> list[ShownItem]: ...

    def responses_history(self, item: Json) -> list[Message]:
        """What the model reads of one of `item_types`, when a later request sends it back."""
        return []

    def extension_entries(self, event: ToolEvent) -> list[Json]:
        """For our own `hosted_tools` field, since Chat and Ollama have no form for such a call."""
        return []


class Search(ToolKind):
    """Its results last for one turn, and Chat shows them only as citations."""

    item_types = ("web_search_call",)

    def anthropic_blocks(self, event: ToolEvent) -> list[Json]:
        if isinstance(event, ToolStarted):
            use_id = f"srvtoolu_{event.id}"
            return [{"type": "server_tool_use", "id": use_id, "name": SEARCH, "input": event.input}]
        results = [
            {"type": "web_search_result", "title": s.title, "url": s.url, "encrypted_content": ""}
            for s in event.sources
        ]
        error = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
        block = {"type": "web_search_tool_result", "tool_use_id": f"srvtoolu_{event.call.id}"}
        return [{**block, "content": error if event.error else results}]

    def responses_items(self, event: ToolEvent) -> list[ShownItem]:
        if isinstance(event, ToolStarted):
            return []
        query = event.call.input["query"]
        urls = [{"type": "url", "url": source.url} for source in event.sources]
        action = {"type": "search", "query": query, "queries": [query], "sources": urls}
        item = {"type": "web_search_call", "id": f"ws_{secrets.token_hex(16)}", "action": action}
        status: Literal["completed", "failed"] = "failed" if event.error else "completed"
        return [ShownItem(item, status, "web_search_call.completed")]


KINDS: dict[str, ToolKind] = {SEARCH: Search()}
"""A request names a kind by a `type` that starts with its key, such as `web_search_20250305`."""


def kind_of(tool_type: str) -> str:
    """The key in `KINDS` that a tool's `type` names, or else ""."""
    return next((kind for kind in KINDS if tool_type.startswith(kind)), "")


def to_hosted(tools: Iterable[ToolOptions]) -> tuple[HostedTool, ...]:
    return tuple(
        HostedTool(kind, {name: getattr(tool, name) for name in ToolOptions.model_fields})
        for tool in tools
        if (kind := kind_of(tool.type))
    )


def listed_kind(event: ToolEvent, listed: Sequence[HostedTool]) -> ToolKind | None:
    """None if the request didn't list the event's tool, as with `"web_search": true`."""
    return KINDS[event.kind] if any(tool.kind == event.kind for tool in listed) else None


def kind_of_item(item_type: str) -> ToolKind | None:
    return next((kind for kind in KINDS.values() if item_type in kind.item_types), None)


def extension(events: Iterable[Event]) -> Any:
    """The field that a reply or a chunk of Chat or Ollama gains from `events`, if any."""
    tool_events = (event for event in events if isinstance(event, ToolEvent))
    entries = [entry for e in tool_events for entry in KINDS[e.kind].extension_entries(e)]
    return {"hosted_tools": entries} if entries else {}


def with_hosted_tools(
    request: ChatRequest, tools: Sequence[ToolOptions], may_search: bool
) -> ChatRequest:
    return _with_search(replace(request, hosted_tools=to_hosted(tools)), may_search)


def _with_search(request: ChatRequest, may_search: bool) -> ChatRequest:
    """Run our own search in place of a hosted `web_search` tool, if forced or the only tool.

    We search before the model runs, so the model can't decide. Coding agents offer `web_search`
    among other tools in every request, and the user's text must not be searched for each time.
    """
    search = next((tool for tool in request.hosted_tools if tool.kind == SEARCH), None)
    if not search:
        return request
    choice = request.tool_choice
    name_is_taken = any(tool.name == SEARCH for tool in request.tools)
    forced = choice.names == (SEARCH,) and not name_is_taken
    is_alone = not request.tools and all(tool.kind == SEARCH for tool in request.hosted_tools)
    requested = forced or (is_alone and choice.mode != "none")
    if forced or is_alone:  # The search itself satisfies `tool_choice`.
        request = replace(request, tool_choice=ToolChoice(parallel=choice.parallel))
    if not (requested and may_search and search.options["external_web_access"]):
        return replace(request, warnings=(*request.warnings, SEARCH_NOT_RUN))
    warnings = request.warnings
    if search.options["search_options"]:
        warnings += ("the search takes no domains or location, so they had no effect",)
    is_auto = request.web_search == "auto" and not forced
    return replace(request, web_search="auto" if is_auto else True, warnings=warnings)
