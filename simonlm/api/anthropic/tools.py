"""The tools of a request, as its history has loaded, added and removed them.

One that comes later is described where it came, and not in the list, so the prefix stays cached.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from pydantic import ValidationError

from simonlm.api.anthropic.client_tools import definition_of
from simonlm.api.content import Part
from simonlm.api.openai.chat_messages import WireMessage
from simonlm.api.openai.chat_tools import WireTool, to_tools
from simonlm.errors import BadRequest
from simonlm.request import Tool

CHANGES = ("tool_reference", "tool_addition", "tool_removal")
MOST_WARNINGS = 16


class AnthropicTool(WireTool):
    defer_loading: bool = False


def offered(
    given: Sequence[AnthropicTool], messages: Sequence[WireMessage], forced: str
) -> tuple[tuple[Tool, ...], tuple[str, ...]]:
    """The tools and any warnings. The blocks that change them become text, in place."""
    tools, warnings = _functions(given)
    # Only Anthropic's cloud could run its own tool search, so then all are shown at once.
    hosted_search = any(tool.type.startswith("tool_search") for tool in given)
    deferred = {tool.name for tool in given if tool.defer_loading and not hosted_search}
    known = {tool.name: tool for tool in tools}
    later: dict[str, Tool] = {}
    removed: set[str] = set()
    blocks = [block for message in messages for block in message.content]
    for part in (p for block in blocks for p in (block, *block.content) if p.type in CHANGES):
        defined, more = _functions(_definitions(part))
        known |= {tool.name: tool for tool in defined}
        warnings = tuple(dict.fromkeys([*warnings, *more]))[:MOST_WARNINGS]
        name = defined[0].name if defined else str(part.tool.get("name", part.name))
        if part.type != "tool_removal" and name in known:
            removed.discard(name)
            described_already = later.get(name) is known[name]
            later[name] = known[name]
            part.text = f"You may call {name}." if described_already else _describe(known[name])
        else:
            removed.add(name)
            part.text = f"The tool {name} is not available."
        part.type = "text"
    hidden = deferred - ({forced} - later.keys())
    listed = [tool for tool in tools if tool.name not in hidden]
    names = {tool.name for tool in listed}
    unlisted = [replace(tool, listed=False) for name, tool in later.items() if name not in names]
    current = (later.get(tool.name, tool) if tool.listed else tool for tool in listed + unlisted)
    return tuple(tool for tool in current if tool.name not in removed), warnings


def _functions(given: Sequence[AnthropicTool]) -> tuple[tuple[Tool, ...], tuple[str, ...]]:
    return to_tools([_as_function(tool) for tool in given])


def _as_function(tool: AnthropicTool) -> AnthropicTool:
    if definition := definition_of(tool.type):
        description, schema = definition
        tool = tool.model_copy(update={"description": description, "parameters": schema})
    elif tool.type != "custom":
        return tool
    return tool.model_copy(update={"type": "function"})


def _definitions(part: Part) -> list[AnthropicTool]:
    try:
        return (
            [AnthropicTool.model_validate(part.tool["definition"])]
            if "definition" in part.tool
            else []
        )
    except ValidationError:
        raise BadRequest(
            "a `tool_addition` holds no tool; correct its `definition`", "messages"
        ) from None


def _describe(tool: Tool) -> str:
    about = {"name": tool.name, "description": tool.description, "parameters": tool.parameters.body}
    return f"You may now call this tool: {json.dumps(about, ensure_ascii=False)}"
