"""The `tools`, `tool_choice` and `response_format` of a chat request."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator
from pydantic_core import from_json

from simonlm.errors import BadRequest
from simonlm.request import Json, Schema, Tool, ToolChoice
from simonlm.wire import Many, Wire

SEARCH = "web_search"
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def _as_object(schema: Any) -> Any:
    """`true` is the schema that allows anything, and PHP writes an empty object as `[]`."""
    return {} if schema is True or schema == [] else schema


SchemaBody = Annotated[Json, BeforeValidator(_as_object)]


class WireTool(Wire):
    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: SchemaBody = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False
    function: Json = Field({}, description="Where chat completions put the four above.")
    custom: Json = Field({}, description="Where they put a `custom` tool's fields.")
    input_examples: Many[Json] = Field([])
    format: Json = Field({}, description="Of a `custom` tool.")
    external_web_access: bool = Field(True, description="Of a `web_search` tool.")
    search_options: Any = Field(
        None,
        validation_alias=AliasChoices(
            "filters", "allowed_domains", "blocked_domains", "user_location"
        ),
        exclude=True,
    )

    @property
    def is_search(self) -> bool:
        return self.type.startswith(SEARCH)

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, given: Any) -> Any:
        """Agents that speak several APIs also send the flat form of the others."""
        inner = given.get("function") or given.get("custom") if isinstance(given, dict) else None
        if isinstance(inner, dict):
            return given | {key: value for key, value in inner.items() if value is not None}
        return given


class Allowed(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[WireTool] = Field(min_length=1)

    def to_choice(self, parallel: bool) -> ToolChoice:
        """Hosted tools have no name, and the model can't call them."""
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


def _from_word(given: Any) -> Any:
    if isinstance(given, dict) and str(given.get("type")).startswith(SEARCH):
        return {"name": SEARCH}
    if isinstance(given, dict):  # In Responses, the allowed tools stand beside the type.
        return {"allowed_tools": given, **given} if "tools" in given else given
    if given not in ("auto", "none", "required", "any"):
        raise ValueError('use "auto", "none", "required" or an object that names a function')
    return {"type": given}


Choice = Annotated[
    WireChoice,
    BeforeValidator(
        _from_word, json_schema_input_type=Literal["auto", "none", "required"] | WireChoice
    ),
]


class NamedSchema(Wire):
    name: str = ""
    description: str = ""
    body: SchemaBody | None = Field(None, alias="schema")
    strict: bool = False


class ResponseFormat(NamedSchema):
    """llama-server takes a `schema` beside `type` too."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def to_schema(self) -> Schema | None:
        named = self.json_schema or self
        if self.type == "text":
            return None
        if named.body is not None:
            about = {"description": named.description} if named.description else {}
            return Schema(about | named.body, named.strict or self.strict)
        if self.type == "json_object":
            return Schema({"type": "object"})
        param = "response_format.json_schema.schema"
        raise BadRequest(f"`{param}` is missing; put the schema there", param)


def to_tools(given: Sequence[WireTool]) -> tuple[tuple[Tool, ...], tuple[str, ...]]:
    """The tools, and warnings for those that only a vendor's cloud could run."""
    tools, warnings = [], []
    for tool in given:
        if tool.type == "function":
            body = tool.parameters or {"type": "object", "properties": {}}
            examples = "".join(f"\nFor example: {json.dumps(e)}" for e in tool.input_examples)
            tools.append(Tool(tool.name, tool.description + examples, Schema(body, tool.strict)))
        elif tool.type == "custom":  # It takes free text, so it becomes a function of one string.
            description = tool.description
            if grammar := _grammar_of(tool):
                description += f"\nThe input's grammar:\n{grammar}"
                warnings.append(f"the grammar of {tool.name:.100} is shown but not enforced")
            tools.append(Tool(tool.name, description, Schema(FREE_TEXT)))
        elif not tool.is_search:
            warnings.append(f"the hosted tool {tool.type!r:.50} can't run here and was left out")
    return tuple(tools), tuple(dict.fromkeys(warnings))


def custom_input(arguments: str) -> str:
    """A custom tool's text, from the arguments that the model wrote, as far as they go."""
    try:
        return str(from_json(arguments, allow_partial="trailing-strings")["input"])
    except (ValueError, LookupError, TypeError):
        return ""


def _grammar_of(tool: WireTool) -> object:
    nested = tool.format.get("grammar")  # Chat completions have one level more than Responses.
    return (nested if isinstance(nested, dict) else tool.format).get("definition")
