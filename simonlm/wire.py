"""JSON from outside, a client's or an upstream's, as it is really sent."""

import json
import math
import re
from typing import Any, NoReturn

from pydantic import BaseModel, model_validator

SURROGATE = re.compile("[\ud800-\udfff]")


class Wire(BaseModel, allow_inf_nan=False):
    """`null` means absent, and unknown fields are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {key: value for key, value in given.items() if value is not None}
        return given


def parse_json(text: str, max_depth: int) -> Any:
    value = json.loads(text, strict=False, parse_constant=_no_nan, parse_float=_finite)
    return _clean(value, max_depth)


def _no_nan(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _no_nan(text[:50])


def _clean(value: Any, depth: int) -> Any:
    """Replace lone surrogates, which JavaScript makes when it cuts a string inside an emoji."""
    if isinstance(value, str):
        return value if value.isascii() else SURROGATE.sub("\ufffd", value)
    if not isinstance(value, dict | list):
        return value
    if not depth:
        raise RecursionError
    if isinstance(value, list):
        return [_clean(item, depth - 1) for item in value]
    return {_clean(key, 0): _clean(item, depth - 1) for key, item in value.items()}
