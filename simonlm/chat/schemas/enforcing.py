"""How much of a schema a grammar will enforce, found by asking llguidance."""

import functools
import json
from collections.abc import Collection, Iterator
from typing import Any

from llguidance import LLMatcher

from simonlm.chat.lark import json_expression
from simonlm.chat.schemas.keywords import PLAIN
from simonlm.chat.schemas.rewriting import Keeps, Rewrite
from simonlm.chat.schemas.validation import InvalidSchema, draft_of
from simonlm.engine.grammar import LIMITS
from simonlm.errors import BadRequest
from simonlm.request import Json, Schema

# Each is fine alone, and can fail in company.
SUSPECTS = (
    *("oneOf", "minProperties", "maxProperties", "patternProperties", "multipleOf"),
    *("pattern", "format", "maxLength", "maxItems", "allOf", "$ref"),
)
ANY_OBJECT: Json = {"type": "object"}


def enforceable(schema: Schema, param: str) -> Json:
    """The schema to compile. The result is shared, so don't change it."""
    try:
        return _enforceable(json.dumps(schema.body), schema.strict, False)
    except InvalidSchema as error:
        raise BadRequest(f"`{param}`: {error}", param) from None


def enforceable_arguments(schema: Schema, param: str) -> Json:
    """The same for a tool, which never fails a request unless it is strict."""
    body = {**schema.body, "type": "object"}
    if (
        body.keys() <= {"type", "properties", "required", "title", "$schema"}
        and body.get("properties") == {}
        and not body.get("required")
    ):
        body["additionalProperties"] = False  # A tool that takes nothing.
    if schema.strict:
        return enforceable(Schema(body, strict=True), param)
    try:
        return _enforceable(json.dumps(body), False, True)
    except InvalidSchema:
        return ANY_OBJECT


@functools.lru_cache(1024)
def _enforceable(text: str, strict: bool, forgiving: bool) -> Json:
    schema = json.loads(text)
    try:
        if not forgiving:
            draft_of(schema)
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
        return rewrite.schema if _problem(closed) else closed
    except RecursionError:
        raise InvalidSchema("the schema is nested too deeply; flatten it") from None
    except (AttributeError, TypeError) as error:  # `referencing`, on a schema that is no schema
        raise InvalidSchema(f"the schema can't be read ({error}); correct it") from None


def _widest_that_compiles(schema: Json) -> tuple[Rewrite, Keeps]:
    problem = ""
    for keeps in _ladder(json.dumps(schema)):
        rewrite = Rewrite(schema, keeps, close=False)
        if not (problem := _problem(rewrite.schema)):
            return rewrite, keeps
    raise InvalidSchema(f"no reply can be made to fit the schema ({problem:.200}); correct it")


def _ladder(text: str) -> Iterator[Keeps]:
    def without(keywords: Collection[str]) -> Keeps:
        return lambda key, value: key not in keywords and _compiles_alone(key, value)

    yield lambda key, value: True
    yield without(())
    present = [keyword for keyword in SUSPECTS if f'"{keyword}":' in text]
    yield from (without([keyword]) for keyword in present)
    yield from (without(present[:count]) for count in range(2, len(present) + 1))


def _compiles_alone(key: str, value: Any) -> bool:
    return key not in PLAIN or not _cached_problem(json_expression({key: value}))


def _problem(schema: Json) -> str:
    return _cached_problem.__wrapped__(json_expression(schema))


@functools.lru_cache(1024)
def _cached_problem(expression: str) -> str:
    grammar = f"start: {expression}"
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return messages[0].strip().partition("\n")[0] if failed else ""
