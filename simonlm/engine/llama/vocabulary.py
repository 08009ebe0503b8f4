"""A model's tokens. Safe to use from any thread."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import c_int, c_void_p
from functools import partial
from typing import Any

from simonlm.engine.cancellation import raise_if_cancelled
from simonlm.engine.llama.library import binding, c_function
from simonlm.engine.llama.long_text import CHUNK, encode_long
from simonlm.errors import BadRequest


class LlamaVocabulary:
    def __init__(self, model: Any) -> None:
        self._llama = llama = binding()
        self.handle = handle = llama.llama_model_get_vocab(model)
        self.size: int = llama.llama_vocab_n_tokens(handle)
        self._pieces: dict[int, bytes] = {}

        control = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        special = control | llama.LLAMA_TOKEN_ATTR_USER_DEFINED
        attributes = c_function("llama_vocab_get_attr", c_int, c_void_p, c_int)
        kinds = {t: kind for t in range(self.size) if (kind := attributes(handle, t)) & special}
        self.control_tokens = {self._text(t): t for t, kind in kinds.items() if kind & control}
        self.user_defined_tokens = {
            self._text(t): t for t, kind in kinds.items() if not kind & control
        }

        bos, eos = llama.llama_vocab_bos(handle), llama.llama_vocab_eos(handle)
        self.bos, self.eos = self._text(bos), self._text(eos)
        self.leading_tokens = [bos] if bos >= 0 and llama.llama_vocab_get_add_bos(handle) else []
        last = llama.llama_vocab_sep(handle) if llama.llama_vocab_get_add_sep(handle) else -1
        last = eos if last < 0 and llama.llama_vocab_get_add_eos(handle) else last
        self.trailing_tokens = [last] if last >= 0 else []
        fim_tokens = llama.llama_vocab_fim_pre, llama.llama_vocab_fim_suf, llama.llama_vocab_fim_mid
        self.fim_tokens = (
            found if min(found := tuple(get(handle) for get in fim_tokens)) >= 0 else ()
        )
        # llama.cpp makes a control token of each end that it knows by its text.
        named = (eos, llama.llama_vocab_eot(handle))
        self.eog_tokens = frozenset(
            t for t in (*kinds, *named) if llama.llama_vocab_is_eog(handle, t)
        )
        self._spaces_a_text = self.size > 0 and self._adds_space()

    def encode(
        self, text: str, *, continuing: bool = False, parse_special: bool = True
    ) -> list[int]:
        if continuing and self._spaces_a_text:
            return self.encode("\n" + text, parse_special=parse_special)[len(self.encode("\n")) :]
        if len(text) > CHUNK:
            return encode_long(text, partial(self._encode, parse_special=parse_special), self.piece)
        return self._encode(text, parse_special)

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        raise_if_cancelled()
        data = text.encode()
        # At worst a byte is a token, and SentencePiece makes three bytes of a space.
        tokens = (ctypes.c_int32 * (3 * len(data) + 8))()
        tokenize = self._llama.llama_tokenize
        count = tokenize(self.handle, data, len(data), tokens, len(tokens), False, parse_special)
        return tokens[:count]

    def piece(self, token: int) -> bytes:
        if (piece := self._pieces.get(token)) is None:
            write = self._llama.llama_token_to_piece
            buffer = ctypes.create_string_buffer(-write(self.handle, token, None, 0, 0, True))
            write(self.handle, token, buffer, len(buffer), 0, True)
            piece = self._pieces[token] = buffer.raw
        return piece

    def decode(self, tokens: Sequence[int]) -> str:
        data = bytearray()
        for token in tokens:  # `bytes.join` would take 80 bytes for each token, and keep the GIL.
            data += self.piece(token)
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self._spaces_a_text else text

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
        return str(self._llama.llama_vocab_get_text(self.handle, token).decode(errors="replace"))

    def _adds_space(self) -> bool:
        return b"".join(map(self.piece, self.encode("\n"))).startswith(b" ")
