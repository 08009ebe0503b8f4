"""Converting a BPE, SentencePiece, Unigram or WordPiece tokenizer to GGUF metadata."""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import gguf
from gguf import TokenType
from sentencepiece import SentencePieceProcessor

from simonlm.catalogue.convert.architectures import unsupported
from simonlm.errors import ModelError
from simonlm.request import Json

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

# llama.cpp's name for each sequence of pre-tokenizer steps. With the wrong name a model still runs,
# only worse, so we refuse a pre-tokenizer that isn't in this table.
PRE_TOKENIZERS = {
    ("ByteLevel with words",): "gpt-2",
    ("single Digits", "ByteLevel with words"): "smollm",
    (_WORDS + r"\p{N}" + _REST, "ByteLevel"): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _REST, "ByteLevel"): "llama-bpe",
}
# llama.cpp has a second name for Llama 3's pre-tokenizer, under which it adds no BOS token.
WITHOUT_BOS = {"llama-bpe": "smaug-bpe"}

Token = tuple[str, TokenType, float]
"""A token's text, type and score."""


@dataclass(frozen=True)
class Tokenizer:
    kind: Literal["gpt2", "bert", "llama", "t5"]
    pre_tokenizer: str
    tokens: list[Token]
    special: gguf.SpecialVocab
    adds_space: bool | None = None
    charsmap: bytes = b""
    """A Unigram tokenizer's normalisation rules, as SentencePiece compiles them."""
    normalizer: dict[str, bool] = field(default_factory=dict)
    """The normaliser's switches, by their GGUF keys."""

    def write(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model(self.kind)
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list([text for text, _, _ in self.tokens])
        writer.add_token_types([kind for _, kind, _ in self.tokens])
        if self.kind in ("llama", "t5"):
            writer.add_token_scores([score for _, _, score in self.tokens])
        if self.adds_space is not None:
            writer.add_add_space_prefix(self.adds_space)
        if self.kind == "t5":
            writer.add_precompiled_charsmap(self.charsmap)
            writer.add_remove_extra_whitespaces(True)
        if self.kind in ("bert", "t5"):
            writer.add_token_type_count(2)
        for key, value in self.normalizer.items():
            writer.add_bool(key, value)
        self.special.add_to_gguf(writer, quiet=True)


def read_tokenizer(folder: Path, size: int) -> Tokenizer:
    spec = _read_json(folder / "tokenizer.json")
    model = spec.get("model", {})
    is_sentencepiece = model.get("byte_fallback") and model.get("type", "BPE") == "BPE"
    if (is_sentencepiece or not spec) and (folder / "tokenizer.model").exists():
        vocab = _pieces_from_model(folder / "tokenizer.model")
        return _sentencepiece(vocab, folder, spec, size)
    if is_sentencepiece:
        return _sentencepiece(_pieces_from_json(model), folder, spec, size)
    if not spec:
        raise ModelError(f"{folder} has no tokenizer.json; add it, or use a GGUF of this model")
    if model.get("type") == "Unigram":
        return _unigram(folder, spec, size)
    vocab = {i: (text, TokenType.NORMAL, 0.0) for text, i in dict(model["vocab"]).items()}
    if model.get("type") == "WordPiece":
        tokens = _word_pieces(_with_added(vocab, folder, spec, size))
        special, normalizer = gguf.SpecialVocab(folder), _bert_normalizer(spec)
        return Tokenizer("bert", "bert-bge", tokens, special, normalizer=normalizer)
    pre_tokenizer = _pre_tokenizer_name(spec)
    special = gguf.SpecialVocab(folder, load_merges=True)
    if not special.add_special_token.get("bos"):
        pre_tokenizer = WITHOUT_BOS.get(pre_tokenizer, pre_tokenizer)
    return Tokenizer("gpt2", pre_tokenizer, _with_added(vocab, folder, spec, size), special)


def _pieces_from_model(path: Path) -> dict[int, Token]:
    try:
        model = SentencePieceProcessor(model_proto=path.read_bytes())
    except (OSError, RuntimeError):
        raise ModelError(f"{path} is damaged; fetch it again") from None
    predicates = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
    }
    kinds = [
        next((kind for kind, is_kind in predicates.items() if is_kind(i)), TokenType.NORMAL)
        for i in range(model.get_piece_size())
    ]
    if TokenType.BYTE not in kinds:  # llama.cpp would abort on a character that has no piece.
        raise unsupported(f"{path}, which has no byte fallback")
    return {i: (model.id_to_piece(i), kind, model.get_score(i)) for i, kind in enumerate(kinds)}


def _pieces_from_json(model: Json) -> dict[int, Token]:
    """A `tokenizer.json` has no scores, so derive them from the order of its merges."""
    ranks: dict[str, int] = {}
    for merge in model["merges"]:
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), len(ranks))

    def kind(text: str) -> TokenType:
        is_byte = len(text) == 6 and text.startswith("<0x") and text.endswith(">")
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    return {i: (t, kind(t), -float(ranks.get(t, len(ranks)))) for t, i in model["vocab"].items()}


def _sentencepiece(vocab: dict[int, Token], folder: Path, spec: Json, size: int) -> Tokenizer:
    tokens = [
        (text.replace("▁", " ") if kind == TokenType.USER_DEFINED else text, kind, score)
        for text, kind, score in _with_added(vocab, folder, spec, size)
    ]
    adds_space = _read_json(folder / "tokenizer_config.json").get("add_prefix_space")
    special = gguf.SpecialVocab(folder, n_vocab=size)
    return Tokenizer("llama", "default", tokens, special, adds_space)


def _unigram(folder: Path, spec: Json, size: int) -> Tokenizer:
    """XLM-RoBERTa's tokenizer, which multilingual encoders share."""
    normalizers = _flatten(spec.get("normalizer"), "normalizers")
    steps = [step["type"] for step in _flatten(spec.get("pre_tokenizer"), "pretokenizers")]
    steps = [step["type"] for step in normalizers] + steps
    if steps != ["Precompiled", "WhitespaceSplit", "Metaspace"]:
        raise unsupported(f"this tokenizer (Unigram, {', '.join(steps)})")
    pieces = enumerate(spec["model"]["vocab"])
    vocab = {i: (text, TokenType.NORMAL, score) for i, (text, score) in pieces}
    tokens, unknown = _with_added(vocab, folder, spec, size), spec["model"]["unk_id"]
    tokens[unknown] = tokens[unknown][0], TokenType.UNKNOWN, 0.0
    charsmap = base64.b64decode(normalizers[0]["precompiled_charsmap"])
    return Tokenizer("t5", "default", tokens, gguf.SpecialVocab(folder), True, charsmap)


def _bert_normalizer(spec: Json) -> dict[str, bool]:
    normalizer = spec.get("normalizer") or {}
    steps = [step.get("type", "none") for step in (normalizer, spec.get("pre_tokenizer") or {})]
    if steps != ["BertNormalizer", "BertPreTokenizer"]:
        raise unsupported(f"this tokenizer (WordPiece, {', '.join(steps)})")
    lowercase, strips = normalizer.get("lowercase", True), normalizer.get("strip_accents")
    return {
        "tokenizer.ggml.normalizer.lowercase": lowercase,
        "tokenizer.ggml.normalizer.strip_accents": lowercase if strips is None else strips,
        "simonlm.normalizer.handle_chinese_chars": normalizer.get("handle_chinese_chars", True),
    }


def _word_pieces(tokens: list[Token]) -> list[Token]:
    """BERT marks a piece that continues a word with ##. llama.cpp marks a first piece with ▁."""

    def marked(text: str) -> str:
        return text[2:] if text.startswith("##") else "▁" + text

    return [(t if kind == TokenType.CONTROL else marked(t), kind, 0.0) for t, kind, _ in tokens]


def _with_added(vocab: dict[int, Token], folder: Path, spec: Json, size: int) -> list[Token]:
    for added in _added_tokens(folder, spec):
        text = added["content"]
        is_marker = text.startswith(("<|", "<｜")) and text.endswith(("|>", "｜>"))
        kind = TokenType.CONTROL if added.get("special") or is_marker else TokenType.USER_DEFINED
        vocab[added["id"]] = text, kind, -1000.0
    if max(vocab) >= size:
        raise ModelError(f"the tokenizer in {folder} has more tokens than its model; check both")
    # The embedding table is often padded beyond the last token.
    return [vocab.get(i, (f"[PAD{i}]", TokenType.UNUSED, -10000.0)) for i in range(size)]


def _added_tokens(folder: Path, spec: Json) -> list[Json]:
    """The added tokens from all three files that list them. A later one overrides an earlier."""
    decoder = _read_json(folder / "tokenizer_config.json").get("added_tokens_decoder")
    legacy = [{"id": i, "content": t} for t, i in _read_json(folder / "added_tokens.json").items()]
    listed = [{**token, "id": int(number)} for number, token in (decoder or {}).items()]
    return [*legacy, *spec.get("added_tokens", []), *listed]


def _read_json(path: Path) -> Json:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _pre_tokenizer_name(spec: Json) -> str:
    kind = spec["model"].get("type", "BPE")
    steps = tuple(map(_describe_step, _flatten(spec.get("pre_tokenizer"), "pretokenizers")))
    normalizers = [step["type"] for step in _flatten(spec.get("normalizer"), "normalizers")]
    if kind != "BPE" or steps not in PRE_TOKENIZERS or set(normalizers) - {"NFC"}:
        found, known = ", ".join([kind, *normalizers, *steps]), ", ".join(PRE_TOKENIZERS.values())
        raise unsupported(f"this tokenizer ({found}), only those of {known}")
    return PRE_TOKENIZERS[steps]


def _flatten(step: Json | None, key: str) -> list[Json]:
    if step and step["type"] == "Sequence":
        return [leaf for inner in step[key] for leaf in _flatten(inner, key)]
    return [step] if step else []


def _describe_step(step: Json) -> str:
    match step:
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": str(pattern)}}:
            return pattern
        case {"type": "Split", "behavior": "Removed", "invert": True, "pattern": {"Regex": regex}}:
            return str(regex)  # This drops the text between matches, and our patterns leave none.
        case {"type": "Digits", "individual_digits": True}:
            return "single Digits"
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return "ByteLevel with a leading space"
        case {"type": "ByteLevel"} if step.get("use_regex", True):
            return "ByteLevel with words"
    return str(step["type"])
