"""Parse untrusted JSON, from clients and upstreams, leniently and within memory limits."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import BaseModel, Field, model_validator

from simonlm.errors import BodyTooLarge

SURROGATE = re.compile("[\ud800-\udfff]")
MAX_SLICE_CHARS = 2**18
"""Text is scanned in slices of this size, since a regex or `str` call holds the GIL throughout."""

MAX_FIELDS = 1000

Element = TypeVar("Element")
Many = Annotated[list[Element], Field(fail_fast=True)]
"""A list whose validation stops at the first bad element. An error for each would fill memory."""


class JsonBudget:
    """Counts the JSON values of one request against limits, including JSON inside its strings.

    A value of a few bytes takes 30 to 1,000 once parsed, so a limit on bytes doesn't bound memory.
    """

    def __init__(self, max_values: int) -> None:
        self._limits = {
            "JSON values": max_values,
            "strings, arrays and objects": max_values // 4,
            "messages, content parts, calls and tools": max_values // 20,
        }
        self._remaining = dict(self._limits)

    def spend_on_text(self, text: str) -> None:
        """Count the values that `text` would parse to, without parsing it."""
        in_string, backslash = 0, ""
        for piece in _slices(text):
            piece = (backslash + piece).replace("\\\\", "").replace('\\"', "")
            backslash = "\\" if piece.endswith("\\") else ""
            between_quotes = piece.split('"')
            syntax = "".join(between_quotes[1::2] if in_string else between_quotes[::2])
            quotes = len(between_quotes) - 1
            closed_strings, in_string = divmod(quotes + in_string, 2)
            containers = syntax.count("[") + syntax.count("{")
            self._spend("strings, arrays and objects", closed_strings + containers)
            self._spend("JSON values", syntax.count(",") + containers)

    def spend_on_model(self) -> None:
        self._spend("messages, content parts, calls and tools", 1)

    def _spend(self, what: str, count: int) -> None:
        self._remaining[what] -= count
        if self._remaining[what] < 0:
            raise BodyTooLarge(
                f"the request has over {self._limits[what]:,} {what}; "
                "send less or raise max_json_values"
            )


_budget: ContextVar[JsonBudget | None] = ContextVar("budget", default=None)


@contextmanager
def budgeted(max_values: int) -> Iterator[None]:
    """Inside the block, `parse_json` and every `Wire` model spend from one `JsonBudget`."""
    token = _budget.set(JsonBudget(max_values))
    try:
        yield
    finally:
        _budget.reset(token)


class Wire(BaseModel, allow_inf_nan=False):
    """The base of models for untrusted JSON: `null` means absent, unknown fields are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if budget := _budget.get():
            budget.spend_on_model()
        if isinstance(given, dict):
            if len(given) > MAX_FIELDS:
                raise BodyTooLarge(f"an object has over {MAX_FIELDS:,} fields; send fewer")
            return {key: value for key, value in given.items() if value is not None}
        return given


def empty(kind: type, **options: Any) -> Any:
    """A default for models that come in thousands. pydantic deep-copies that of `Field([])`."""
    return Field(default_factory=kind, json_schema_extra={"default": kind()}, **options)


def parse_json(text: str, max_depth: int) -> Any:
    if budget := _budget.get():
        budget.spend_on_text(text)
    value = json.loads(
        text, strict=False, parse_constant=refuse_constant, parse_float=_finite, parse_int=_integer
    )
    return _normalise(value, max_depth)


def refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else refuse_constant(text[:50])


def _integer(text: str) -> int:
    """Wraps `int` in Python, so that `json.loads` can yield the GIL in a long list of numbers."""
    return int(text)


def _normalise(value: Any, depth: int) -> Any:
    """Check the depth, and replace the lone surrogates that JavaScript makes by cutting emoji."""
    if isinstance(value, str):
        if value.isascii() or not any(SURROGATE.search(piece) for piece in _slices(value)):
            return value
        return "".join(SURROGATE.sub("\ufffd", piece) for piece in _slices(value))
    if not isinstance(value, dict | list):
        return value
    if not depth:
        raise RecursionError
    if isinstance(value, list):
        return [_normalise(item, depth - 1) for item in value]
    return {_normalise(key, 0): _normalise(item, depth - 1) for key, item in value.items()}


def _slices(text: str) -> Iterator[str]:
    return (text[start : start + MAX_SLICE_CHARS] for start in range(0, len(text), MAX_SLICE_CHARS))
