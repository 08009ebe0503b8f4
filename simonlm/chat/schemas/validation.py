"""What `jsonschema` says of a schema, and of a reply."""

import json
from collections.abc import Iterator
from typing import Any

import regex
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, validators
from jsonschema.exceptions import SchemaError, ValidationError, best_match
from jsonschema.protocols import Validator
from referencing import Registry

from simonlm.request import Json

DRAFTS: tuple[type[Validator], ...] = (Draft202012Validator, Draft7Validator, Draft4Validator)
PATTERN_SECONDS = 1.0


class InvalidSchema(Exception):
    pass


def draft_of(schema: Json) -> type[Validator]:
    """The draft that the schema declares, or else the newest under which it is valid."""
    declared = [validators.validator_for(schema)] if isinstance(schema.get("$schema"), str) else []
    errors = []
    for draft in dict.fromkeys([*declared, *DRAFTS]):
        try:
            # The format check would refuse a pattern that only Python's `re` doesn't know.
            draft.check_schema(schema, format_checker=None)  # type: ignore[call-arg]
            return draft
        except SchemaError as error:
            errors.append(error)
    raise InvalidSchema(f"at {errors[0].json_path:.200}, {errors[0].message:.200}")


def violation(text: str, schema: Json) -> str | None:
    """How the JSON text breaks the schema, if it does."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return "is not complete JSON"
    try:
        draft = validators.extend(draft_of(schema), {"pattern": _pattern})  # type: ignore[no-untyped-call]
        # Unlike the default registry, an empty one never fetches a `$ref`.
        validator = draft({k: v for k, v in schema.items() if k != "$schema"}, registry=Registry())
        error = best_match(validator.iter_errors(value))
    except Exception as failure:  # A tool's schema that isn't strict can be anything.
        return f"could not be checked against its schema ({failure!s:.200})"
    # The message is left out: it quotes the reply, and a warning is logged.
    return error and f"breaks `{error.validator}` at {error.json_path:.200}"


def _pattern(_: Validator, pattern: str, value: Any, __: Json) -> Iterator[ValidationError]:
    """`re` can take years over a pattern, and holds the GIL meanwhile."""
    if isinstance(value, str) and not regex.search(
        pattern, value, timeout=PATTERN_SECONDS, concurrent=True
    ):
        yield ValidationError("doesn't match the pattern")
