"""What there is to know about one way of writing tool calls."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping

from simonlm.chat.lark import Lark
from simonlm.chat.tools.call_parser import CallParser, Steps
from simonlm.request import Json, ToolCall

Schemas = Mapping[str, Json]
"""Each tool's enforceable schema, by its name."""


class ToolCallFormat(ABC):
    opener: str
    """It begins a call, anywhere in the answer."""
    bare_opener = ""
    """It begins a call too, but only at the answer's start."""
    separator = ""
    """It begins each call after the first, if the opener doesn't."""
    markers = ""
    """Whatever else in a call may be a control token."""
    parallel = True
    speaks_after = False
    """Whether text after a call is part of the answer, and not a model that failed to stop."""
    ends_thought = True
    """Whether the opener begins a call inside a thought too."""
    often_untagged = False
    """Whether some models leave out the tags, and write only the call's JSON."""

    @abstractmethod
    def write(self, call: ToolCall) -> str:
        """As the model's template does. That is also how the format is recognised."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Schemas) -> str:
        """An expression for one call, from after its opener to its end."""

    @abstractmethod
    def read(self, text: CallParser, tools: Schemas) -> Steps[None]:
        """Set the name and emit the arguments, from text that the grammar has allowed."""


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def named_json(lark: Lark, tools: Schemas, between: str) -> str:
    """An expression for a tool's name, then `between`, then its arguments as JSON."""
    return lark.either(
        f"{lark.text(name)} {between} {lark.json(schema)}" for name, schema in tools.items()
    )
