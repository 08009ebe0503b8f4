"""A `tokenizer.json` in GGUF's terms."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import gguf

from simonlm.catalogue.convert import sentencepieces
from simonlm.catalogue.convert.sentencepieces import Row
from simonlm.errors import ModelError

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

# llama.cpp has each way of splitting text built in, under a name. With the wrong name the
# model still runs, only worse, so a way that isn't listed is refused.
SPLITTERS = {
    ("ByteLevel with words",): "gpt-2",
    ("single Digits", "ByteLevel with words"): "smollm",
    (_WORDS + r"\p{N}" + _REST, "ByteLevel"): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _REST, "ByteLevel"): "llama-bpe",
}
# Llama 3's splitter has a second name, which puts no BOS token in front.
WITHOUT_BOS = {"llama-bpe": "smaug-bpe"}


NORMAL, CONTROL = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL


@dataclass(frozen=True)
class Tokenizer:
    kind: Literal["gpt2", "bert", "llama"]
    splitter: str
    rows: list[Row]
    special: gguf.SpecialVocab
    adds_space: bool | None = None

    def write(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model(self.kind)
        writer.add_tokenizer_pre(self.splitter)
        writer.add_token_list([text for text, _, _ in self.rows])
        writer.add_token_types([kind for _, kind, _ in self.rows])
        if self.kind == "llama":
            writer.add_token_scores([score for _, _, score in self.rows])
        if self.adds_space is not None:
            writer.add_add_space_prefix(self.adds_space)
        if self.kind == "bert":
            writer.add_token_type_count(2)
        self.special.add_to_gguf(writer, quiet=True)


def read_tokenizer(folder: Path, size: int) -> Tokenizer:
    described = _read_json(folder / "tokenizer.json")
    model = described.get("model", {})
    spaced = model.get("byte_fallback") and model.get("type", "BPE") == "BPE"
    if (spaced or not described) and (folder / "tokenizer.model").exists():
        return _sentencepiece(
            sentencepieces.from_model(folder / "tokenizer.model"), folder, described, size
        )
    if spaced:
        return _sentencepiece(sentencepieces.from_json(model), folder, described, size)
    if not described:
        raise ModelError(f"{folder} has no tokenizer.json; add it, or use a GGUF of this model")
    known = {i: (text, NORMAL, 0.0) for text, i in dict(model["vocab"]).items()}
    if described["model"].get("type") == "WordPiece":
        rows = _word_pieces(described, _with_added(known, folder, described, size))
        return Tokenizer("bert", "bert-bge", rows, gguf.SpecialVocab(folder))
    splitter = _recognise(described)
    special = gguf.SpecialVocab(folder, load_merges=True)
    if not special.add_special_token.get("bos"):
        splitter = WITHOUT_BOS.get(splitter, splitter)
    return Tokenizer("gpt2", splitter, _with_added(known, folder, described, size), special)


def _sentencepiece(
    known: dict[int, Row], folder: Path, described: dict[str, Any], size: int
) -> Tokenizer:
    rows = _with_added(known, folder, described, size)
    rows = [
        (t.replace("▁", " ") if k == gguf.TokenType.USER_DEFINED else t, k, s) for t, k, s in rows
    ]
    adds_space = _read_json(folder / "tokenizer_config.json").get("add_prefix_space")
    return Tokenizer("llama", "default", rows, gguf.SpecialVocab(folder, n_vocab=size), adds_space)


def _word_pieces(described: dict[str, Any], rows: list[Row]) -> list[Row]:
    """llama.cpp marks the pieces that begin a word, where BERT marks the others."""
    if not (described.get("normalizer") or {}).get("lowercase"):
        raise ModelError("can't convert a cased WordPiece tokenizer; use a GGUF of this model")

    def marked(text: str) -> str:
        return text[2:] if text.startswith("##") else "▁" + text

    return [(text if kind == CONTROL else marked(text), kind, 0.0) for text, kind, _ in rows]


def _with_added(
    known: dict[int, Row], folder: Path, described: dict[str, Any], size: int
) -> list[Row]:
    for added in _added_tokens(folder, described):
        text = added["content"]
        fenced = text.startswith(("<|", "<｜")) and text.endswith(("|>", "｜>"))
        kind = CONTROL if added.get("special") or fenced else gguf.TokenType.USER_DEFINED
        known[added["id"]] = text, kind, -1000.0
    if max(known) >= size:
        raise ModelError(f"the tokenizer in {folder} has more tokens than its model; check both")
    # The embedding table is often padded beyond the last token.
    return [known.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED, -10000.0)) for i in range(size)]


def _added_tokens(folder: Path, described: dict[str, Any]) -> list[dict[str, Any]]:
    more = _read_json(folder / "tokenizer_config.json").get("added_tokens_decoder")
    oldest = [{"id": i, "content": t} for t, i in _read_json(folder / "added_tokens.json").items()]
    listed = [{**token, "id": int(number)} for number, token in (more or {}).items()]
    return [*oldest, *described.get("added_tokens", []), *listed]


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _recognise(described: dict[str, Any]) -> str:
    model = described["model"]
    kind = model.get("type", "BPE")
    steps = tuple(map(_describe, _flatten(described.get("pre_tokenizer"), "pretokenizers")))
    normalizers = [step["type"] for step in _flatten(described.get("normalizer"), "normalizers")]
    if kind != "BPE" or steps not in SPLITTERS or set(normalizers) - {"NFC"}:
        raise ModelError(
            f"can't convert this tokenizer ({', '.join([kind, *normalizers, *steps])}), only those "
            f"of {', '.join(SPLITTERS.values())}; use a GGUF of this model"
        )
    return SPLITTERS[steps]


def _flatten(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        return [leaf for inner in step[key] for leaf in _flatten(inner, key)]
    return [step] if step else []


def _describe(step: dict[str, Any]) -> str:
    match step:
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": str(pattern)}}:
            return pattern
        case {"type": "Digits", "individual_digits": True}:
            return "single Digits"
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return "ByteLevel with a leading space"
        case {"type": "ByteLevel"} if step.get("use_regex", True):
            return "ByteLevel with words"
    return str(step["type"])
