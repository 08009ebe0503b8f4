"""The accuracy benchmark's questions, each with a way to tell whether a reply is right.

Those about tools are the Berkeley Function Calling Leaderboard's (Apache 2.0), with its answers.
The others are generated from a few facts, so their answers are known.
"""

import hashlib
import json
import random
import re
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import permutations, product
from pathlib import Path
from typing import Any

from bench import forms
from bench.client import NO_REASONING, Body
from scripts.install import CACHE, pip

BFCL_VERSION = "2026.3.23"
BFCL_SHA256 = "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a"
BFCL_COUNTS = {"simple_python": 120, "multiple": 50, "parallel": 40, "irrelevance": 30}
BFCL_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
OMITTED = ""
"""Among a parameter's accepted values, this one means that it may be left out."""

Calls = list[tuple[str, Any]]


@dataclass(frozen=True)
class Question:
    id: str
    fields: Body
    is_right: Callable[[Any], bool]
    """Takes the reply's calls if the question has tools, and otherwise its parsed JSON."""


def tool_calls() -> list[Question]:
    questions = []
    with zipfile.ZipFile(_bfcl_wheel()) as wheel:

        def rows(name: str) -> list[Body]:
            return list(map(json.loads, wheel.read(f"bfcl_eval/data/{name}.json").splitlines()))

        for category, count in BFCL_COUNTS.items():
            name = f"BFCL_v4_{category}"
            answered = [] if category == "irrelevance" else rows(f"possible_answer/{name}")
            answers = {row["id"]: row["ground_truth"] for row in answered}
            for row in random.Random(0).sample(rows(name), count):
                tools = [{"type": "function", "function": _typed(f)} for f in row["function"]]
                fields = {"messages": row["question"][0], "tools": tools}
                check = partial(_calls_match, answers.get(row["id"], []))
                questions.append(Question(row["id"], fields | {"parallel_tool_calls": True}, check))
    return questions


def json_mode(count: int = 100) -> list[Question]:
    questions = []
    for number in range(count):
        text, value = _record(number)
        prompt = f"Give me JSON with the keys {', '.join(value)}: {text}"
        questions.append(_json_question(f"json_{number}", prompt, value, {"type": "json_object"}))
    return questions


def extraction(count: int = 100) -> list[Question]:
    questions = []
    for number in range(count):
        text, value = _record(1000 + number)
        prompt = f"{text}\nExtract {', '.join(value)} as JSON."
        asked = {"type": "json_schema", "json_schema": {"name": "x", "schema": _schema_of(value)}}
        questions.append(_json_question(f"extraction_{number}", prompt, value, asked))
    return questions


def filled_forms(kinds: list[forms.Kind], count: int = 12) -> list[Question]:
    questions = []
    for kind, number in product(kinds, range(count)):
        form = kind(random.Random(1000 + number))
        asked = {"type": "json_schema", "json_schema": {"name": "x", "schema": form.schema}}
        fields = {"messages": [{"role": "user", "content": form.text}], "response_format": asked}
        name, check = f"form{kind.__name__}_{number}", partial(_has_facts, form.answer)
        questions.append(Question(name, fields | NO_REASONING, check))
    return questions


def _json_question(name: str, prompt: str, value: Body, response_format: Body) -> Question:
    fields = {"messages": [{"role": "user", "content": prompt}], "response_format": response_format}
    return Question(name, fields, partial(_same_facts, value))


def _record(number: int) -> tuple[str, Body]:
    """A sentence, and its facts. Some have accents, slashes, decimals, a sign or a list."""
    rng = random.Random(number)
    name = rng.choice(["Ana", "Zoë", "Tomás", "Mei", "Kofi", "Søren", "Ingrid", "Ravi"])
    city = rng.choice(["Porto", "Kraków", "Osaka", "São Paulo", "Accra", "Zürich", "Leeds"])
    dish = rng.choice(["crème brûlée", "lentil soup", "jalapeño bread", "apple pie", "rösti"])
    things = rng.sample(["eggs", "flour", "salt", "butter", "rice", "lemons", "honey"], 3)
    age, price, cold = rng.randint(18, 90), rng.randint(150, 2500) / 100, -rng.randint(1, 25)
    link = f"https://example.org/{things[0]}/{age}"
    records = [
        (f"{name} is {age} and lives in {city}.", {"name": name, "age": age, "city": city}),
        (f"The {dish} costs {price} euros.", {"dish": dish, "price": price}),
        (f"It is {cold} degrees in {city} today.", {"city": city, "temperature": cold}),
        (f"{name} bought {', '.join(things)}.", {"name": name, "items": things}),
        (f"{name} wrote the page {link} last week.", {"author": name, "url": link}),
    ]
    return records[number % len(records)]


def _schema_of(value: Any) -> Body:
    if isinstance(value, dict):
        properties = {key: _schema_of(item) for key, item in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}
    if isinstance(value, list):
        return {"type": "array", "items": _schema_of(value[0])}
    return {"type": {str: "string", int: "integer", float: "number"}[type(value)]}


def _same_facts(expected: Any, given: Any) -> bool:
    """Case doesn't count, nor do quotes around a number, since JSON mode names no types."""
    if isinstance(expected, dict):
        same_keys = isinstance(given, dict) and given.keys() == expected.keys()
        return same_keys and all(_same_facts(expected[key], given[key]) for key in expected)
    if isinstance(expected, list):
        same_length = isinstance(given, list) and len(given) == len(expected)
        return same_length and all(map(_same_facts, expected, given))
    return given == expected or str(given).casefold() == str(expected).casefold()


def _has_facts(expected: Body, given: Any) -> bool:
    return isinstance(given, dict) and all(
        key in given and _same_facts(value, given[key]) for key, value in expected.items()
    )


def _calls_match(expected: list[Body], calls: Calls) -> bool:
    """As on the leaderboard, the calls may come in any order."""
    return len(calls) == len(expected) and any(
        all(
            name in wanted and _is_accepted(wanted[name], arguments)
            for wanted, (name, arguments) in zip(expected, order, strict=True)
        )
        for order in permutations(calls)
    )


def _is_accepted(accepted: Any, given: Any) -> bool:
    """An object in an answer lists the accepted values of each key."""
    if isinstance(accepted, dict):
        if not isinstance(given, dict) or given.keys() - accepted.keys():
            return False
        return all(
            any(_is_accepted(each, given[key]) for each in values)
            if key in given
            else OMITTED in values
            for key, values in accepted.items()
        )
    if isinstance(accepted, list):
        same_length = isinstance(given, list) and len(given) == len(accepted)
        return same_length and all(map(_is_accepted, accepted, given))
    if isinstance(accepted, str) and isinstance(given, str):
        return _without_punctuation(given) == _without_punctuation(accepted)
    return given == accepted and isinstance(given, bool) == isinstance(accepted, bool)


def _without_punctuation(text: str) -> str:
    return re.sub(r"[ ,./\-_*^]", "", text).lower()


def _typed(node: Any) -> Any:
    """Replace the leaderboard's Python types, which llama-server refuses, with JSON Schema's."""
    if isinstance(node, list):
        return list(map(_typed, node))
    if not isinstance(node, dict):
        return node
    return {
        key: BFCL_TYPES.get(value, value)
        if key == "type" and isinstance(value, str)
        else _typed(value)
        for key, value in node.items()
    }


def _bfcl_wheel() -> Path:
    """The wheel is only read as an archive, so none of its dependencies is needed."""
    wheel = CACHE / f"bfcl_eval-{BFCL_VERSION}-py3-none-any.whl"
    if not wheel.exists():
        arguments = ["download", "--no-deps", "-d", CACHE, f"bfcl-eval=={BFCL_VERSION}"]
        pip(Path(sys.executable), arguments, "can't download bfcl-eval; check the network")
    if hashlib.sha256(wheel.read_bytes()).hexdigest() != BFCL_SHA256:
        sys.exit(f"error: {wheel} has another hash than the pinned one; remove it")
    return wheel
