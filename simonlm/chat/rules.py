"""The rules of a grammar in llguidance's Lark, and whether llguidance can compile them."""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llguidance import LLMatcher

from simonlm.engine.grammar import LIMITS
from simonlm.request import Json

# With no free whitespace a model can't loop on it, and punctuation has one continuation.
LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}

# A rule's parameter has 64 bits: one for each key that has been written, and then a count of the
# members that are not required.
KEY_BITS = 52
COUNT = f"[{KEY_BITS}:64]"
UNNAMED_BEFORE_REQUIRED = 12
"""A model that has forgotten a required key would otherwise invent keys for ever."""
UNNAMED_BEFORE_NAMED = 100
"""Rules with a parameter are right-recursive, so the parser can't follow them much further."""


@dataclass(frozen=True)
class Members:
    """The contents of an object in any syntax. Each string is an expression."""

    named: Sequence[tuple[str, bool]]
    """Each named key with its value, and whether it is required."""
    unnamed: str
    """Any other key with its value. Empty if there may be none."""
    separator: str
    closer: str
    least: int = 0
    most: int | None = None


class Rules:
    """Methods return expressions, and collect the rules that those need."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._rules: list[str] = []

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(options)))

    def rule(self, body: str, options: str = "") -> str:
        name, new = self.name(body + options)
        if new:
            self.define(name + options, body)
        return name

    def terminal(self, body: str) -> str:
        """One lexeme. Unlike a rule, it may use `&` and `~`."""
        name, new = self.name(("terminal", body))
        if new:
            self.define(name.upper(), body)
        return name.upper()

    def name(self, key: object) -> tuple[str, bool]:
        """The rule that stands for `key`, and whether it is yet to be defined."""
        new = key not in self._names
        return self._names.setdefault(key, f"r{len(self._names)}"), new

    def define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def other_than(self, regex: str, texts: Iterable[str]) -> str:
        """A lexeme that matches the regular expression, but none of the texts."""
        taken = " | ".join(map(literal, texts))
        return self.terminal(f"{regex} & ~({taken})") if taken else regex

    def array(
        self, prefix: Sequence[str], others: str, separator: str, least: int, most: int | None
    ) -> str:
        """Items in square brackets. The array must end before an item whose expression is empty."""
        items = [*prefix, others]
        if "" in items:
            most = items.index("") if most is None else min(most, items.index(""))
        # The first item has no separator, so it is written out like those of the prefix.
        written = (prefix or [others])[:most]
        more = f"({separator} {others})"
        rest = repeated(more, least - len(written), most and most - len(written))
        for index, item in reversed(list(enumerate(written))):
            rest = f"{separator if index else ''} {item} {rest}"
            if index >= least:
                rest = self.rule(f"({rest})?")
        return f'"[" {rest} "]"'

    def members(self, members: Members, any_order: bool) -> str:
        """All that follows an object's opening."""
        return self._in_any_order(members) if any_order else self._in_order(members)

    def _in_order(self, members: Members) -> str:
        """The named keys as they are listed, then any others, then the closer.

        `least` and `most` are kept only if every named key is required.
        """
        separator, closer = members.separator, members.closer
        # These are built from the last key back. `first` may begin the object, `rest` continue it.
        first = rest = closer
        required = sum(required for _, required in members.named)
        most = None if members.most is None else members.most - required
        if members.unnamed and most != 0:
            least = max(0, members.least - len(members.named))
            more = f"({separator} {members.unnamed})"
            rest = f"{repeated(more, least, most)} {closer}"
            first = f"{members.unnamed} {repeated(more, least - 1, most and most - 1)} {closer}"
            first = first if least else self.either([first, closer])
        for member, is_required in reversed(members.named):
            if is_required:
                first, rest = f"{member} {rest}", f"{separator} {member} {rest}"
            else:
                onward = self.rule(f"{member} {rest}")
                first = self.either([onward, first])
                rest = self.either([f"{separator} {onward}", rest])
        return first

    def _in_any_order(self, members: Members) -> str:
        """Each named key at most once and the required ones for certain, then the closer.

        A key is offered only where the object can still be finished, so there is no dead end,
        and the last key that is left is forced. At most `KEY_BITS` keys may be required. Optional
        keys past that number have no bit, and may be repeated.
        """
        required = [member for member, is_required in members.named if is_required]
        optional = [member for member, is_required in members.named if not is_required]
        name, new = self.name(repr(members))
        if not new:
            return name
        member, extra, after = (f"{name}_{part}" for part in ("member", "extra", "after"))

        def once(bit: int, expression: str) -> str:
            if bit >= KEY_BITS:
                return f"{expression} {after}::_"
            return f"{expression} {after}::set_bit({bit}) %if bit_clear({bit})"

        least = max(0, members.least - len(required))
        most = None if members.most is None else members.most - len(required)
        room = len(optional) + (UNNAMED_BEFORE_NAMED if members.unnamed else 0)
        room = room if most is None else min(room, most)
        has_required = f"is_ones([0:{len(required)}])" if required else "true"
        has_room = f"lt({COUNT}, {room})"
        if members.unnamed and required:
            early = f"lt({COUNT}, {len(optional) + UNNAMED_BEFORE_REQUIRED})"
            has_room = f"and({has_room}, or({has_required}, {early}))"

        choices = [once(bit, expression) for bit, expression in enumerate(required)]
        extras = [once(bit, expression) for bit, expression in enumerate(optional, len(required))]
        if members.unnamed:
            extras.append(f"{members.unnamed} {after}::_")
        if room:
            self.define(f"{extra}::_", " | ".join(extras))
            choices.append(f"{extra}::incr({COUNT}) %if {has_room}")
        if not choices:
            self.define(name, members.closer)
            return name
        self.define(f"{member}::_", " | ".join(choices))

        ways_on = [
            f"{members.closer} %if and({has_required}, ge({COUNT}, {least}))",
            f"{members.separator} {member}::_ %if or(not({has_required}), {has_room})",
        ]
        if members.unnamed and most != room:
            more = f"({members.separator} {members.unnamed})"
            tail = repeated(more, max(1, least - room), most and most - room)
            ways_on.append(f"{tail} {members.closer} %if and({has_required}, ge({COUNT}, {room}))")
        self.define(f"{after}::_", " | ".join(ways_on))
        self.define(
            name, f"{member}::0" if required or least else f"{member}::0 | {members.closer}"
        )
        return name


def repeated(atom: str, least: int, most: int | None) -> str:
    if most == 0:
        return ""
    if most is None and least <= 0:
        return f"{atom}*"
    return f"{atom}{{{max(least, 0)},{'' if most is None else most}}}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_expression(schema: Json) -> str:
    """llguidance's own grammar for the schema, which keeps keys in the schema's order."""
    return "%json " + json.dumps({**schema, "x-guidance": LAYOUT}, ensure_ascii=False)


def compile_error(expression: str) -> str:
    """Why llguidance can't compile the expression; empty if it can."""
    grammar = f"start: {expression}"
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return messages[0].strip().partition("\n")[0] if failed else ""


def compiles(expression: str) -> bool:
    """The answer is remembered for a small expression, since many schemas share those."""
    return not (_remembered_problem if len(expression) < 2000 else compile_error)(expression)


_remembered_problem = functools.lru_cache(1024)(compile_error)
