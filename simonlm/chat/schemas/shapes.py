"""An enforceable schema as a graph of plain cases, from which a grammar in any syntax is written.

A node of the graph is a number. It stands for all the subschemas that apply at one place in a
value, and has a list of shapes, of which the value must fit one. `allOf`, `anyOf`, `oneOf` and
`$ref` are gone, and so is every shape that no finite value fits.
"""

import json
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cachetools import LRUCache, cached

from simonlm.chat.rules import KEY_BITS, compiles, json_expression
from simonlm.chat.schemas.strings import matches
from simonlm.request import Json

KINDS = ("string", "number", "boolean", "null", "object", "array")
KIND_OF = {str: "string", bool: "boolean", int: "integer", float: "number"}
KIND_OF |= {dict: "object", list: "array", type(None): "null"}
NUMBER_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
LIMITS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": NUMBER_LIMITS,
    "number": NUMBER_LIMITS,
}
SAYS_SOMETHING = frozenset(
    {"properties", "patternProperties", "additionalProperties", "required", "items", "prefixItems"}
    | {"minProperties", "maxProperties", "minItems", "maxItems", *LIMITS["string"], *NUMBER_LIMITS}
)
NOTHING, ANYTHING = 0, 1
MAX_STEPS = 200_000
"""Unions multiply when they are merged. This many steps take about a second."""
MAX_KEYS_IN_ANY_ORDER = 1500
"""The parser has room for 2,000 items: one for each key that may come next, four for an object."""
CACHED_CHARACTERS = 2**20


class TooManyCases(Exception):
    pass


@dataclass(frozen=True)
class Shape:
    kind: str
    values: list[Any] | None = None
    """The only values allowed, if the schema lists them. They are never objects or arrays."""
    limits: tuple[Json, ...] = ()
    """The other keywords of a string or a number."""
    fields: dict[str, int] = field(default_factory=dict)
    """The node of each named key. It is `NOTHING` for a key that must not appear."""
    required: dict[str, None] = field(default_factory=dict)
    """An ordered set."""
    patterns: dict[str, int] = field(default_factory=dict)
    prefix: tuple[int, ...] = ()
    others: int = ANYTHING
    """The node of an object's other keys, or of an array's items after its prefix."""
    least: int = 0
    most: int | None = None
    constant: bool = False
    """Whether this object comes from `const` or `enum`."""
    any_order: bool = False

    @property
    def keys(self) -> list[str]:
        """The named keys that may appear."""
        return [key for key, node in self.fields.items() if node != NOTHING]

    @property
    def open(self) -> bool:
        return any(node != NOTHING for node in (self.others, *self.patterns.values()))

    def scalar_schema(self) -> Json:
        schema: Json = {"type": self.kind}
        if self.values is not None:
            schema["enum"] = self.values
        return schema | {"allOf": list(self.limits)} if self.limits else schema


@dataclass(frozen=True)
class _Case:
    """One kind of value that fits the plain keywords of all the `parts`."""

    kind: str
    parts: tuple[Json, ...] = ()
    values: list[Any] | None = None


_ANY_CASE = [_Case(kind) for kind in KINDS]


class Shapes:
    """`shapes[node]` lists a node's shapes, starting from `shapes.root`."""

    def __init__(self, schema: Json) -> None:
        self._definitions = schema.get("$defs", {})
        self.steps = 0
        # Both are keyed by the ids of subschemas, and hold them so that no id is used again.
        self._cases: dict[int, tuple[Json, list[_Case]]] = {}
        self._subschemas: list[Sequence[Json]] = [(), ()]
        self._nodes: dict[frozenset[int], int] = {frozenset(): ANYTHING}
        self.root = self._node([schema])
        found: list[list[Shape]] = [[]]
        while len(found) < len(self._subschemas):
            cases = self._merged(map(self._cases_of, self._subschemas[len(found)]))
            self._count(sum(len(case.parts) for case in cases))
            found.append([self._shape(case) for case in cases])
        possible = _possible(found)
        self.pruned = len(possible) < len(found) - 1
        """Whether no finite value fits some subschema. llguidance would lead a model into it."""
        self._shapes = [_pruned(shapes, possible) for shapes in found]
        for node, shapes in enumerate(self._shapes):
            self._shapes[node] = self._with_order(shapes)
        self.any_order = any(shape.any_order for shapes in self._shapes for shape in shapes)

    def __getitem__(self, node: int) -> list[Shape]:
        return self._shapes[node]

    def _node(self, subschemas: Iterable[Any]) -> int:
        self._count(1)
        given = list(subschemas)
        if any(subschema is False for subschema in given):
            return NOTHING
        distinct = {}
        for subschema in given:
            if subschema is not True and subschema:
                target = self._target(subschema) if subschema.keys() == {"$ref"} else subschema
                target = target if isinstance(target, dict) else subschema
                distinct[id(target)] = target
        node = self._nodes.setdefault(frozenset(distinct), len(self._subschemas))
        if node == len(self._subschemas):
            self._subschemas.append(list(distinct.values()))
        return node

    def _target(self, subschema: Json) -> Any:
        return self._definitions[subschema["$ref"].rpartition("/")[2]]

    def _count(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise TooManyCases

    def _cases_of(self, subschema: Any) -> list[_Case]:
        if isinstance(subschema, bool):
            return _ANY_CASE if subschema else []
        if id(subschema) not in self._cases:
            self._cases[id(subschema)] = subschema, []  # What refers to itself adds no case.
            self._cases[id(subschema)] = subschema, self._merged(self._unions(subschema))
        return self._cases[id(subschema)][1]

    def _unions(self, subschema: Json) -> Iterator[list[_Case]]:
        """A value must fit one case of each list. Keys are merged in the order they are written."""
        own = (subschema,) if subschema.keys() & SAYS_SOMETHING else ()
        kinds = subschema.get("type", KINDS)
        pending = [[_Case(kind, own) for kind in ([kinds] if isinstance(kinds, str) else kinds)]]
        for keyword, value in subschema.items():
            if keyword == "properties" and pending:
                yield pending.pop()
            elif keyword == "$ref":
                yield self._cases_of(self._target(subschema))
            elif keyword == "allOf":
                yield from map(self._cases_of, value)
            elif keyword in ("anyOf", "oneOf"):
                yield [case for branch in value for case in self._cases_of(branch)]
            elif keyword in ("const", "enum"):
                yield _listed_cases([value] if keyword == "const" else value)
        yield from pending

    def _merged(self, unions: Iterable[list[_Case]]) -> list[_Case]:
        found = _ANY_CASE
        for union in unions:
            self._count(len(union) * (1 if found is _ANY_CASE else len(found)))
            if found is _ANY_CASE:
                found = union
            else:
                found = [case for a in found for b in union if (case := _both(a, b))]
        return found

    def _shape(self, case: _Case) -> Shape:
        if case.kind == "object":
            return self._object(case.parts)
        if case.kind == "array":
            return self._array(case.parts)
        keywords = LIMITS.get(case.kind, ())
        limits = ({key: part[key] for key in keywords if key in part} for part in case.parts)
        return Shape(case.kind, case.values, tuple(filter(None, limits)))

    def _object(self, parts: Sequence[Json]) -> Shape:
        def gathered(keyword: str) -> dict[str, None]:
            return dict.fromkeys(key for part in parts for key in part.get(keyword, ()))

        def others(part: Json) -> Any:
            return part.get("additionalProperties", True)

        def for_key(key: str) -> Iterator[Any]:
            for part in parts:
                patterns = part.get("patternProperties", {})
                found = [patterns[pattern] for pattern in patterns if matches(pattern, key)]
                if key in part.get("properties", ()):
                    found.insert(0, part["properties"][key])
                yield from found or [others(part)]

        def for_pattern(pattern: str) -> Iterator[Any]:
            # llguidance has checked that no key matches two different patterns.
            return (part.get("patternProperties", {}).get(pattern, others(part)) for part in parts)

        required = gathered("required")
        return Shape(
            "object",
            fields={key: self._node(for_key(key)) for key in gathered("properties") | required},
            required=required,
            patterns={
                text: self._node(for_pattern(text)) for text in gathered("patternProperties")
            },
            others=self._node(map(others, parts)),
            constant=any("x-constant" in part for part in parts),
            **_sizes(parts, "Properties"),
        )

    def _array(self, parts: Sequence[Json]) -> Shape:
        def item(part: Json, index: int) -> Any:
            prefix = part.get("prefixItems", ())
            return prefix[index] if index < len(prefix) else part.get("items", True)

        length = max((len(part.get("prefixItems", ())) for part in parts), default=0)
        nodes = [self._node(item(part, index) for part in parts) for index in range(length + 1)]
        return Shape("array", prefix=tuple(nodes[:-1]), others=nodes[-1], **_sizes(parts, "Items"))

    def _with_order(self, shapes: list[Shape]) -> list[Shape]:
        """Mark the objects whose keys may come in any order.

        A fixed order is faster, since each key is forced. It loses no key where all are required,
        and is kept there if the schema is clear about it: `properties` and `required` must agree.
        In a union the first key would pick the branch, unless it is the branches' common tag.
        """
        objects = [shape for shape in shapes if shape.kind == "object"]
        if not objects or sum(len(shape.fields) + 4 for shape in objects) > MAX_KEYS_IN_ANY_ORDER:
            return shapes
        ambiguous = len(objects) > 1 and (
            any(map(_has_no_order, objects)) or not self._start_with_tag(objects)
        )

        def needs_any_order(shape: Shape) -> bool:
            if len(shape.required) > KEY_BITS:
                return False
            return _has_no_order(shape) or (ambiguous and len(shape.keys) > 1)

        return [replace(s, any_order=True) if needs_any_order(s) else s for s in shapes]

    def _start_with_tag(self, objects: list[Shape]) -> bool:
        if len({tuple(shape.keys[:1]) for shape in objects}) > 1 or not objects[0].keys:
            return False
        tags = [tag for shape in objects for tag in self[shape.fields[shape.keys[0]]]]
        values = [value for tag in tags for value in tag.values or ()]
        return all(tag.values for tag in tags) and len(set(values)) == len(values)


def shapes_of(schema: Json) -> Shapes:
    """The schema's shapes, or those of any object if they are too many. The result is shared."""
    return _shapes_of(json.dumps(schema))[0]


# An agent sends the same tools with every request.
@cached(LRUCache(CACHED_CHARACTERS, lambda entry: entry[1]), lock=threading.Lock())
def _shapes_of(text: str) -> tuple[Shapes, int]:
    """The shapes, and what they take of the cache."""
    try:
        shapes = Shapes(json.loads(text))
    except (TooManyCases, RecursionError):
        shapes = Shapes({"type": "object"})
    return shapes, len(text) + shapes.steps


def _has_no_order(shape: Shape) -> bool:
    keys = shape.keys
    listed_alike = keys == list(shape.required)
    if len(keys) == 1 and not listed_alike and (shape.least or shape.most == 0):
        return True  # Only the rules for any order count optional keys.
    if shape.open:
        return bool(keys)
    return len(keys) > 1 and (shape.constant or not listed_alike)


def _sizes(parts: Sequence[Json], unit: str) -> dict[str, Any]:
    return {
        "least": max((part.get(f"min{unit}", 0) for part in parts), default=0),
        "most": min((part[f"max{unit}"] for part in parts if f"max{unit}" in part), default=None),
    }


def _listed_cases(values: Iterable[Any]) -> list[_Case]:
    scalars: dict[str, list[Any]] = {}
    cases = []
    for value in values:
        if isinstance(value, dict):
            fields = {key: {"const": item} for key, item in value.items()}
            part = {"properties": fields, "required": list(value), "additionalProperties": False}
            cases.append(_Case("object", (part | {"x-constant": True},)))
        elif isinstance(value, list):
            items = [{"const": item} for item in value]
            part = {"prefixItems": items, "items": False, "minItems": len(value)}
            cases.append(_Case("array", (part,)))
        else:
            whole = isinstance(value, float) and value.is_integer()
            scalars.setdefault("integer" if whole else KIND_OF[type(value)], []).append(value)
    return [_Case(kind, (), values) for kind, values in scalars.items()] + cases


def _both(a: _Case, b: _Case) -> _Case | None:
    if a.kind != b.kind:
        fractions = any(case.kind == "number" and case.values for case in (a, b))
        if fractions or {a.kind, b.kind} != {"integer", "number"}:
            return None
    values = a.values or b.values
    if a.values and b.values:
        allowed = set(b.values)
        if not (values := [value for value in a.values if value in allowed]):
            return None
    parts = {id(part): part for part in a.parts + b.parts}
    return _Case(min(a.kind, b.kind), tuple(parts.values()), values)  # "integer", if they differ


def _possible(found: list[list[Shape]]) -> set[int]:
    """The nodes that some finite value fits."""
    users = defaultdict(set)
    for node, shapes in enumerate(found):
        for shape in shapes:
            if shape.required or shape.least:
                for child in (*shape.fields.values(), *shape.patterns.values(), *shape.prefix):
                    users[child].add(node)
                users[shape.others].add(node)
    possible: set[int] = set()
    waiting = dict.fromkeys(range(len(found)))
    while waiting:
        node, _ = waiting.popitem()  # Children come later in the list, so they are tried first.
        if any(_fits(shape, possible) for shape in found[node]):
            possible.add(node)
            waiting.update(dict.fromkeys(users[node] - possible))
    return possible


def _fits(shape: Shape, possible: set[int]) -> bool:
    """Whether some value has the shape, given the nodes that are known to be possible."""
    if shape.most is not None and shape.most < max(shape.least, len(shape.required)):
        return False
    if shape.kind == "array":
        needed = (*shape.prefix, shape.others)[: shape.least]
        return all(node in possible for node in needed)
    if shape.kind == "object":
        if not all(shape.fields[key] in possible for key in shape.required):
            return False
        is_open = not possible.isdisjoint([shape.others, *shape.patterns.values()])
        return is_open or sum(node in possible for node in shape.fields.values()) >= shape.least
    # It takes two keywords to contradict each other.
    keywords = sum(map(len, shape.limits)) + (shape.values is not None)
    return keywords < 2 or compiles(json_expression(shape.scalar_schema()))


def _pruned(shapes: list[Shape], possible: set[int]) -> list[Shape]:
    def kept(node: int) -> int:
        return node if node in possible else NOTHING

    def without_impossible(shape: Shape) -> Shape:
        return replace(
            shape,
            fields={key: kept(node) for key, node in shape.fields.items()},
            patterns={pattern: kept(node) for pattern, node in shape.patterns.items()},
            prefix=tuple(map(kept, shape.prefix)),
            others=kept(shape.others),
        )

    return [
        without_impossible(shape) if shape.kind in ("object", "array") else shape
        for shape in shapes
        if _fits(shape, possible)
    ]
