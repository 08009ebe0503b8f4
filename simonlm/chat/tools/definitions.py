"""Tools in the form in which a chat template shows all of them to the model.

Most templates print a tool's schema as JSON. Others, such as Gemma 4's and gpt-oss's, rewrite it
and leave out what they don't know. Trial renders show what that is. References and optional types
are then written out in place, and whatever is still missing joins the nearest description.
"""

import hashlib
import json
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from cachetools import LRUCache, cached
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from simonlm.chat.schemas.normalisation import (
    HOLDS_LIST,
    HOLDS_MAP,
    HOLDS_SCHEMA,
    resolve_ref,
    respelled,
)
from simonlm.chat.schemas.system_prompt import OMITTED, compact_text
from simonlm.chat.template import Template, TemplateRejected, Turn
from simonlm.request import Json, Tool

MAX_CACHED_CHARACTERS = 2**23
MAX_GROWTH, MAX_REFERENCE_DEPTH = 2, 8
"""If references would add this multiple of a schema's size, or nest deeper, they stay as such."""
DEFINITIONS = ("$defs", "definitions", "components")
STAND_IN = {"type": "string"}

Render = Callable[[Json], str]
"""Renders a tool that has this subschema in its place. Empty if the template refuses it."""


def tool_definition(tool: Tool) -> Json:
    """A tool in OpenAI's form, which templates expect."""
    return _definition(tool.name, tool.description, respelled(tool.parameters.body))


def shown_definition(tool: Tool, template: Template) -> Json:
    """Like `tool_definition`, which it equals if the template shows the whole of that."""
    schema = json.dumps(respelled(tool.parameters.body))
    parameters, missing = json.loads(_shown_parameters(template, schema))
    return _definition(tool.name, _with_note(tool.description, missing), parameters)


def _definition(name: str, description: str, parameters: Json) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _cached(function: Callable[[Template, str], str]) -> Callable[[Template, str], str]:
    """An agent sends the same tools with every request, and tools share many trial renders."""
    cache: LRUCache[bytes, str] = LRUCache(MAX_CACHED_CHARACTERS, len)

    def key(template: Template, schema: str) -> bytes:
        return hashlib.sha256(f"{hash(template.source)}{schema}".encode()).digest()

    return cached(cache, key, threading.Lock())(function)


@_cached
def _rendered(template: Template, parameters: str) -> str:
    tools = [_definition("tool", "A tool.", json.loads(parameters))]
    # Renders from different days are compared, so none may show the date.
    variables = {"tools": tools, "strftime_now": lambda _: "", "datetime": ""}
    try:
        return template.render([Turn("user", "Hi")], variables)
    except TemplateRejected:
        return ""


@_cached
def _shown_parameters(template: Template, schema: str) -> str:
    """Return as JSON the parameters for the template, and the part that it can't show there."""

    def render(parameters: Json) -> str:
        return _rendered(template, json.dumps(parameters))

    original = json.loads(schema)
    text = render(original)
    is_json = "".join(json.dumps(original, ensure_ascii=False).split()) in "".join(text.split())
    try:
        if not text or is_json or _with_notes(original, render) == (original, {}):
            return json.dumps([original, {}])
        return json.dumps(_with_notes(_simplified(original), render))
    except RecursionError:
        return json.dumps([original, original])


def _with_notes(node: Json, render: Render) -> tuple[Json, Json]:
    """Return the subschema with its missing parts in descriptions, and those that fit in none."""
    whole, node, outline = node, dict(node), _outline(node)
    missing: Json = {}
    for key, value in node.items():
        if key == "items" and isinstance(value, dict):
            node[key], lost = _with_notes(value, lambda child: render(outline | {"items": child}))
            missing |= {key: lost} if lost else {}
        elif key == "properties" and isinstance(value, dict):
            node[key], lost = _properties_with_notes(value, outline, render)
            missing |= {key: lost} if lost else {}
        elif not (_says_nothing(key, value) or _shows(key, value, outline, render)):
            missing[key] = value
    # Parts that show one at a time may not together: gpt-oss's prints a long item type as `any`.
    names = set(_words(" ".join(_property_names(whole))))
    if names and not names <= set(_words(" ".join([render(node), *_texts(missing)]))):
        node, missing = dict(whole), dict(whole)
    if missing and _shows("description", "", outline, render):
        missing.pop("description", None)
        return node | {"description": _with_note(str(node.get("description", "")), missing)}, {}
    return node, missing


def _properties_with_notes(properties: Json, outline: Json, render: Render) -> tuple[Json, Json]:
    def render_property(name: str, child: Json) -> str:
        return render(outline | {"properties": {name: child}})

    completed = dict(properties)
    missing: Json = {}
    for name, child in properties.items():
        # Gemma 4's earlier template skips a property with a keyword's name, such as `type`.
        is_shown = render_property(name, STAND_IN) != render_property(name, {"type": "boolean"})
        if is_shown and isinstance(child, dict):
            completed[name], lost = _with_notes(child, partial(render_property, name))
            missing |= {name: lost} if lost else {}
        else:
            missing[name] = child
    return completed, missing


def _property_names(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        yield from _property_names(node.get("items"))
        if isinstance(properties := node.get("properties"), dict):
            for name, child in properties.items():
                yield name
                yield from _property_names(child)


def _outline(node: Json) -> Json:
    """What a template needs of a subschema to decide how to print its keywords. It is small."""
    outline = {"type": node["type"]} if "type" in node else {}
    if "properties" in node:
        outline["properties"] = {"key": STAND_IN}
    return outline


def _says_nothing(key: str, value: Any) -> bool:
    if key == "additionalProperties":
        return isinstance(value, bool)
    if key == "type":
        return bool(value == "object")  # Its properties show it, and a tool's schema is always one.
    return key in OMITTED or (key in ("description", "required") and not value)


def _shows(key: str, value: Any, outline: Json, render: Render) -> bool:
    """Whether the keyword changes the render and, if it has several values, adds them all."""
    if key == "required" and "properties" in outline:
        value = ["key"]
    elif key == "description":
        value = "A note."
    without = render({name: item for name, item in outline.items() if name != key})
    text = render(outline | {key: value})
    if key in ("type", "required") or not isinstance(value, dict | list):
        return text != without
    added = Counter(_words(text)) - Counter(_words(without))
    return text != without and all(word in added for word in _words(" ".join(_texts(value))))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _texts(value: Any) -> Iterator[str]:
    """The keys and the values within a keyword's value, as JSON has them."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from _texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    else:
        yield json.dumps(value, ensure_ascii=False)


def _with_note(description: str, missing: Json) -> str:
    if not missing:
        return description
    return f"{description} Schema: {compact_text(missing)}".lstrip()


def _simplified(root: Json) -> Json:
    """The schema with `nullable` for a union with null and, if possible, with no references."""
    body = {key: value for key, value in root.items() if key not in DEFINITIONS}
    try:
        return dict(_Simplifier(root, inlines=True).node(body, 0))
    except _KeepReferences:
        return dict(_Simplifier(root, inlines=False).node(root, 0))


class _KeepReferences(Exception):
    """A reference is recursive, broken, or too large to be written out wherever it is used."""


class _Simplifier:
    def __init__(self, root: Json, inlines: bool) -> None:
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        self._inlines = inlines
        self._room = MAX_GROWTH * len(json.dumps(root))

    def node(self, node: Any, depth: int) -> Any:
        """`depth` counts the references that have been followed to reach the subschema."""
        if not isinstance(node, dict):
            return node
        out = {key: self._children(key, value, depth) for key, value in node.items()}
        if "$ref" in node and self._inlines:
            resolved = resolve_ref(node["$ref"], self._resolver)
            target = resolved.contents if resolved else None
            self._room -= len(json.dumps(target))
            if self._room >= 0 and depth < MAX_REFERENCE_DEPTH:
                out = _merged(out, "$ref", self.node(target, depth + 1))
            if "$ref" in out:
                raise _KeepReferences
        for key in ("allOf", "anyOf", "oneOf"):
            if isinstance(branches := out.get(key), list):
                others = [branch for branch in branches if branch != {"type": "null"}]
                if len(others) == 1 and isinstance(others[0], dict):
                    nullable = {"nullable": True} if len(branches) > 1 else {}
                    out = _merged(out, key, others[0] | nullable)
        if isinstance(types := out.get("type"), list) and len(types) == 2 and "null" in types:
            out |= {"type": types[1] if types[0] == "null" else types[0], "nullable": True}
        if "const" in out:
            out = _merged(out, "const", {"enum": [out["const"]]})
        return out

    def _children(self, key: str, value: Any, depth: int) -> Any:
        if key in HOLDS_MAP and isinstance(value, dict):
            return {name: self.node(child, depth) for name, child in value.items()}
        if key in HOLDS_LIST and isinstance(value, list):
            return [self.node(child, depth) for child in value]
        return self.node(value, depth) if key in HOLDS_SCHEMA else value


def _merged(node: Json, key: str, replacement: Any) -> Json:
    """Put the replacement's keywords in place of `key`, unless that would lose one of either."""
    rest = {name: value for name, value in node.items() if name != key}
    if not isinstance(replacement, dict):
        return node
    clashes = {name for name in rest.keys() & replacement.keys() if rest[name] != replacement[name]}
    if clashes - {"description", "title"}:
        return node
    merged = replacement | rest
    if "description" in clashes:
        merged["description"] = f"{rest['description']} {replacement['description']}"
    return merged
