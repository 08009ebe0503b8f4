"""Validates `tools` and `tool_choice`, and works out which tools the model may call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from simonlm.chat.sandbox import Sandbox
from simonlm.chat.schemas.enforceable import enforceable_arguments
from simonlm.chat.tools.format import Schemas
from simonlm.chat.tools.past_calls import count_repeated_calls, pair_results
from simonlm.errors import BadRequest
from simonlm.request import ChatRequest, Json, Tool, ToolChoice, Typed

TOOLS_PER_SANDBOX_CALL = 64
"""A batch of this many ordinary tools compiles well within the sandbox's time limit."""
LOOP_NOTE = "\n\n(The same call has given this result {} times. Answer now, without a tool.)"


@dataclass(frozen=True)
class AllowedTools:
    callable: Schemas
    """The schemas of the tools that the model may call. Empty if the reply must be text."""
    required: bool
    parallel: bool
    in_prompt: bool
    """Whether the prompt shows tools or calls, which the model might copy."""


def resolve_tool_choice(request: ChatRequest, loop_limit: int | None) -> ChatRequest:
    """Pair calls with results, forbid calls if the model is looping, and drop unneeded tools."""
    _validate(request.tools, request.tool_choice)
    history, choice = pair_results(request.messages), request.tool_choice
    tools, warnings = request.tools, request.warnings
    count = count_repeated_calls(history) if loop_limit and choice.mode == "auto" else 0
    if loop_limit and count >= loop_limit:
        choice = ToolChoice("none")
        noted = (*history[-1].content, Typed(LOOP_NOTE.format(count)))
        history[-1] = replace(history[-1], content=noted)
        warnings += (f"the same call gave the same result {count} times, so no tool was offered",)
    # Once a conversation has called a tool, dropping the tools would miss the prefix cache.
    if choice.mode == "none" and not any(message.calls for message in history):
        tools = ()
    return replace(
        request, prompt=tuple(history), tools=tools, tool_choice=choice, warnings=warnings
    )


def allowed_tools(request: ChatRequest, sandbox: Sandbox) -> AllowedTools:
    choice = request.tool_choice
    allowed = [
        (index, tool)
        for index, tool in enumerate(request.tools)
        if choice.mode != "none" and tool.name in (choice.names or [tool.name])
    ]
    schemas: dict[str, Json] = {}
    for at in range(0, len(allowed), TOOLS_PER_SANDBOX_CALL):
        schemas.update(sandbox(_enforceable, allowed[at : at + TOOLS_PER_SANDBOX_CALL]))
    in_prompt = bool(request.tools) or any(message.calls for message in request.messages)
    return AllowedTools(schemas, choice.mode == "required", choice.parallel, in_prompt)


def _enforceable(tools: Sequence[tuple[int, Tool]]) -> Schemas:
    return {t.name: enforceable_arguments(t.parameters, f"tools[{index}]") for index, t in tools}


def _validate(tools: Sequence[Tool], choice: ToolChoice) -> None:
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
    if unknown := set(choice.names) - names:
        message = f"`tool_choice` names {min(unknown)!r:.100}, which is not in `tools`; add it"
        raise BadRequest(message, "tool_choice")
    if choice.mode == "required" and not tools:
        raise BadRequest("`tool_choice` asks for a call, but there are no `tools`", "tool_choice")
