"""A model's vocabulary and tokenizer, safe to use from any thread."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_int, c_void_p
from functools import partial
from typing import Any

from simonlm.engine.cancellation import raise_if_cancelled
from simonlm.engine.llama.library import binding, c_function
from simonlm.errors import BadRequest

USUAL_PIECE_BYTES = 64
CHUNK_CHARS = 4096
OVERLAP_CHARS = 384
"""Consecutive chunks of a long text overlap by several times the length of the longest token."""
MAX_OVERLAP_SHIFTS = 17
"""Start offsets to try for an overlap. In a run like `-----`, few match the last chunk's tokens."""


class LlamaVocabulary:
    def __init__(self, model: Any) -> None:
        self._llama = llama = binding()
        self._handle = handle = llama.llama_model_get_vocab(model)
        self.size: int = llama.llama_vocab_n_tokens(handle)
        self._pieces: dict[int, bytes] = {}

        control = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        special = control | llama.LLAMA_TOKEN_ATTR_USER_DEFINED
        get_attr = c_function("llama_vocab_get_attr", c_int, c_void_p, c_int)
        attrs = {t: attr for t in range(self.size) if (attr := get_attr(handle, t)) & special}
        self.control_tokens = {self._text(t): t for t in attrs if attrs[t] & control}
        self.user_defined_tokens = {self._text(t): t for t in attrs if not attrs[t] & control}

        bos, eos = llama.llama_vocab_bos(handle), llama.llama_vocab_eos(handle)
        self.bos, self.eos = self._text(bos), self._text(eos)
        self.leading_tokens = [bos] if bos >= 0 and llama.llama_vocab_get_add_bos(handle) else []
        last = llama.llama_vocab_sep(handle) if llama.llama_vocab_get_add_sep(handle) else -1
        last = eos if last < 0 and llama.llama_vocab_get_add_eos(handle) else last
        self.trailing_tokens = [last] if last >= 0 else []
        getters = llama.llama_vocab_fim_pre, llama.llama_vocab_fim_suf, llama.llama_vocab_fim_mid
        fim_tokens = tuple(get(handle) for get in getters)
        self.fim_tokens = fim_tokens if min(fim_tokens) >= 0 else ()
        repository = llama.llama_vocab_fim_rep(handle), llama.llama_vocab_fim_sep(handle)
        self.fim_repository_tokens: tuple[int, ...] = repository if min(repository) >= 0 else ()
        # llama.cpp marks each EOG token that it detects by text as a control token.
        possible_eog = (*attrs, eos, llama.llama_vocab_eot(handle))
        self.eog_tokens = frozenset(t for t in possible_eog if llama.llama_vocab_is_eog(handle, t))
        self._adds_space_prefix = self.size > 0 and self._detect_space_prefix()

    def encode(
        self, text: str, *, continuing: bool = False, parse_special: bool = True
    ) -> list[int]:
        if continuing and self._adds_space_prefix:
            return self.encode("\n" + text, parse_special=parse_special)[len(self.encode("\n")) :]
        if len(text) > CHUNK_CHARS:
            encode = partial(self._encode, parse_special=parse_special)
            return _encode_in_chunks(text, encode, self.piece)
        return self._encode(text, parse_special)

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        raise_if_cancelled()
        data = text.encode()
        # At worst each byte is a token, after SentencePiece has turned each space into three bytes.
        tokens = (ctypes.c_int32 * (3 * len(data) + 8))()
        tokenize = self._llama.llama_tokenize
        count = tokenize(self._handle, data, len(data), tokens, len(tokens), False, parse_special)
        return tokens[:count]

    def piece(self, token: int) -> bytes:
        if (piece := self._pieces.get(token)) is None:
            write = self._llama.llama_token_to_piece
            buffer = ctypes.create_string_buffer(-write(self._handle, token, None, 0, 0, True))
            write(self._handle, token, buffer, len(buffer), 0, True)
            piece = self._pieces[token] = buffer.raw
        return piece

    def all_pieces(self) -> list[bytes]:
        # `PyDLL` keeps the GIL, which would take longer to hand over than each call takes.
        write = ctypes.PyDLL(self._llama.llama_cpp._lib._name).llama_token_to_piece
        handle, buffer = c_void_p(self._handle), ctypes.create_string_buffer(USUAL_PIECE_BYTES)
        view, pieces = memoryview(buffer), []
        for token in range(self.size):
            length = write(handle, token, buffer, USUAL_PIECE_BYTES, 0, 1)
            pieces.append(view[:length].tobytes() if length >= 0 else self.piece(token))
        return pieces

    def decode(self, tokens: Sequence[int]) -> str:
        data = bytearray()
        for token in tokens:  # `bytes.join` would take 80 bytes for each token, and keep the GIL.
            data += self.piece(token)
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space_prefix else text

    def check(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self.size:
                raise BadRequest(
                    f"`{param}` names token {token}, but this model's go from 0 to "
                    f"{self.size - 1}; use its own ids",
                    param,
                )

    def _text(self, token: int) -> str:
        if token < 0:
            return ""
        return str(self._llama.llama_vocab_get_text(self._handle, token).decode(errors="replace"))

    def _detect_space_prefix(self) -> bool:
        return b"".join(map(self.piece, self._encode("\n", True))).startswith(b" ")


def _encode_in_chunks(
    text: str, encode: Callable[[str], list[int]], piece: Callable[[int], bytes]
) -> list[int]:
    """Tokenise a long text in overlapping chunks, giving the ids that a single call would give.

    One call of llama.cpp's tokenizer takes time quadratic in the special tokens that it finds, and
    in SentencePiece's byte fallbacks. It needs some 200 bytes for each character, can't be
    interrupted, and overflows the stack on a long word where its pre-tokenizer is a `std::regex`.

    A tokenizer resynchronises a few tokens after a cut. So two chunks are joined at a token in
    their overlap on which both agree, which needs no knowledge of the tokenizer's rules.
    """
    tokens = encode(text[:CHUNK_CHARS])
    end = CHUNK_CHARS
    while end < len(text):
        aligned = end - _overlap_size(tokens, piece)
        for start in range(aligned, aligned - MAX_OVERLAP_SHIFTS, -1):
            overlap = encode(text[start:end])
            shared = _common_suffix(tokens, overlap)
            # The tokens of the overlap before `joint` are an artefact of the cut.
            joint = len(overlap) - shared
            if shared:
                chunk = encode(text[start : start + CHUNK_CHARS])
                if chunk[: joint + 1] == overlap[: joint + 1]:
                    tokens[-shared:] = chunk[joint:]
                    break
        else:
            # The overlap has no token to agree on, as in whitespace that the tokenizer drops.
            chunk = encode(text[start : start + CHUNK_CHARS])
            kept = _common_prefix(overlap, chunk)
            stale = min(len(overlap) - kept, _common_suffix(tokens, overlap))
            tokens[len(tokens) - stale :] = chunk[kept:]
        end = start + CHUNK_CHARS
    return tokens


def _overlap_size(tokens: list[int], piece: Callable[[int], bytes]) -> int:
    """The characters in the last few tokens: about `OVERLAP_CHARS`, but from a token's start."""
    size = 0
    for token in reversed(tokens):
        data = piece(token)
        size += sum(byte & 0xC0 != 0x80 for byte in data)  # UTF-8 continuation bytes don't count.
        if size >= OVERLAP_CHARS:
            return min(size, 2 * OVERLAP_CHARS)
    return OVERLAP_CHARS


def _common_prefix(a: list[int], b: list[int]) -> int:
    count, limit = 0, min(len(a), len(b))
    while count < limit and a[count] == b[count]:
        count += 1
    return count


def _common_suffix(tokens: list[int], overlap: list[int]) -> int:
    return _common_prefix(tokens[: -len(overlap) - 1 : -1], overlap[::-1])
