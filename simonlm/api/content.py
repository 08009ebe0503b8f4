"""A message's content, in every shape that clients send it, as parts that hold text."""

import base64
import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import AliasChoices, BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema

from simonlm.errors import BadRequest
from simonlm.request import Json, Message
from simonlm.userfiles import decode
from simonlm.wire import Many, Wire, parse_json

ARGUMENT_DEPTH = 200
TEXTS = ("text", "input_text", "output_text", "refusal")
TEXT_KEYS = {"type", "text", "refusal", "id", "index", "_meta", "attached"}
TEXT_KEYS |= {"cache_control", "citations", "annotations", "logprobs", "prompt_cache_breakpoint"}
# What Anthropic's and Gemini's SDKs, LangChain and the AI SDK add to a text part.
TEXT_KEYS |= {"parsed_output", "thought", "extras", "providerOptions", "providerMetadata"}
SEARCH_RESULT_KEYS = {"type", "source", "title", "content", "citations", "cache_control"}
# Gemini's and Bedrock's parts have no `type`, and some clients leave OpenAI's out.
MEDIA_KEYS = ("inline_data", "inlineData", "image", "video", "image_url", "input_audio")
# Each type of block that a tool's result may hold, with the keys of which a real one has one.
RESULT_BLOCKS = {
    "image": {"source", "data", "base64", "url", "image"},
    "image-data": {"data"},
    "image_url": {"image_url"},
    "input_image": {"image_url", "file_id"},
    "audio": {"data", "base64"},
    "input_audio": {"input_audio"},
    "audio_url": {"audio_url"},
    "video": {"data", "base64"},
    "video_url": {"video_url"},
    "media": {"data"},
    "computer_screenshot": {"image_url", "file_id"},
    "document": {"source"},
    "file": {"file", "base64", "source_type"},
    "file-data": {"data"},
    "input_file": {"file_data", "file_id", "file_url"},
    "resource": {"resource"},
    "tool_result": {"content", "tool_use_id"},
    "tool_reference": {"tool_name", "name"},
    "tool_addition": {"tool"},
    "tool_removal": {"tool"},
}
TEXT_MEDIA = ("text/", "application/json", "application/xml", "application/yaml")
UNREAD = "(an image or a file, which this model can't read)"


def _as_parts(content: Any) -> Any:
    parts = content if isinstance(content, list) else [content]
    return [_as_part(part) for part in parts if part is not None]


def _as_result(content: Any) -> Any:
    """A tool returns blocks or any JSON at all. Its own data reaches the model whole."""
    parts = content if isinstance(content, list) else [content]
    if content is None or all(isinstance(part, str) or part is None for part in parts):
        return _as_parts(content)
    blocks = [_as_result_block(part) for part in parts]
    if not any(blocks):
        return [{"text": _json_text(content)}]
    return [
        block or {"text": part if isinstance(part, str) else _json_text(part)}
        for part, block in zip(parts, blocks, strict=True)
        if part is not None
    ]


def _as_result_block(value: Any) -> Any:
    """None for a tool's own data, which may have the `type` of a block without being one."""
    try:
        return _as_part(value) if _is_block(value) else None
    except ValueError:
        return None


def _is_block(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    given = _given_keys(value)
    kind = value.get("type") or "text"
    if kind in TEXTS:
        own_keys = given <= TEXT_KEYS and ("type" in given or given <= {"text", "cache_control"})
        return own_keys and isinstance(value.get("text", value.get("refusal")), str)
    if kind == "search_result":
        return "content" in given and given <= SEARCH_RESULT_KEYS
    return isinstance(kind, str) and bool(given & RESULT_BLOCKS.get(kind, set()))


def _given_keys(block: Json) -> set[str]:
    return {key for key, value in block.items() if value is not None}


def _as_part(part: Any) -> Any:
    if isinstance(part, str):
        return {"text": part}
    if not isinstance(part, dict):
        return part
    try:
        text = _block_text(part)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"a {part.get('type')!r:.50} block is incomplete; correct it") from error
    return part if text is None else {"text": text, "attached": True}


def _block_text(block: Json) -> str | None:
    """The text of a block that isn't a text part but holds only text, and None for any other."""
    match block.get("type"):
        case None if any(isinstance(block.get(key), dict) for key in MEDIA_KEYS):
            return None
        case None if _given_keys(block) - TEXT_KEYS:
            return _json_text(block)
        case "document":
            about = [block.get("title"), block.get("context")]
            return _titled(about, _document_text(block["source"]))
        case "search_result":
            about = [block.get("title"), block.get("source")]
            return _titled(about, _document_text({"type": "content", **block}))
        case "file" | "input_file":
            file = block.get("file") or block
            return _titled([file.get("filename")], _data_url_text(file.get("file_data") or ""))
        case "resource":  # The Model Context Protocol's
            return _titled([block["resource"].get("uri")], block["resource"].get("text"))
        case "server_tool_use" | "mcp_tool_use":
            return f"(Used {block['name']} with {_json_text(block.get('input', {}))})"
        case str(kind) if kind.endswith("_tool_result"):
            return f"(The result: {_json_text(_readable(block.get('content')))})"
    return None


def _document_text(source: Json) -> str | None:
    if source.get("type") == "text":
        return lines([source["data"]])
    if source.get("type") == "base64" and source.get("media_type", "").startswith(TEXT_MEDIA):
        return decode(base64.b64decode(source["data"]))
    if "content" in source:
        parts = _as_parts(source["content"])
        if all(part.get("type", "text") in TEXTS for part in parts):
            return lines(part["text"] for part in parts)
    return None


def _data_url_text(url: str) -> str | None:
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.removeprefix("data:").startswith(TEXT_MEDIA)):
        return None
    return decode(base64.b64decode(data)) if header.endswith(";base64") else unquote(data)


def _titled(about: list[str | None], text: str | None) -> str | None:
    return None if text is None else lines([*filter(None, about), text])


def _readable(value: Any) -> Any:
    """A vendor's tool result, without the parts that only that vendor can decode."""
    if isinstance(value, list):
        return [_readable(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return UNREAD
    return {k: _readable(v) for k, v in value.items() if not k.startswith("encrypted_")}


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_arguments(given: Any) -> Any:
    """Arguments that a model once got wrong are still part of the story."""
    try:
        value = parse_json(given or "{}", ARGUMENT_DEPTH) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        value = given
    return value if isinstance(value, dict) else {"invalid_arguments": given}


Arguments = Annotated[Json, BeforeValidator(_as_arguments, json_schema_input_type=str | Json)]


class Part(Wire, coerce_numbers_to_str=True):
    """Text, or one of the blocks of Anthropic's API that some agents send here too."""

    type: str = "text"
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal", "thinking"))
    id: str = Field("", validation_alias=AliasChoices("tool_use_id", "id"))
    name: str = Field("", validation_alias=AliasChoices("name", "tool_name"))
    input: Arguments = Field({})
    content: "Result" = Field([])
    is_error: bool = False
    tool: Json = Field({})
    attached: SkipJsonSchema[bool] = False
    """Whether the text comes from a document or a file, and so wasn't typed."""


Parts = Annotated[Many[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])]
Result = Annotated[Many[Part], BeforeValidator(_as_result, json_schema_input_type=Any)]


def as_tool_message(given: Any) -> Any:
    """A message, with its content read as a tool's result if its role says that it is one."""
    if isinstance(given, dict) and given.get("role") in ("tool", "function"):
        return given | {"content": _as_result(given.get("content"))}
    return given


def text_of(parts: list[Part], where: str) -> str:
    return lines(part_text(part, f"{where}[{index}]") for index, part in enumerate(parts))


def result_of(parts: list[Part], where: str) -> str:
    """A tool's image is no 400: it stays in an agent's history, and no one there can remove it."""
    return text_of([Part(text=UNREAD) if p.type not in TEXTS else p for p in parts], where)


def typed_question(user_turns: Sequence[list[Part]]) -> str:
    """What to search for if the last turn has attachments, whose text must stay on this machine.

    It is empty if there are none. A blank, for a turn with nothing else, searches for nothing.
    """
    parts = user_turns[-1] if user_turns else []
    if not any(part.attached for part in parts):
        return ""
    return lines(part.text or "" for part in parts if not part.attached) or " "


def unread(messages: Iterable[Message]) -> tuple[str, ...]:
    found = any(message.role != "user" and UNREAD in message.content for message in messages)
    return ("what isn't text in a tool's result was left out",) if found else ()


def part_text(part: Part, where: str) -> str:
    if part.type not in TEXTS:
        raise BadRequest(
            f"`{where}` is of type {part.type!r:.50} and isn't plain text, which is all that "
            "models here read; send its text, or leave it out",
            where,
        )
    if part.text is None:
        raise BadRequest(f"`{where}` has no `text`; add it", where)
    return part.text


def lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))
