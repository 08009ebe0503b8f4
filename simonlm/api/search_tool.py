"""OpenAI's and Anthropic's hosted `web_search` tools, which our own search stands in for."""

from collections.abc import Sequence
from dataclasses import replace

from simonlm.api.openai.chat_tools import SEARCH, WireTool
from simonlm.request import ChatRequest, ToolChoice

QUERY_CHARACTERS = 500
NOT_RUN = (
    f"the hosted tool `{SEARCH}` was left out: it runs only as the sole tool or the `tool_choice`, "
    "with web access, on a server that allows searching"
)


def with_search_tool(
    request: ChatRequest, tools: Sequence[WireTool], may_search: bool
) -> ChatRequest:
    """We search before the model answers, so the model can't decide whether to.

    A coding agent offers the tool beside its own in every request, and the user's text must not go
    to a search engine each time.
    """
    search_tools = [tool for tool in tools if tool.is_search]
    if not search_tools:
        return request
    choice = request.tool_choice
    chosen = choice.names == (SEARCH,) and all(tool.name != SEARCH for tool in request.tools)
    wanted = chosen or (not request.tools and choice.mode != "none")
    if chosen or not request.tools:  # The search is the call that `tool_choice` may ask for.
        request = replace(request, tool_choice=ToolChoice(parallel=choice.parallel))
    if not (wanted and may_search and search_tools[0].external_web_access):
        return replace(request, warnings=(*request.warnings, NOT_RUN))
    warnings = request.warnings
    if search_tools[0].search_options:
        warnings += ("the search takes no domains or location, so they had no effect",)
    return replace(request, web_search=True, warnings=warnings)


def query_of(request: ChatRequest) -> str:
    """What the reply reports as searched for."""
    said = (message.content for message in reversed(request.messages) if message.role == "user")
    text = request.search_query or next(said, "")
    return " ".join(text[: 100 * QUERY_CHARACTERS].split())[:QUERY_CHARACTERS]
