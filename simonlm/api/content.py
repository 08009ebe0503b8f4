"""Normalise a message's content, in any form that clients send, to parts that hold text.

An image or a file is a part whose text is the marker of its `Attachment`.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, SkipValidation
from pydantic.json_schema import SkipJsonSchema

from simonlm.api.media import to_attachment
from simonlm.attachments import MARKER, PLACEHOLDER, attach, join_text
from simonlm.errors import BadRequest
from simonlm.request import Attachment, Json, Message
from simonlm.wire import Many, Wire, parse_json

MAX_ARGUMENT_DEPTH = 200
MAX_LISTED_IMAGES = 10_000
TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
TEXT_KEYS = {"type", "text", "refusal", "id", "index", "_meta", "attached"}
TEXT_KEYS |= {"cache_control", "citations", "annotations", "logprobs", "prompt_cache_breakpoint"}
# Anthropic's and Gemini's SDKs, LangChain and the AI SDK add these keys to a text part.
TEXT_KEYS |= {"parsed_output", "thought", "extras", "providerOptions", "providerMetadata"}
SEARCH_RESULT_KEYS = {"type", "source", "title", "content", "citations", "cache_control"}
# These keys mark media in a part with no `type`: Gemini's, Bedrock's, and some of OpenAI's.
MEDIA_KEYS = ("inline_data", "inlineData", "image", "video", "image_url", "input_audio")
# The content block types that a tool result may hold, with keys that identify each. An object with
# such a `type` but none of its keys, like {"type": "file", "path": ...}, is the tool's own JSON.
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


def _as_parts(content: Any) -> Any:
    parts = content if isinstance(content, list) else [content]
    return [_as_part(part) for part in parts if part is not None]


def as_result(content: Any) -> Any:
    """Convert a tool result to parts. JSON that isn't a content block is serialised as text."""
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
    """The block as a part, or None if the value is a tool's own JSON."""
    try:
        return _as_part(value) if _is_block(value) else None
    except ValueError:
        return None


def _is_block(value: Any) -> bool:
    """Tell a content block from a tool's own JSON by its keys, since both may have a `type`."""
    if not isinstance(value, dict):
        return False
    given = _given_keys(value)
    kind = value.get("type") or "text"
    if kind in TEXT_TYPES:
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
    if isinstance(part.get("attachments"), tuple):  # It is converted already: JSON has no tuples.
        return part
    attachments: list[Attachment] = []
    try:
        text = _block_text(part, attachments)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"a {part.get('type')!r:.50} block is incomplete; correct it") from error
    if text is None and (attachment := to_attachment(part)):
        context = part.get("context") if isinstance(part.get("context"), str) else ""
        text, attachments = join_text([context or "", attachment.marker]), [attachment]
    if text is None and part.get("type") in ("file", "input_file"):
        raise ValueError("a file block has no content; add its `file_data`")
    if text is None:
        return part | {"attachments": ()}
    return {"text": text, "attached": True, "attachments": tuple(attachments)}


def _block_text(block: Json, attachments: list[Attachment]) -> str | None:
    """Render a document, file, search result or the like as text. None leaves the block as is.

    The images inside a document are added to `attachments`.
    """
    match block.get("type"):
        case None if any(isinstance(block.get(key), dict) for key in MEDIA_KEYS):
            return None
        case None if _given_keys(block) - TEXT_KEYS:
            return _json_text(block)
        case "document":
            headings = [block.get("title"), block.get("context")]
            return _with_headings(headings, _document_text(block["source"], attachments))
        case "search_result":
            headings = [block.get("title"), block.get("source")]
            text = _document_text({"type": "content", **block}, attachments)
            return _with_headings(headings, text)
        case "resource":  # This block comes from the Model Context Protocol.
            return _with_headings([block["resource"].get("uri")], block["resource"].get("text"))
        case "server_tool_use" | "mcp_tool_use":
            return f"(Used {block['name']} with {_json_text(block.get('input', {}))})"
        case str(kind) if kind.endswith("_tool_result"):
            return f"(The result: {_json_text(_without_opaque_data(block.get('content')))})"
    return None


def _document_text(source: Json, attachments: list[Attachment]) -> str | None:
    if source.get("type") == "text":
        return join_text([source["data"]])
    if "content" in source:
        parts = _as_parts(source["content"])
        if all(part.get("type", "text") in TEXT_TYPES for part in parts):
            attachments += [each for part in parts for each in part.get("attachments", ())]
            return join_text(part["text"] for part in parts)
    return None


def _with_headings(headings: list[str | None], text: str | None) -> str | None:
    return None if text is None else join_text([*filter(None, headings), text])


def _without_opaque_data(value: Any) -> Any:
    """A vendor's tool result, without the parts that only that vendor can decode."""
    if isinstance(value, list):
        return [_without_opaque_data(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return PLACEHOLDER
    return {k: _without_opaque_data(v) for k, v in value.items() if not k.startswith("encrypted_")}


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_arguments(given: Any) -> Any:
    """Keep invalid arguments: a call that a model got wrong is still part of the history."""
    try:
        value = parse_json(given or "{}", MAX_ARGUMENT_DEPTH) if isinstance(given, str) else given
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
    content: "ToolResult" = Field([])
    is_error: bool = False
    tool: Json = Field({})
    attached: SkipJsonSchema[bool] = False
    """Whether the text comes from a document or a file, rather than from the user's typing."""
    attachments: SkipJsonSchema[SkipValidation[tuple[Attachment, ...]]] = ()


Parts = Annotated[Many[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])]
ToolResult = Annotated[Many[Part], BeforeValidator(as_result, json_schema_input_type=Any)]


def content_text(parts: list[Part], where: str) -> str:
    return join_text(part_text(part, f"{where}[{index}]") for index, part in enumerate(parts))


def attachments_of(
    parts: list[Part], where: str, in_result: bool = False
) -> tuple[Attachment, ...]:
    """Those of a tool's result are optional: a user can't remove them from an agent's history."""
    return tuple(
        replace(each, param=f"{where}[{index}]", optional=in_result)
        for index, part in enumerate(parts)
        for each in part.attachments
    )


def ollama_images(images: object, where: str, optional: bool = False) -> tuple[Attachment, ...]:
    """The attachments of an `images` field, which is a list of base64 texts."""
    listed = images if isinstance(images, list) else [images]
    if len(listed) > MAX_LISTED_IMAGES:
        raise BadRequest(f"`{where}` has over {MAX_LISTED_IMAGES:,} images; send fewer", where)
    return tuple(
        attach(
            image if isinstance(image, str) else "", kind="image", param=where, optional=optional
        )
        for image in listed
        if image
    )


def result_text(parts: list[Part], where: str) -> str:
    """A block of an unknown type becomes a placeholder, not a 400."""
    texts = [part if part.type in TEXT_TYPES else Part(text=PLACEHOLDER) for part in parts]
    return content_text(texts, where)


def typed_search_query(user_turns: Sequence[list[Part]]) -> str:
    """The web search query: what the user last typed, without any attached documents or files.

    With no attachments this returns "", which means "search for the last user message". With only
    attachments it returns " ", so that nothing is sent to the search engine.
    """
    parts = user_turns[-1] if user_turns else []
    if not any(part.attached for part in parts):
        return ""
    return join_text(part.text or "" for part in parts if not part.attached) or " "


def has_documents(parts: list[Part]) -> bool:
    return any(part.attached and not MARKER.fullmatch(part.text or "") for part in parts)


def media_warnings(messages: Iterable[Message]) -> tuple[str, ...]:
    found = any(turn.role != "user" and PLACEHOLDER in turn.content for turn in messages)
    return ("what isn't text in a tool's result was left out",) if found else ()


def part_text(part: Part, where: str) -> str:
    if part.type not in TEXT_TYPES:
        raise BadRequest(
            f"`{where}` is of type {part.type!r:.50} and holds no text, image or file that we "
            "know; send its text, or leave it out",
            where,
        )
    if part.text is None:
        raise BadRequest(f"`{where}` has no `text`; add it", where)
    return part.text
