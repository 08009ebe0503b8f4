"""The latest responses, in memory, for `previous_response_id` and references to items.

They are kept as encoded JSON, so that their size is known exactly and a history built from them is
parsed under the same limits as one that a client sends in full.
"""

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from cachetools import LRUCache

from simonlm.api.encoding import to_json
from simonlm.api.openai.responses_request import Item, new_id
from simonlm.errors import BadRequest, HistoryNotHeld
from simonlm.request import Json

OVERHEAD_BYTES = 300
"""The memory that Python's objects take for each item and each record, besides the text."""


@dataclass(frozen=True, slots=True)
class StoredItem:
    id: str
    json: bytes


@dataclass(frozen=True)
class StoredRecord:
    """A response with its whole conversation, or one item of a response's output."""

    inputs: tuple[StoredItem, ...]
    outputs: tuple[StoredItem, ...]
    response: bytes = b""

    @property
    def size(self) -> int:
        items = (*self.inputs, *self.outputs)
        text = sum(len(item.json) + 4 * len(item.id) for item in items) + len(self.response)
        return text + OVERHEAD_BYTES * (len(items) + 1)


class ResponseStore:
    """A thread-safe LRU cache, limited in bytes."""

    def __init__(self, max_bytes: int) -> None:
        self._stored: LRUCache[str, StoredRecord] = LRUCache(max_bytes, lambda stored: stored.size)
        self._lock = threading.Lock()

    def history(self, previous: str | None, items: Sequence[Item], limit: int) -> list[StoredItem]:
        """The previous response's conversation and then `items`, with references resolved."""
        history = self._conversation(previous, "previous_response_id") if previous else []
        for item in items:
            if item.is_reference:
                history += self._conversation(item.id, "input")
            else:
                history.append(StoredItem(item.id or new_id("item"), to_json(item.as_sent)))
            if len(history) > limit:
                raise BadRequest(
                    f"`input` makes a conversation of over {limit:,} items; "
                    "send fewer or raise max_messages",
                    "input",
                )
        return history

    def get(self, key: str, param: str) -> StoredRecord:
        with self._lock:
            stored = self._stored.get(key)
        if stored is None:
            raise HistoryNotHeld(
                f"{key[:100]!r} is not held: only the latest responses are, in memory; "
                "send the whole conversation as `input`",
                param,
            )
        return stored

    def put(self, history: Sequence[StoredItem], response: Json) -> None:
        outputs = tuple(StoredItem(item["id"], to_json(item)) for item in response["output"])
        records = {item.id: StoredRecord((), (item,)) for item in outputs}
        records[response["id"]] = StoredRecord(tuple(history), outputs, to_json(response))
        fitting = {key: new for key, new in records.items() if new.size <= self._stored.maxsize}
        with self._lock:
            self._stored.update(fitting)

    def remove(self, key: str) -> None:
        with self._lock:
            if stored := self._stored.pop(key, None):
                for item in stored.outputs:
                    self._stored.pop(item.id, None)

    def _conversation(self, key: str, param: str) -> list[StoredItem]:
        stored = self.get(key, param)
        return [*stored.inputs, *stored.outputs]


def expand_item(item: StoredItem) -> Json:
    """An input item in the full form that `input_items` gives, however briefly it was sent."""
    full: Json = {"status": "completed", **json.loads(item.json), "id": item.id}
    if "role" in full:
        full["type"] = "message"
        if isinstance(text := full.get("content"), str):
            if full["role"] == "assistant":
                full["content"] = [{"type": "output_text", "text": text, "annotations": []}]
            else:
                full["content"] = [{"type": "input_text", "text": text}]
    return full
