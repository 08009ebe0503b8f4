"""A request's `tools` and `tool_choice`, and the hosted `web_search` tool."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator
from pydantic_core import from_json

from simonlm.api.fields import SchemaBody
from simonlm.request import ChatRequest, Json, Schema, Tool, ToolChoice
from simonlm.wire import Many, Wire

SEARCH_TOOL = "web_search"
ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
SEARCH_NOT_RUN = (
    f"the hosted tool `{SEARCH_TOOL}` was left out: it runs only as the sole tool or the "
    "`tool_choice`, with web access, on a server that allows searching"
)


class WireTool(Wire):
    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: SchemaBody = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False
    function: Json = Field({}, description="Where chat completions nest the four fields above.")
    custom: Json = Field({}, description="Where chat completions nest a `custom` tool's fields.")
    input_examples: Many[Json] = Field([])
    format: Json = Field({}, description="The input format of a `custom` tool.")
    external_web_access: bool = Field(True, description="False disables a `web_search` tool.")
    search_options: Any = Field(
        None,
        validation_alias=AliasChoices(
            "filters", "allowed_domains", "blocked_domains", "user_location"
        ),
        exclude=True,
    )

    @property
    def is_search(self) -> bool:
        return self.type.startswith(SEARCH_TOOL)

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        """Lift Chat's nested fields, since Responses and Anthropic's API send them flat."""
        inner = given.get("function") or given.get("custom") if isinstance(given, dict) else None
        if isinstance(inner, dict):
            return given | {key: value for key, value in inner.items() if value is not None}
        return given


class Allowed(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[WireTool] = Field(min_length=1)

    def to_choice(self, parallel: bool) -> ToolChoice:
        """Skip vendor-run tools such as `web_search`: they have no name for the model to call."""
        if names := tuple(t.name for t in self.tools if t.name or t.type in ("function", "custom")):
            return ToolChoice(self.mode, names, parallel)
        return ToolChoice("none", (), parallel)


class WireChoice(Wire):
    type: Literal[
        "auto", "none", "required", "any", "function", "custom", "tool", "allowed_tools"
    ] = "function"
    function: WireTool = Field(WireTool(), validation_alias=AliasChoices("function", "custom"))
    name: str = ""
    allowed_tools: Allowed | None = None

    def to_choice(self, parallel: bool) -> ToolChoice:
        match self.type, self.allowed_tools:
            case "auto" | "none" as mode, _:
                return ToolChoice(mode, (), parallel)
            case "required" | "any", _:
                return ToolChoice("required", (), parallel)
            case "allowed_tools", Allowed() as allowed:
                return allowed.to_choice(parallel)
        return ToolChoice("required", (self.function.name or self.name,), parallel=False)


def _as_tool_choice(given: Any) -> Any:
    if isinstance(given, dict) and str(given.get("type")).startswith(SEARCH_TOOL):
        return {"name": SEARCH_TOOL}
    if isinstance(given, dict):  # Responses puts the allowed tools beside `type`, not nested.
        return {"allowed_tools": given, **given} if "tools" in given else given
    if given not in ("auto", "none", "required", "any"):
        raise ValueError('use "auto", "none", "required" or an object that names a function')
    return {"type": given}


AnyToolChoice = Annotated[
    WireChoice,
    BeforeValidator(
        _as_tool_choice, json_schema_input_type=Literal["auto", "none", "required"] | WireChoice
    ),
]


def to_tools(given: Sequence[WireTool]) -> tuple[tuple[Tool, ...], tuple[str, ...]]:
    """The tools, and warnings for those that only a vendor's cloud could run."""
    tools, warnings = [], []
    for tool in given:
        if tool.type == "function":
            body = tool.parameters or {"type": "object", "properties": {}}
            examples = "".join(f"\nFor example: {json.dumps(e)}" for e in tool.input_examples)
            tools.append(Tool(tool.name, tool.description + examples, Schema(body, tool.strict)))
        elif tool.type == "custom":  # A custom tool becomes a function of one string.
            description = tool.description
            if grammar := _grammar_of(tool):
                description += f"\nThe input's grammar:\n{grammar}"
                warnings.append(f"the grammar of {tool.name:.100} is shown but not enforced")
            tools.append(Tool(tool.name, description, Schema(ONE_STRING)))
        elif not tool.is_search:
            warnings.append(f"the hosted tool {tool.type!r:.50} can't run here and was left out")
    return tuple(tools), tuple(dict.fromkeys(warnings))


def custom_input(arguments: str) -> str:
    """The free text for OpenAI's `custom` tool, from the possibly partial `{"input": "..."}`."""
    try:
        return str(from_json(arguments, allow_partial="trailing-strings")["input"])
    except (ValueError, LookupError, TypeError):
        return ""


def _grammar_of(tool: WireTool) -> object:
    nested = tool.format.get("grammar")  # Chat nests the grammar one level deeper than Responses.
    return (nested if isinstance(nested, dict) else tool.format).get("definition")


def with_search_tool(
    request: ChatRequest, tools: Sequence[WireTool], may_search: bool
) -> ChatRequest:
    """Run our own search in place of a hosted `web_search` tool, if forced or the only tool.

    We search before the model runs, so the model can't decide. Coding agents offer `web_search`
    among other tools in every request, and the user's text must not be searched for each time.
    """
    search_tools = [tool for tool in tools if tool.is_search]
    if not search_tools:
        return request
    choice = request.tool_choice
    name_is_taken = any(tool.name == SEARCH_TOOL for tool in request.tools)
    forced = choice.names == (SEARCH_TOOL,) and not name_is_taken
    requested = forced or (not request.tools and choice.mode != "none")
    if forced or not request.tools:  # The search itself satisfies `tool_choice`.
        request = replace(request, tool_choice=ToolChoice(parallel=choice.parallel))
    if not (requested and may_search and search_tools[0].external_web_access):
        return replace(request, warnings=(*request.warnings, SEARCH_NOT_RUN))
    warnings = request.warnings
    if search_tools[0].search_options:
        warnings += ("the search takes no domains or location, so they had no effect",)
    is_auto = request.web_search == "auto" and not forced
    return replace(request, web_search="auto" if is_auto else True, warnings=warnings)
