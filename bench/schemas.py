"""Counts how our grammar and output validation treat the instances of two public schema suites.

    python -m bench.schemas JSON-Schema-Test-Suite jsonschemabench

The arguments are checkouts of json-schema-org/JSON-Schema-Test-Suite and of
guidance-ai/jsonschemabench, whose `maskbench/data` holds the schemas with their instances. No model
is needed: each instance is written as a model must write it, and fed to the grammar byte by byte.
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from llguidance import LLMatcher, LLTokenizer

from simonlm.chat.lark import Lark
from simonlm.chat.schemas.enforceable import enforceable_schema
from simonlm.chat.schemas.json_grammar import schema_expression
from simonlm.chat.schemas.string_keywords import ENFORCED_FORMATS
from simonlm.chat.schemas.validation import violation
from simonlm.engine.grammar import LIMITS
from simonlm.errors import BadRequest
from simonlm.request import Json, Schema

FORMATS = sorted(name for name in ENFORCED_FORMATS if not name.removeprefix("uuid").isdigit())
"""The suite has no file for Pydantic's formats, such as `uuid4`."""
BYTE_TOKENIZER = LLTokenizer("byte")
LOSSY_KEY_ORDER = "valid, rejected for its key order, where a key could be lost"
FORCED_KEY_ORDER = "valid, rejected for its key order, but all keys are required and so forced"


@dataclass(frozen=True)
class Group:
    name: str
    schema: Any
    tests: list[Json]


def suite_groups(files: list[Path]) -> Iterator[Group]:
    for file in files:
        for group in json.loads(file.read_text()):
            yield Group(f"{file.stem}: {group['description']}", group["schema"], group["tests"])


def jsonschemabench_groups(checkout: Path, count: int, seed: int) -> Iterator[Group]:
    files = sorted((checkout / "maskbench" / "data").glob("*.json"))
    for file in random.Random(seed).sample(files, count):
        record = json.loads(file.read_text())
        yield Group(file.stem, record["schema"], record.get("tests", []))


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def allows(matcher: LLMatcher, text: str) -> bool:
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()


class KeyOrderSearch:
    """A search for an order of an instance's keys that the grammar allows.

    The search consults only the grammar, so it needs no knowledge of schema keywords.
    """

    def __init__(self, matcher: LLMatcher, instance: Any) -> None:
        self._tries_left = 20_000
        self.lossy = False
        """Whether a key was reordered in an object where the grammar offered a choice.

        A model that writes keys in the instance's order could then skip one and never get it back.
        """
        ends = (lossy for end, lossy in self._states_after(matcher, instance) if end.is_accepting())
        lossy = next(ends, None)
        self.found = lossy is not None
        self.lossy = bool(lossy)

    def _consume(self, matcher: LLMatcher, text: str) -> LLMatcher | None:
        self._tries_left -= 1
        tokens = list(text.encode(errors="replace"))
        if self._tries_left < 0 or matcher.validate_tokens(tokens) < len(tokens):
            return None
        copy = matcher.deep_copy()
        return copy if copy.consume_tokens(tokens) else None

    def _states_after(self, matcher: LLMatcher, value: Any) -> Iterator[tuple[LLMatcher, bool]]:
        """Yield each grammar state that can follow the value, and whether its path was `lossy`."""
        if isinstance(value, dict):
            pairs = [(f"{to_json(key)}: ", item) for key, item in value.items()]
            if inside := self._consume(matcher, "{"):
                yield from self._members(inside, pairs, "", "}", moved=False, branched=False)
        elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
            if inside := self._consume(matcher, "["):
                items = [("", item) for item in value]
                yield from self._members(inside, items, "", "]", moved=False, branched=False)
        elif after := self._consume(matcher, to_json(value)):
            yield after, False

    def _members(
        self,
        matcher: LLMatcher,
        pairs: list[tuple[str, Any]],
        comma: str,
        closer: str,
        moved: bool,
        branched: bool,
    ) -> Iterator[tuple[LLMatcher, bool]]:
        """Like `_states_after`, for the remaining `pairs` of an object or items of an array.

        So far in this object, `moved` says whether a key was reordered, and `branched` whether the
        grammar offered a choice of what comes next.
        """
        if not pairs:
            branched = branched or bool(self._consume(matcher, comma or '"'))
            if after := self._consume(matcher, closer):
                yield after, moved and branched
            return
        for index, (key, item) in enumerate(pairs if closer == "}" else pairs[:1]):
            if not (before := self._consume(matcher, comma + key)):
                continue
            branched_here = (
                branched
                or bool(self._consume(matcher, closer))
                or not self._forces(matcher, comma, key)
            )
            rest = pairs[:index] + pairs[index + 1 :]
            for after, lossy in self._states_after(before, item):
                for end, rest_lossy in self._members(
                    after, rest, ", ", closer, moved or index > 0, branched_here
                ):
                    yield end, lossy or rest_lossy

    def _forces(self, matcher: LLMatcher, comma: str, key: str) -> bool:
        state = self._consume(matcher, comma) if comma else matcher
        return bool(state) and state.compute_ff_bytes().startswith(key.encode(errors="replace"))


def allow_extra_keys(node: Any) -> Any:
    """A copy of the schema with every `"additionalProperties": false` removed, at any depth."""
    if isinstance(node, list):
        return [allow_extra_keys(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        k: allow_extra_keys(v) for k, v in node.items() if (k, v) != ("additionalProperties", False)
    }


def rejection_cause(matcher: LLMatcher, enforced: Json, schema: Json, instance: Any) -> str:
    """Why the grammar rejects a valid instance."""
    if (search := KeyOrderSearch(matcher, instance)).found:
        return LOSSY_KEY_ORDER if search.lossy else FORCED_KEY_ORDER
    if "`format`" in (violation(to_json(instance), schema) or ""):
        return "valid, rejected for a format that the collection takes for an annotation"
    try:
        fits, fits_open = (
            Draft202012Validator(s).is_valid(instance)
            for s in (enforced, allow_extra_keys(enforced))
        )
    except Exception:  # Python's `re` can't compile one of the schema's patterns.
        fits = fits_open = True
    if fits:
        return "valid, rejected for how a number or a string is written"
    if fits_open:
        return "valid, rejected for a key outside `properties`"
    return "valid, rejected as no object, or by another narrowing"


def outcomes(group: Group, shuffle: random.Random | None) -> Iterator[tuple[str, Any]]:
    schema = group.schema if isinstance(group.schema, dict) else {"allOf": [group.schema]}
    try:
        enforced = enforceable_schema(Schema(schema), "schema")
    except BadRequest as error:
        for test in group.tests:
            yield f"{'valid' if test['valid'] else 'invalid'}, its schema is refused", str(error)
        return
    lark = Lark({})
    grammar = lark.grammar(lark.rule(schema_expression(enforced)))
    matcher = LLMatcher(BYTE_TOKENIZER, grammar, log_level=0, limits=LIMITS)
    for test in group.tests:
        instance = shuffled(test["data"], shuffle) if shuffle else test["data"]
        text = to_json(instance)
        if not allows(matcher, text):
            valid = test["valid"]
            yield (
                rejection_cause(matcher, enforced, schema, instance)
                if valid
                else "invalid, rejected",
                text,
            )
        elif warning := violation(text, schema):
            yield (
                "valid, warned of" if test["valid"] else "invalid, warned of",
                f"{warning}: {text}",
            )
        else:
            yield "valid, accepted" if test["valid"] else "invalid, passed unwarned", text


def shuffled(value: Any, rng: random.Random) -> Any:
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("suite", type=Path)
    parser.add_argument("jsonschemabench", type=Path)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shuffle", action="store_true", help="shuffle the keys of every object")
    parser.add_argument("--list", default="", help="list the instances whose outcome has this text")
    options = parser.parse_args()
    draft = options.suite / "tests" / "draft2020-12"
    collections = {
        "Test suite": suite_groups(sorted(draft.glob("*.json"))),
        "Its formats": suite_groups([draft / "optional" / "format" / f"{f}.json" for f in FORMATS]),
        "jsonschemabench": jsonschemabench_groups(
            options.jsonschemabench, options.count, options.seed
        ),
    }
    shuffle = random.Random(options.seed) if options.shuffle else None
    counts: dict[str, Counter[str]] = {name: Counter() for name in collections}
    for name, groups in collections.items():
        for group in groups:
            for outcome, detail in outcomes(group, shuffle):
                counts[name][outcome] += 1
                if options.list and options.list in outcome:
                    print(f"{outcome} | {group.name} | {detail:.200}")
    print(f"| Instances | {' | '.join(counts)} |\n{'| --- ' * (len(counts) + 1)}|")
    seen = {LOSSY_KEY_ORDER, FORCED_KEY_ORDER, "invalid, passed unwarned"}.union(*counts.values())
    for outcome in sorted(seen, key=lambda text: (text.startswith("invalid"), text)):
        print(f"| {outcome} | {' | '.join(str(count[outcome]) for count in counts.values())} |")


if __name__ == "__main__":
    main()
