"""An embedder's prompts: the texts that its makers put before a query, a passage and so on."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from simonlm.catalogue.entries import ModelEntry
from simonlm.errors import BadRequest, ModelError
from simonlm.queries import Embed

PROMPTS_KEY, DEFAULT_KEY = "simonlm.prompts", "simonlm.default_prompt_name"
"""The GGUF keys in which our converter keeps the makers' prompts."""

QUERY, PASSAGE = "query", "passage"
INPUT_KINDS = {
    QUERY: ("search_query", "retrieval.query", "retrieval_query"),
    PASSAGE: (
        *("document", "search_document", "corpus"),
        *("retrieval.passage", "retrieval_document"),
    ),
    "similarity": ("text-matching", "semantic_similarity", "sts"),
    "classification": (),
    "clustering": ("separation",),
}
"""Each kind of input, with its other names at Cohere, Jina, Voyage, Nomic and Google."""

_WEB_SEARCH = "Instruct: Given a web search query, retrieve relevant passages that answer the query"
KNOWN: dict[str, dict[str, str]] = {
    r"e5-large-instruct|e5-mistral": {QUERY: f"{_WEB_SEARCH}\nQuery: "},
    r"e5-(small|base|large)": {**dict.fromkeys(INPUT_KINDS, "query: "), PASSAGE: "passage: "},
    r"nomic-embed-text": {
        QUERY: "search_query: ",
        PASSAGE: "search_document: ",
        "classification": "classification: ",
        "clustering": "clustering: ",
    },
    r"bge-(small|base|large)-en|mxbai-embed-large": {
        QUERY: "Represent this sentence for searching relevant passages: "
    },
    r"qwen3-embedding": {QUERY: f"{_WEB_SEARCH}\nQuery:"},
    r"embeddinggemma": {QUERY: "task: search result | query: ", PASSAGE: "title: none | text: "},
}
"""Prompts by a pattern of the model's name, for those that a GGUF doesn't carry."""
INSTRUCTION = re.compile(r"(?<=^Instruct: ).*(?=\nQuery:)")


class Prompt(NamedTuple):
    text: str = ""
    warnings: tuple[str, ...] = ()


def known_prompts(names: Iterable[str | None]) -> dict[str, str]:
    """The prompts for the first of a model's names that belongs to a known family."""
    for name in filter(None, names):
        for pattern, prompts in KNOWN.items():
            if re.search(rf"\b(?:{pattern})", re.sub(r"[ _]", "-", name.lower())):
                return prompts
    return {}


@dataclass(frozen=True)
class Prompts:
    model: str
    by_kind: Mapping[str, str] = field(default_factory=dict)
    default: str = ""
    """The kind of an input whose request doesn't say."""

    @classmethod
    def of(cls, name: str, entry: ModelEntry, metadata: Mapping[str, str]) -> Self:
        """The entry's prompts override those in the GGUF, or else those known by its name."""
        names = [metadata.get("general.name"), entry.repo, entry.convert_from, entry.model]
        names += [] if any(names) else [name]  # Users give a model another's name to suit an app.
        if path := entry.path:
            # A converted file is `OWNER--REPO/QUANT.gguf`.
            names += [path.name, path.parent.name if "--" in path.parent.name else None]
        try:
            makers = dict(json.loads(metadata.get(PROMPTS_KEY, "{}")))
        except (ValueError, TypeError):
            raise ModelError(f"the GGUF's `{PROMPTS_KEY}` is damaged; convert it again") from None
        listed = [*(makers or known_prompts(names)).items(), *entry.prompts.items()]
        default = entry.input_type or metadata.get(DEFAULT_KEY, "")
        return cls(name, {_kind(key): str(text) for key, text in listed}, default)

    def for_request(self, request: Embed) -> Prompt:
        """What goes before each of the request's texts."""
        name = request.prompt_name or ("" if request.instruction else self.default)
        prompt = self._named(name, request.prompt_param) if name else self._unnamed(request)
        text = prompt.text
        if instruction := request.instruction:
            template = text if name else self.by_kind.get(QUERY, "")
            if slot := INSTRUCTION.search(template):
                text = template[: slot.start()] + instruction + template[slot.end() :]
            else:
                text += instruction if instruction[-1].isspace() else f"{instruction} "
        if text and not all(isinstance(given, str) for given in request.inputs):
            return Prompt(text, (*prompt.warnings, "token ids get no prompt; send their text"))
        return Prompt(text, prompt.warnings)

    def _named(self, name: str, param: str) -> Prompt:
        kind = _kind(name)
        if kind in self.by_kind:
            return Prompt(self.by_kind[kind])
        if kind == PASSAGE and QUERY in self.by_kind:  # Many models mark only their queries.
            return Prompt()
        problem = f"{self.model} has no prompt for the `{param}` {name!r:.50}"
        if self.by_kind and kind not in INPUT_KINDS:
            raise BadRequest(f"{problem}; use {', '.join(self.by_kind)}", param)
        advice = "if its makers give one, set `prompts` in models.toml"
        return Prompt("", (f"{problem}, so the text was embedded as it is; {advice}",))

    def _unnamed(self, request: Embed) -> Prompt:
        """Warn if the model wants a prompt on every text, and the client hasn't written one."""
        prompts = tuple(filter(None, self.by_kind.values()))
        bare = any(
            isinstance(text, str) and not text.startswith(prompts) for text in request.inputs
        )
        if self.by_kind.get(PASSAGE) and bare and not request.instruction:
            advice = "set `input_type` to query or passage, in the request or in models.toml"
            return Prompt("", (f"{self.model} is trained with prompts and got none; {advice}",))
        return Prompt()


def _kind(name: str) -> str:
    name = name.lower()
    return next((kind for kind, others in INPUT_KINDS.items() if name in others), name)
