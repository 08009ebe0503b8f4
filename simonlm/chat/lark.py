"""Writing a grammar in llguidance's Lark, for one vocabulary."""

import re

from simonlm.chat.rules import Rules, literal
from simonlm.chat.schemas.json_grammar import schema_expression
from simonlm.engine.backend import Vocabulary
from simonlm.request import Json

SPACE = r"/[ \n]{1,4}/"


class Lark(Rules):
    """Methods return expressions, and collect the rules that those need."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._controls = vocabulary.control_tokens

    def text(self, text: str) -> str:
        """Exactly this text, which the client chose."""
        return literal(text)

    def marker(self, marker: str) -> str:
        """A format's own text. One vocabulary has a control token where another has letters."""
        controls = sorted((c for c in self._controls if c and c in marker), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, controls)) or '(?!)'})", marker)
        return " ".join(
            f"<[{self._controls[part]}]>" if part in controls else self.text(part)
            for part in parts
            if part
        )

    def text_through(self, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        if marker in self._controls:
            return f"/(?s:.+)/? {self.marker(marker)}"
        return self.rule(f"/(?s:.*)/ {self.text(marker)}", "[lazy]")

    def json(self, schema: Json) -> str:
        """JSON that fits an enforceable schema."""
        return self.rule(schema_expression(schema))
