"""The pieces of a SentencePiece BPE vocabulary, such as Llama 2's, with their types and scores."""

from pathlib import Path
from typing import Any

from gguf import TokenType
from sentencepiece import SentencePieceProcessor

from simonlm.errors import ModelError

Row = tuple[str, TokenType, float]
"""A token's text, type and score."""


def from_model(path: Path) -> dict[int, Row]:
    try:
        model = SentencePieceProcessor(model_proto=path.read_bytes())
    except (OSError, RuntimeError):
        raise ModelError(f"{path} is damaged; fetch it again") from None
    tests = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
    }
    kinds = [
        next((kind for kind, test in tests.items() if test(i)), TokenType.NORMAL)
        for i in range(model.get_piece_size())
    ]
    if TokenType.BYTE not in kinds:  # llama.cpp would abort on a character that has no piece.
        raise ModelError(
            f"can't convert {path}, which has no byte fallback; use a GGUF of this model"
        )
    return {i: (model.id_to_piece(i), kind, model.get_score(i)) for i, kind in enumerate(kinds)}


def from_json(model: dict[str, Any]) -> dict[int, Row]:
    """A `tokenizer.json` has no scores, but the order of its merges says the same."""
    ranks: dict[str, int] = {}
    for merge in model["merges"]:
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), len(ranks))

    def kind(text: str) -> TokenType:
        is_byte = len(text) == 6 and text.startswith("<0x") and text.endswith(">")
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    return {i: (t, kind(t), -float(ranks.get(t, len(ranks)))) for t, i in model["vocab"].items()}
