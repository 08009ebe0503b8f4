"""What `jsonschema` says of a schema, and of a reply."""

import json
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, validators
from jsonschema.exceptions import SchemaError, ValidationError, best_match
from referencing import Registry

from simonlm.chat.schemas.dialects import normalised
from simonlm.chat.schemas.strings import FORMATS, matches
from simonlm.request import Json
from simonlm.wire import refuse_constant

Errors = Iterator[ValidationError]


class InvalidSchema(Exception):
    pass


def check_schema(normal: Json, given: Json) -> None:
    """Raise unless the schema is valid once normalised, or as it was given under some draft."""
    drafts: list[Any] = [Draft7Validator, Draft4Validator]
    if isinstance(given.get("$schema"), str):
        drafts.append(validators.validator_for(given, default=Draft202012Validator))
    attempts: list[tuple[Any, Json]] = [(Draft202012Validator, normal)]
    attempts += [(draft, given) for draft in drafts]
    errors = []
    for draft, schema in attempts:
        try:
            # The format check would refuse a pattern that only Python's `re` doesn't know.
            draft.check_schema(schema, format_checker=None)
            return
        except SchemaError as error:
            errors.append(error)
    raise InvalidSchema(f"at {errors[0].json_path:.200}, {errors[0].message:.200}")


def violation(text: str, schema: Json) -> str | None:
    """How the JSON text breaks the schema, if it does."""
    try:
        value = json.loads(text, parse_constant=refuse_constant)
    except (ValueError, RecursionError):
        return "is not complete JSON"
    try:
        # Unlike the default registry, an empty one never fetches a `$ref`.
        validator = _Validator(normalised(schema), registry=Registry())
        error = best_match(validator.iter_errors(value))
    except Exception as failure:  # A tool's schema that isn't strict can be anything.
        return f"could not be checked against its schema ({failure!s:.200})"
    # The message is left out: it quotes the reply, and a warning is logged.
    return error and f"breaks `{error.validator}` at {error.json_path:.200}"


def _pattern(_: Any, pattern: str, value: Any, __: Json) -> Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError("doesn't match the pattern")


def _format(_: Any, name: Any, value: Any, __: Json) -> Errors:
    if isinstance(value, str) and str(name) in FORMATS and not FORMATS[name](value):
        yield ValidationError("doesn't have the format")


def _multiple_of(validator: Any, step: Any, value: Any, _: Json) -> Errors:
    """In decimal, as the grammar counts. In binary, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("is no multiple")


def _pattern_properties(validator: Any, patterns: Json, value: Any, _: Json) -> Errors:
    """As the library's, but with `matches` for its `re`. The same holds for the next."""
    for key in value if isinstance(value, dict) else ():
        for pattern, schema in patterns.items():
            if matches(pattern, key):
                yield from validator.descend(value[key], schema, path=key, schema_path=pattern)


def _additional_properties(validator: Any, schema: Any, value: Any, parent: Json) -> Errors:
    named, patterns = parent.get("properties", ()), parent.get("patternProperties", ())
    for key in value if isinstance(value, dict) else ():
        if key in named or any(matches(pattern, key) for pattern in patterns):
            continue
        if schema is False:
            yield ValidationError("has a key too many")
        else:
            yield from validator.descend(value[key], schema, path=key)


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "pattern": _pattern,
        "format": _format,
        "multipleOf": _multiple_of,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    },
)
