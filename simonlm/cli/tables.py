"""Rows, for a person or for a script."""

import json
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from simonlm.catalogue.progress import format_size
from simonlm.cli.terminal import printable


def show(rows: Sequence[dict[str, Any]], columns: Sequence[str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows))
        return
    table = Table(
        *(name.upper().replace("BYTES", "SIZE") for name in columns), box=None, pad_edge=False
    )
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(printable(_cell(name, row[name]))) for name in columns))
    console = Console()
    (console if console.is_terminal else Console(width=400)).print(table)


def _cell(column: str, value: Any) -> str:
    if value is None:
        return ""
    if column == "bytes":
        return format_size(value)
    return ", ".join(value) if isinstance(value, list | tuple) else str(value)
