"""The interface of a tool-call format: its markers, its grammar and its parser."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from decimal import Decimal

from simonlm.chat.lark import Lark, literal
from simonlm.chat.schemas.json_grammar import schema_expression
from simonlm.chat.tools.call_parser import CallParser, Steps
from simonlm.request import Json, ToolCall

Schemas = Mapping[str, Json]
"""Each tool's name, with the part of its argument schema that a grammar can enforce."""


class ToolCallFormat(ABC):
    opener: str
    """The marker that begins a call anywhere in the answer."""
    bare_opener = ""
    """Text that begins a call without `opener`, only at the start: Llama 3's `{"name": "`."""
    separator = ""
    """The text that begins each call after the first, if that is not the opener."""
    markers = ""
    """The call's other markup, concatenated. Any part of it may be a control token."""
    before_name: tuple[str, ...] = ()
    """The texts that may come between the opener and the tool's name, in their order."""
    after_name: tuple[str, ...]
    """The name ends at the first of these texts."""
    parallel = True
    allows_text_after = False
    """Whether text after a call belongs to the answer. If not, such text ends the reply."""
    opens_in_reasoning = True
    """Whether the opener also begins a call inside reasoning."""
    often_untagged = False
    """Whether some models leave out the tags, and write only the call's JSON."""

    @abstractmethod
    def write(self, call: ToolCall) -> str:
        """Render a call as the chat template does. Format detection looks for this text."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Schemas) -> str:
        """Return a Lark expression for one call, from after its opener to its end."""

    def parse(self, parser: CallParser, tools: Schemas) -> Steps[None]:
        """Parse a call that the grammar has allowed: set `parser.name` and emit the arguments."""
        for text in self.before_name:
            yield from parser.skip(text)
        parser.name = yield from parser.take_until(*self.after_name)
        yield from self.parse_arguments(parser, tools[parser.name])

    def parse_arguments(self, parser: CallParser, schema: Json) -> Steps[None]:
        """Parse what follows the name. In most formats, the arguments are the next JSON object."""
        yield from parser.take_until("{")
        yield from parser.emit_object()


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def constant_text(value: object) -> str:
    """An enum's value as JSON. A float has no exponent, which is how the engine respells one."""
    return f"{Decimal(repr(value)).normalize():f}" if isinstance(value, float) else dumps(value)


def name_and_arguments(lark: Lark, tools: Schemas, between: str) -> str:
    """Return a Lark expression for a tool's name, then `between`, then its arguments as JSON."""
    return lark.either(
        f"{literal(name)} {between} {lark.rule(schema_expression(schema))}"
        for name, schema in tools.items()
    )
