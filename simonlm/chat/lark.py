"""Builds a grammar in llguidance's Lark syntax for one model's vocabulary.

The vocabulary-independent part is in `lark_rules.py`, because `schemas/` is built on that part.
"""

import re
from typing import TYPE_CHECKING

from simonlm.chat.lark_rules import Rules, literal
from simonlm.chat.schemas.json_grammar import schema_expression
from simonlm.request import Json

if TYPE_CHECKING:  # The sandbox imports this module, and saves 14 MB without numpy.
    from simonlm.engine.backend import Vocabulary

SPACE = r"/[ \n]{1,4}/"


class Lark(Rules):
    """Adds expressions for control tokens and JSON schemas to `Rules`."""

    def __init__(self, vocabulary: "Vocabulary") -> None:
        super().__init__()
        self._controls = vocabulary.control_tokens

    def text(self, text: str) -> str:
        """Match `text` literally and never as a control token, so it may come from a client."""
        return literal(text)

    def marker(self, marker: str) -> str:
        """Match markup such as `<tool_call>`. Parts that are control tokens match by token id."""
        controls = sorted((c for c in self._controls if c and c in marker), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, controls)) or '(?!)'})", marker)
        return " ".join(
            f"<[{self._controls[part]}]>" if part in controls else self.text(part)
            for part in parts
            if part
        )

    def text_through(self, marker: str) -> str:
        """Match any text up to and including the first `marker`."""
        if marker in self._controls:
            return f"/(?s:.+)/? {self.marker(marker)}"
        return self.rule(f"/(?s:.*)/ {self.text(marker)}", "[lazy]")

    def json(self, schema: Json) -> str:
        """Match the JSON that is valid under a schema from `enforceable_schema`."""
        return self.rule(schema_expression(schema))
