"""Validates a client's schema, and a finished reply against its schema, with `jsonschema`."""

import json
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, validators
from jsonschema.exceptions import SchemaError, ValidationError, best_match
from referencing import Registry

from simonlm.chat.schemas.normalisation import normalised
from simonlm.chat.schemas.string_keywords import ENFORCED_FORMATS, has_format, matches
from simonlm.request import Json
from simonlm.wire import refuse_constant

Errors = Iterator[ValidationError]


class InvalidSchema(Exception):
    """The schema is malformed or can't be enforced. The message is for the client."""


def check_schema(normalised_schema: Json, original: Json) -> None:
    """Raise unless the schema is valid once normalised, or as written under some draft."""
    drafts: list[Any] = [Draft7Validator, Draft4Validator]
    if isinstance(original.get("$schema"), str):
        drafts.append(validators.validator_for(original, default=Draft202012Validator))
    attempts: list[tuple[Any, Json]] = [(Draft202012Validator, normalised_schema)]
    attempts += [(draft, original) for draft in drafts]
    errors = []
    for draft, schema in attempts:
        try:
            # The format checker would reject valid patterns that Python's `re` can't parse.
            draft.check_schema(schema, format_checker=None)
            return
        except SchemaError as error:
            errors.append(error)
    raise InvalidSchema(f"at {errors[0].json_path:.200}, {errors[0].message:.200}")


def violation(text: str, schema: Json) -> str | None:
    """Describe how the JSON text violates the schema, or return None if the text is valid."""
    try:
        value = json.loads(text, parse_constant=refuse_constant)
    except (ValueError, RecursionError):
        return "is not complete JSON"
    try:
        # Unlike the default registry, an empty one never fetches a `$ref`.
        validator = _Validator(normalised(schema), registry=Registry())
        error = best_match(validator.iter_errors(value))
    except Exception as failure:  # A non-strict tool's schema may be malformed in any way.
        return f"could not be checked against its schema ({failure!s:.200})"
    # Leave out `error.message`: it quotes the reply, and this text goes into the log.
    return error and f"breaks `{error.validator}` at {error.json_path:.200}"


def _pattern(_: Any, pattern: str, value: Any, __: Json) -> Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError("doesn't match the pattern")


def _format(_: Any, name: Any, value: Any, __: Json) -> Errors:
    if isinstance(value, str) and str(name) in ENFORCED_FORMATS and not has_format(name, value):
        yield ValidationError("doesn't have the format")


def _multiple_of(validator: Any, step: Any, value: Any, _: Json) -> Errors:
    """Divide exactly, as the grammar does. As floats, 19.99 is not a multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("is no multiple")


def _pattern_properties(validator: Any, patterns: Json, value: Any, _: Json) -> Errors:
    """`jsonschema` would match keys with `re`. `matches` has a timeout, and releases the GIL."""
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
