"""How much of a schema a grammar will enforce, found by asking llguidance."""

import functools
import json
from collections.abc import Collection, Iterator
from typing import Any

from simonlm.chat.rules import compile_error, compiles, json_expression
from simonlm.chat.schemas.dialects import normalised
from simonlm.chat.schemas.json_grammar import IN_ORDER, schema_expression
from simonlm.chat.schemas.keywords import PLAIN
from simonlm.chat.schemas.rewriting import Keeps, Rewrite
from simonlm.chat.schemas.shapes import Shapes, TooManyCases
from simonlm.chat.schemas.validation import InvalidSchema, check_schema
from simonlm.errors import BadRequest
from simonlm.request import Json, Schema

# Each is fine alone, and can fail in company.
SUSPECTS = (
    *("oneOf", "minProperties", "maxProperties", "patternProperties", "multipleOf"),
    *("pattern", "format", "maxLength", "maxItems", "allOf", "$ref"),
)
ANY_OBJECT: Json = {"type": "object"}


def enforceable_schema(schema: Schema, param: str) -> Json:
    """The schema to compile. The result is shared, so don't change it."""
    try:
        return _enforceable(json.dumps(schema.body), schema.strict, False)
    except InvalidSchema as error:
        raise BadRequest(f"`{param}`: {error}", param) from None


def enforceable_arguments(schema: Schema, param: str) -> Json:
    """The same for a tool, which never fails a request unless it is strict."""
    # The arguments are an object whatever the root says, and never null.
    body = {key: value for key, value in schema.body.items() if key != "nullable"}
    body["type"] = "object"
    if (
        body.keys() <= {"type", "properties", "required", "title", "$schema"}
        and body.get("properties") in ({}, [])
        and not body.get("required")
    ):
        body["additionalProperties"] = False  # A tool that takes nothing.
    if schema.strict:
        return enforceable_schema(Schema(body, strict=True), param)
    try:
        return _enforceable(json.dumps(body), False, True)
    except InvalidSchema:
        return ANY_OBJECT


@functools.lru_cache(1024)
def _enforceable(text: str, strict: bool, forgiving: bool) -> Json:
    given = json.loads(text)
    try:
        schema = normalised(given, python_types=forgiving)
        if not forgiving:
            check_schema(schema, given)
        rewrite, keeps = _widest_that_compiles(schema)
        if rewrite.unresolved and not forgiving:
            raise InvalidSchema(
                f"the `$ref` {rewrite.unresolved[0]!r:.200} is not in the schema, and none is "
                "ever fetched; put it under `$defs`"
            )
        if rewrite.dropped and strict:
            raise InvalidSchema(
                f"`{'`, `'.join(rewrite.dropped)}` can't be enforced here while the model writes; "
                "remove that, or turn `strict` off to have it checked afterwards"
            )
        # Closed only now, or a `oneOf` could look disjoint that isn't.
        closed = Rewrite(schema, keeps, close=True).schema
        for candidate in (closed, rewrite.schema):
            if (usable := _usable(candidate)) is not None:
                return usable
        raise InvalidSchema(
            "the schema can't be enforced, since it requires a value to contain itself for ever; "
            "make the `$ref` optional, or let it be null"
        )
    except RecursionError:
        raise InvalidSchema("the schema is nested too deeply; flatten it") from None
    except (
        AttributeError,
        TypeError,
        ValueError,
    ) as error:  # `referencing`, on a schema that is no schema
        raise InvalidSchema(f"the schema can't be read ({error}); correct it") from None


def _usable(schema: Json) -> Json | None:
    """The schema if its grammar compiles, marked if only llguidance's own does.

    None if neither does, or no finite value fits.
    """
    try:
        shapes = Shapes(schema)
        if not shapes[shapes.root]:
            return None
        if not compile_error(schema_expression(schema)):
            return schema
    except (TooManyCases, RecursionError):
        pass
    return None if compile_error(json_expression(schema)) else schema | {IN_ORDER: True}


def _widest_that_compiles(schema: Json) -> tuple[Rewrite, Keeps]:
    reason = ""
    for keeps in _ladder(json.dumps(schema)):
        rewrite = Rewrite(schema, keeps, close=False)
        if not (reason := compile_error(json_expression(rewrite.schema))):
            return rewrite, keeps
    raise InvalidSchema(f"no reply can be made to fit the schema ({reason:.200}); correct it")


def _ladder(text: str) -> Iterator[Keeps]:
    def without(keywords: Collection[str]) -> Keeps:
        return lambda key, value: key not in keywords and _compiles_alone(key, value)

    yield lambda key, value: True
    yield without(())
    present = [keyword for keyword in SUSPECTS if f'"{keyword}":' in text]
    yield from (without([keyword]) for keyword in present)
    yield from (without(present[:count]) for count in range(2, len(present) + 1))


def _compiles_alone(key: str, value: Any) -> bool:
    return key not in PLAIN or compiles(json_expression({key: value}))
