"""Web search as the dialects ask for it and show it. service/search.py runs it."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from simonlm.api.hosted_tools.kind import ToolKind
from simonlm.errors import BadRequest
from simonlm.events import ToolEvent, ToolStarted
from simonlm.request import ChatRequest, Json, ToolChoice
from simonlm.wire import Wire

SEARCH_NOT_RUN = (
    "the hosted tool `web_search` was left out: it runs only as the sole tool or the "
    "`tool_choice`, and with web access"
)
FILTER_NAMES = AliasChoices("filters", "allowed_domains", "blocked_domains", "user_location")


class SearchOptions(Wire):
    external_web_access: bool = Field(True, description="False disables a `web_search` tool.")
    filters: Any = Field(None, validation_alias=FILTER_NAMES, exclude=True)


class SearchBlock(TypedDict, total=False):
    type: Literal["server_tool_use", "web_search_tool_result"]
    id: str
    name: str
    input: Json
    tool_use_id: str
    content: list[Json] | Json


class SearchItem(TypedDict):
    type: Literal["web_search_call"]
    id: str
    status: Literal["completed", "failed"]
    action: Json


class Search(ToolKind):
    """Its results last for one turn, and Chat shows them only as citations."""

    name, item_types = "web_search", ("web_search_call",)
    options, block_schema, item_schema = SearchOptions, SearchBlock, SearchItem

    def prepare(self, request: ChatRequest) -> ChatRequest:
        """Search only if the tool is forced, or the only one.

        We search before the model runs, so the model can't decide. Coding agents offer `web_search`
        among other tools in every request, and the user's text must not be searched for each time.
        """
        options = next(tool.options for tool in request.hosted_tools if tool.kind == self.name)
        choice = request.tool_choice
        name_is_taken = any(tool.name == self.name for tool in request.tools)
        forced = choice.names == (self.name,) and not name_is_taken
        is_alone = not request.tools and all(t.kind == self.name for t in request.hosted_tools)
        requested = forced or (is_alone and choice.mode != "none")
        if forced or is_alone:  # The search itself satisfies `tool_choice`.
            request = replace(request, tool_choice=ToolChoice(parallel=choice.parallel))
        if not (requested and options["external_web_access"]):
            return replace(request, warnings=(*request.warnings, SEARCH_NOT_RUN))
        warnings = request.warnings
        if options["filters"]:
            warnings += ("the search takes no domains or location, so they had no effect",)
        is_auto = request.web_search == "auto" and not forced
        return replace(request, web_search="auto" if is_auto else True, warnings=warnings)

    def anthropic_block(self, event: ToolEvent) -> Json:
        if isinstance(event, ToolStarted):
            block = {"type": "server_tool_use", "id": f"srvtoolu_{event.id}"}
            return {**block, "name": self.name, "input": event.input}
        results = [
            {"type": "web_search_result", "title": s.title, "url": s.url, "encrypted_content": ""}
            for s in event.sources
        ]
        error = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
        block = {"type": "web_search_tool_result", "tool_use_id": f"srvtoolu_{event.call.id}"}
        return {**block, "content": error if event.error else results}

    def responses_item(self, event: ToolEvent) -> tuple[Json, dict[str, Json]]:
        call = event if isinstance(event, ToolStarted) else event.call
        query = call.input["query"]
        action = {"type": "search", "query": query, "queries": [query]}
        item = {"type": "web_search_call", "id": f"ws_{call.id}", "action": action}
        if isinstance(event, ToolStarted):
            return {**item, "status": "in_progress"}, {}
        action["sources"] = [{"type": "url", "url": source.url} for source in event.sources]
        status = "failed" if event.error else "completed"
        return {**item, "status": status}, {"web_search_call.completed": {}}


def with_search_options(request: ChatRequest, options: Json) -> ChatRequest:
    """Read Chat's `web_search_options`."""
    query = options.get("query") or ""
    if not isinstance(query, str):
        name = "web_search_options.query"
        raise BadRequest(f"`{name}` must be a text; put it in quotes", name)
    warnings = request.warnings
    if unused := ", ".join(key for key, value in options.items() if value and key != "query"):
        warnings += (f"the search takes only a `query`, so {unused:.100} had no effect",)
    return replace(request, web_search=True, search_query=query, warnings=warnings)
