"""The `tools`, `tool_choice` and `response_format` of a chat request."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from simonlm.errors import BadRequest
from simonlm.request import Json, Schema, Tool, ToolChoice
from simonlm.wire import Wire

SchemaBody = Annotated[Json, BeforeValidator(lambda schema: {} if schema is True else schema)]


class WireTool(Wire):
    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: SchemaBody = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False
    function: Json = Field({}, description="Where chat completions put the four above.")
    input_examples: list[Json] = Field([])
    format: Json = Field({}, description="Of a `custom` tool.")

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, given: Any) -> Any:
        """Agents that speak several APIs also send the flat form of the others."""
        if isinstance(given, dict) and isinstance(function := given.get("function"), dict):
            return given | {key: value for key, value in function.items() if value is not None}
        return given


class Allowed(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: list[WireTool] = Field(min_length=1)


class WireChoice(Wire):
    type: Literal[
        "auto", "none", "required", "any", "function", "custom", "tool", "allowed_tools"
    ] = "function"
    function: WireTool = WireTool()
    name: str = ""
    allowed_tools: Allowed | None = None

    def to_choice(self, parallel: bool) -> ToolChoice:
        match self.type, self.allowed_tools:
            case "auto" | "none" as mode, _:
                return ToolChoice(mode, (), parallel)
            case "required" | "any", _:
                return ToolChoice("required", (), parallel)
            case "allowed_tools", Allowed() as allowed:
                return ToolChoice(allowed.mode, tuple(t.name for t in allowed.tools), parallel)
        return ToolChoice("required", (self.function.name or self.name,), parallel=False)


def _from_word(given: Any) -> Any:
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
    for index, tool in enumerate(given):
        if tool.type == "function":
            body = tool.parameters or {"type": "object", "properties": {}}
            examples = "".join(f"\nFor example: {json.dumps(e)}" for e in tool.input_examples)
            tools.append(Tool(tool.name, tool.description + examples, Schema(body, tool.strict)))
        elif tool.type == "custom":
            param = f"tools[{index}]"
            raise BadRequest(f"`{param}` is a custom tool; make it a function", param)
        else:
            warnings.append(f"the hosted tool {tool.type!r:.50} can't run here and was left out")
    return tuple(tools), tuple(warnings)
