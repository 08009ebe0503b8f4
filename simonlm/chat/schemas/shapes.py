"""An enforceable schema as a list of plain cases, for formats whose arguments aren't JSON."""

from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any

from simonlm.request import Json

KINDS = ("string", "number", "boolean", "null", "object", "array")
KIND_OF = {str: "string", bool: "boolean", int: "integer", float: "number"}
KIND_OF |= {dict: "object", list: "array", type(None): "null"}
MAX_CASES = 256
MAX_DEPTH = 8


@dataclass(frozen=True)
class Shape:
    kind: str
    values: list[Any] | None = None
    """The only values allowed, if the schema lists them."""
    fields: Json = field(default_factory=dict)
    required: tuple[str, ...] = ()
    others: Any = True
    """The schema of an array's items, or of the values under an object's other keys."""


def shapes(node: Any, root: Json, depth: int = MAX_DEPTH) -> list[Shape]:
    if node is False:
        return []
    if node is True or not depth:
        return [Shape(kind) for kind in KINDS]
    parts = [[branch] for branch in node.get("allOf", ())]
    parts += [node[key] for key in ("anyOf", "oneOf") if key in node]
    if "$ref" in node:
        parts.append([root["$defs"][node["$ref"].rpartition("/")[2]]])
    found = _own_shapes(node)
    for part in parts:
        cases = (shape for branch in part for shape in shapes(branch, root, depth - 1))
        pairs = product(found, islice(cases, MAX_CASES))
        found = list(islice(filter(None, (_both(a, b) for a, b in pairs)), MAX_CASES))
    return found


def _own_shapes(node: Json) -> list[Shape]:
    named = node.get("type", KINDS)
    found = []
    for kind in [named] if isinstance(named, str) else named:
        if kind == "object":
            others = "patternProperties" in node or node.get("additionalProperties", True)
            required = tuple(node.get("required", ()))
            fields = node.get("properties", {})
            fields = fields | {name: others for name in required if name not in fields}
            found.append(Shape(kind, None, fields, required, others))
        else:
            found.append(Shape(kind, others="prefixItems" in node or node.get("items", True)))
    if "const" not in node and "enum" not in node:
        return found
    by_kind: dict[str, list[Any]] = {}
    for value in [node["const"]] if "const" in node else node["enum"]:
        by_kind.setdefault(KIND_OF[type(value)], []).append(value)
    listed = (Shape(kind, values) for kind, values in by_kind.items())
    return list(filter(None, (_both(a, b) for a, b in product(listed, found))))


def _both(a: Shape, b: Shape) -> Shape | None:
    if a.kind != b.kind and {a.kind, b.kind} != {"integer", "number"}:
        return None
    values = a.values or b.values
    if a.values and b.values and not (values := [v for v in a.values if v in b.values]):
        return None
    fields = {
        name: _all_of(a.fields.get(name, a.others), b.fields.get(name, b.others))
        for name in a.fields | b.fields
    }
    kind = min(a.kind, b.kind)  # "integer", if they differ
    return Shape(kind, values, fields, a.required + b.required, _all_of(a.others, b.others))


def _all_of(a: Any, b: Any) -> Any:
    if a is False or b is False:
        return False
    return b if a is True else a if b is True else {"allOf": [a, b]}
