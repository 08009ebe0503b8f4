"""What a request lets the model call, once its tools, its choice and its history are weighed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from simonlm.chat.sandbox import Sandbox
from simonlm.chat.schemas.enforceable import enforceable_arguments
from simonlm.chat.tools.format import Schemas
from simonlm.chat.tools.past_calls import pair_results, repeats
from simonlm.errors import BadRequest
from simonlm.request import ChatRequest, Tool, ToolChoice

TOOLS_AT_ONCE = 64
"""So few that honest ones stay far within the guard's time."""
LOOP_NOTE = "\n\n(The same call has given this result {} times. Answer now, without a tool.)"


@dataclass(frozen=True)
class AllowedTools:
    callable: Schemas
    """Empty if the reply must be text."""
    required: bool
    parallel: bool
    tempted: bool
    """Whether the prompt shows tools or calls, which the model might copy."""


def resolve_tool_choice(request: ChatRequest, loop_limit: int | None) -> ChatRequest:
    """The request with its history in order, and only the tools that the prompt should list."""
    _check(request.tools, request.tool_choice)
    history, choice = pair_results(request.messages), request.tool_choice
    tools, warnings = request.tools, request.warnings
    if loop_limit and choice.mode == "auto" and (count := repeats(history)) >= loop_limit:
        choice = ToolChoice("none")
        history[-1] = replace(history[-1], content=history[-1].content + LOOP_NOTE.format(count))
        warnings += (f"the same call gave the same result {count} times, so no tool was offered",)
    # Once a conversation has used its tools, leaving them out would cost it its cached prefix.
    if choice.mode == "none" and not any(message.calls for message in history):
        tools = ()
    return replace(
        request, messages=tuple(history), tools=tools, tool_choice=choice, warnings=warnings
    )


def allowed_tools(request: ChatRequest, sandbox: Sandbox) -> AllowedTools:
    choice = request.tool_choice
    allowed = [
        (index, tool)
        for index, tool in enumerate(request.tools)
        if choice.mode != "none" and tool.name in (choice.names or [tool.name])
    ]
    schemas: Schemas = {}
    for at in range(0, len(allowed), TOOLS_AT_ONCE):
        schemas = {**schemas, **sandbox(_enforceable, allowed[at : at + TOOLS_AT_ONCE])}
    tempted = bool(request.tools) or any(message.calls for message in request.messages)
    return AllowedTools(schemas, choice.mode == "required", choice.parallel, tempted)


def _enforceable(tools: Sequence[tuple[int, Tool]]) -> Schemas:
    return {t.name: enforceable_arguments(t.parameters, f"tools[{index}]") for index, t in tools}


def _check(tools: Sequence[Tool], choice: ToolChoice) -> None:
    names: set[str] = set()
    for tool in tools:
        if tool.name in names:
            raise BadRequest(f"two `tools` are named {tool.name!r}; rename one", "tools")
        if not 0 < len(tool.name) <= 256 or not all(c.isalnum() or c in "_-.:/" for c in tool.name):
            raise BadRequest(
                f"{tool.name!r:.100} in `tools` is no valid name; use letters, digits and _-.:/",
                "tools",
            )
        names.add(tool.name)
    for name in set(choice.names) - names:
        raise BadRequest(
            f"`tool_choice` names {name!r:.100}, which is not in `tools`; add it", "tool_choice"
        )
    if choice.mode == "required" and not tools:
        raise BadRequest("`tool_choice` asks for a call, but there are no `tools`", "tool_choice")
