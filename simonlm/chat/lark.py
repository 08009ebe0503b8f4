"""Writing a grammar in llguidance's Lark, for one vocabulary."""

import json
import re
from collections.abc import Iterable

from simonlm.engine.backend import Vocabulary
from simonlm.request import Json

# With no free whitespace a model can't loop on it, and punctuation has one continuation.
LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
SPACE = r"/[ \n]{1,4}/"


class Lark:
    """Methods return expressions, and collect the rules that those need."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._controls = vocabulary.controls
        self._names: dict[object, str] = {}
        self._rules: list[str] = []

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
        return self.rule(json_expression(schema))

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(options)))

    def rule(self, body: str, options: str = "") -> str:
        name, new = self.name(body + options)
        if new:
            self.define(name + options, body)
        return name

    def name(self, key: object) -> tuple[str, bool]:
        """The rule that stands for `key`, and whether it is yet to be defined."""
        new = key not in self._names
        return self._names.setdefault(key, f"r{len(self._names)}"), new

    def define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_expression(schema: Json) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": LAYOUT}, ensure_ascii=False)
