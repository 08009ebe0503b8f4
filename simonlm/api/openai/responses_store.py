"""The latest responses, in memory, for `previous_response_id` and references to items."""

from dataclasses import dataclass

from cachetools import LRUCache

from simonlm.api.openai.responses_items import Item
from simonlm.errors import HistoryNotHeld
from simonlm.request import Json

ITEM_BYTES = 2000
"""What an item's objects take, beside its text."""


@dataclass(frozen=True)
class Kept:
    items: list[Item]
    size: int
    response: Json | None = None


class ResponseStore:
    def __init__(self, limit: int) -> None:
        self._kept: LRUCache[str, Kept] = LRUCache(limit, lambda kept: kept.size)

    def history(self, previous: str | None, items: list[Item]) -> list[Item]:
        earlier = self.get(previous, "previous_response_id").items if previous else []
        found = (self.get(i.id, "input").items if i.is_reference else [i] for i in items)
        return [*earlier, *(item for each in found for item in each)]

    def get(self, key: str, param: str) -> Kept:
        if key not in self._kept:
            raise HistoryNotHeld(
                f"{key!r:.100} is not held: only the latest responses are, in memory; "
                "send the whole conversation as `input`",
                param,
            )
        return self._kept[key]

    def put(self, history: list[Item], response: Json) -> None:
        output = [Item.model_validate(item) for item in response["output"]]
        entries = {item.id: Kept([item], _size([item])) for item in output}
        items = [*history, *output]
        entries[response["id"]] = Kept(items, _size(items) + len(str(response)), response)
        self._kept.update({k: v for k, v in entries.items() if v.size <= self._kept.maxsize})

    def remove(self, key: str) -> None:
        for item in (self._kept.pop(key).response or {}).get("output", ()):
            self._kept.pop(item["id"], None)


def _size(items: list[Item]) -> int:
    parts = (part for item in items for part in (*item.content, *item.summary, *item.output))
    rest = sum(ITEM_BYTES + len(item.input) + len(str(item.arguments)) for item in items)
    return rest + sum(len(part.text or "") for part in parts)
