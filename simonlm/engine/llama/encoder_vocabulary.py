"""WordPiece and Unigram vocabularies that give the ids of their `tokenizer.json`.

llama.cpp normalises text differently from the `tokenizers` library, which these models' makers
use. Its WordPiece drops Korean vowels and Indic vowel signs, for instance. The GGUF holds all that
the library needs, so no `tokenizer.json` has to be there.
"""

import re
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, CompiledTokenizer, Tokenizer, models, normalizers, pre_tokenizers

from simonlm.engine.cancellation import raise_if_cancelled
from simonlm.engine.llama.header import open_header, split_files
from simonlm.engine.llama.vocabulary import LlamaVocabulary

WORD_START = "▁"
BERT_UNKNOWN_ID = 100
MAX_WORD_CHARS = 100
MIN_CAPITALISED_WORDS = 1000
"""A vocabulary with this many is cased. Older converters didn't record whether it is."""
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
DELETED_CHARACTER = "\x01"
BEFORE_NON_ASCII = re.compile(r"(?=[^\x00-\x7f])")


def encoder_vocabulary(model: Any, path: Path, metadata: Mapping[str, str]) -> LlamaVocabulary:
    kind = metadata.get("tokenizer.ggml.model")
    if kind == "bert":
        return WordPieceVocabulary(model, metadata)
    if kind == "t5":
        with open_header(Path(split_files(str(path))[0])) as header:
            # These are the normalisation rules, as SentencePiece compiles them.
            if charsmap := header.numbers("tokenizer.ggml.precompiled_charsmap"):
                return UnigramVocabulary(model, bytes(charsmap))
    return LlamaVocabulary(model)


class WordPieceVocabulary(LlamaVocabulary):
    def __init__(self, model: Any, metadata: Mapping[str, str]) -> None:
        super().__init__(model)
        pieces = [self._bert_text(token) for token in range(self.size)]
        unknown = int(metadata.get("tokenizer.ggml.unknown_token_id", BERT_UNKNOWN_ID))
        ids = {piece: token for token, piece in enumerate(pieces)}
        tokenizer = Tokenizer(
            models.WordPiece(
                ids, unk_token=pieces[unknown], max_input_chars_per_word=MAX_WORD_CHARS
            )
        )

        def flag(key: str, default: bool) -> bool:
            return metadata[key] == "true" if key in metadata else default

        is_cased = sum(piece[:1].isupper() for piece in pieces) >= MIN_CAPITALISED_WORDS
        lowercase = flag("tokenizer.ggml.normalizer.lowercase", not is_cased)
        tokenizer.normalizer = normalizers.BertNormalizer(
            lowercase=lowercase,
            strip_accents=flag("tokenizer.ggml.normalizer.strip_accents", lowercase),
            handle_chinese_chars=flag("simonlm.normalizer.handle_chinese_chars", True),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.add_special_tokens(list(self.control_tokens))
        tokenizer.add_tokens([pieces[token] for token in self.user_defined_tokens.values()])
        self._tokenizer = tokenizer.compile()

    def encode(
        self, text: str, *, continuing: bool = False, parse_special: bool = True
    ) -> list[int]:
        return _ids(self._tokenizer, text, parse_special)

    def _bert_text(self, token: int) -> str:
        """A GGUF marks a word's first piece with ▁, and BERT marks the other pieces with ##."""
        if (text := self._text(token)) in self.control_tokens:
            return text
        return text.removeprefix(WORD_START) if text.startswith(WORD_START) else f"##{text}"


class UnigramVocabulary(LlamaVocabulary):
    """The library normalises the text, and llama.cpp splits it into pieces.

    For XLM-RoBERTa's 250,000 pieces, the library's own Unigram takes 300 MB and seconds to build.
    """

    def __init__(self, model: Any, charsmap: bytes) -> None:
        super().__init__(model)
        # The library runs a normaliser only inside a tokenizer, so this one's ids are UTF-8 bytes.
        self._added_ids = [*self.control_tokens.values(), *self.user_defined_tokens.values()]
        ids = {piece: byte for byte, piece in enumerate(BYTE_TOKENS)}
        tokenizer = Tokenizer(models.BPE(ids, [], byte_fallback=True))
        tokenizer.normalizer = normalizers.Precompiled(charsmap)
        tokenizer.add_special_tokens(list(self.control_tokens))
        tokenizer.add_tokens([AddedToken(t, normalized=False) for t in self.user_defined_tokens])
        self._normalizer = tokenizer.compile()
        # llama.cpp normalises again, and would compose characters that the library has left apart,
        # as in ㅋㅠ. A character that its rules delete keeps them apart.
        deletes = self._encode(f"a{DELETED_CHARACTER}b", False) == self._encode("ab", False)
        self._separator = DELETED_CHARACTER if deletes else ""

    def encode(
        self, text: str, *, continuing: bool = False, parse_special: bool = True
    ) -> list[int]:
        tokens: list[int] = []
        ids = _ids(self._normalizer, text, parse_special)
        for is_text, run in groupby(ids, lambda number: number < len(BYTE_TOKENS)):
            if is_text:
                words = " ".join(bytes(run).decode().split())
                separated = BEFORE_NON_ASCII.sub(self._separator, words)
                tokens += super().encode(separated, parse_special=False)
            else:
                tokens += (self._added_ids[number - len(BYTE_TOKENS)] for number in run)
        return tokens


def _ids(tokenizer: CompiledTokenizer, text: str, parse_special: bool) -> list[int]:
    raise_if_cancelled()
    return list(tokenizer.encode(text, encode_special_tokens=not parse_special).ids)
