"""The tools that Anthropic defines and the client runs. A request gives only a type and a name.

Claude has learnt their schemas, so any other model has to be shown them.
"""

from simonlm.request import Json

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
PAIR = {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 2}
EDITS = ["view", "create", "str_replace", "insert"]
EDIT_FIELDS = {"path": TEXT, "view_range": PAIR, "file_text": TEXT, "old_str": TEXT}
EDIT_FIELDS |= {"new_str": TEXT, "insert_line": INTEGER, "insert_text": TEXT}
HOW_TO_EDIT = (
    "`view` shows `path`, or its lines in `view_range`. `create` writes `file_text` to it. "
    "`str_replace` puts `new_str` in place of `old_str`, which must occur once. "
    "`insert` adds `insert_text` after line `insert_line`."
)


def _object(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


# The description and the schema of each, by its type without the date.
DEFINITIONS: dict[str, tuple[str, Json]] = {
    "bash": (
        "Run `command` in a shell that keeps its state between calls, or `restart` the shell.",
        _object({"command": TEXT, "restart": {"type": "boolean"}}),
    ),
    "text_editor": (
        f"Read and edit files. {HOW_TO_EDIT}",
        _object({"command": {"enum": EDITS}, **EDIT_FIELDS}, "command", "path"),
    ),
    "memory": (
        f"Keep notes between conversations, in files under /memories. {HOW_TO_EDIT} "
        "`delete` removes `path`, and `rename` moves `old_path` to `new_path`.",
        _object(
            {"command": {"enum": [*EDITS, "delete", "rename"]}, **EDIT_FIELDS}
            | {"old_path": TEXT, "new_path": TEXT},
            "command",
        ),
    ),
}


def definition_of(kind: str) -> tuple[str, Json] | None:
    """For a type such as `bash_20250124`. The computer tools need a model that sees images."""
    return DEFINITIONS.get(kind.rpartition("_")[0])
