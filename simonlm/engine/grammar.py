"""Constrained decoding with llguidance: compiling Lark grammars and computing token masks."""

import functools
import re
import threading
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from simonlm.engine.backend import Mask, Vocabulary
from simonlm.errors import BadRequest

MAX_CACHED_GRAMMARS = 32
FORCED_SPECIAL_TOKEN = re.compile(rb"\xff\[(\d+)\]")
"""How llguidance writes a special token's id among forced bytes."""
MAX_FORCED_BYTES = 1024
"""More than a draft can hold."""
LIMITS = LLParserLimits(verbose_errors=False)


class GrammarTooComplex(BadRequest):
    """llguidance has exceeded a parser limit, or reached a state that allows no token."""


@dataclass(frozen=True)
class _Tokens:
    """What a grammar needs to know of its vocabulary."""

    tokenizer: LLTokenizer
    size: int
    end: int
    special: frozenset[int]
    of_byte: dict[int, int]


class Grammar:
    """A matcher's state. Compiled grammars are shared, so each reply advances its own `copy`."""

    def __init__(self, matcher: LLMatcher, tokens: _Tokens, is_json: bool) -> None:
        self._matcher = matcher
        self._tokens = tokens
        self.is_json = is_json
        """Whether it describes JSON, or a tool call that holds some, and not a literal text."""

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._tokens, self.is_json)

    def allowed(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_if_failed()
        return np.unpackbits(bits, count=self._tokens.size, bitorder="little").view(np.bool_)

    def forced(self) -> list[int]:
        """The fast-forward tokens: at each of them in turn, the mask would allow no other."""
        return self._matcher.compute_ff_tokens()

    def forced_text(self) -> list[bytes | int]:
        """The text that must come next, with each special token in it as an id."""
        parts = FORCED_SPECIAL_TOKEN.split(self._matcher.compute_ff_bytes()[:MAX_FORCED_BYTES])
        return [int(part) if index % 2 else part for index, part in enumerate(parts) if part]

    def is_special(self, token: int) -> bool:
        """A special token matches only its id in a grammar, never the text that it shows."""
        return token in self._tokens.special

    def byte_tokens(self, text: bytes) -> list[int]:
        """A token for each byte, up to the first byte that the vocabulary lacks."""
        of_byte = self._tokens.of_byte
        return [of_byte[byte] for byte in takewhile(of_byte.__contains__, text)]

    def count_allowed(self, tokens: list[int]) -> int:
        return self._matcher.validate_tokens(tokens)

    def allows_text(self, text: bytes) -> bool:
        return self.count_allowed(self.byte_tokens(text)) == len(text)

    def may_end_after(self, text: bytes) -> bool:
        return self.count_allowed([*self.byte_tokens(text), self._tokens.end]) == len(text) + 1

    def accept_text(self, text: bytes) -> None:
        for token in self.byte_tokens(text):
            self.accept(token)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        """llguidance never raises: past a limit, its matcher only enters an error state."""
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise GrammarTooComplex(
                f"the schema or grammar can't be enforced ({reason:.300}); simplify it"
            )


class GrammarCompiler:
    """Compiles and caches grammars, on any thread.

    llguidance releases the GIL while it compiles, but not while it first reads the vocabulary.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.compile = functools.lru_cache(MAX_CACHED_GRAMMARS)(self._compile)
        self._vocabulary = vocabulary
        self._tokens: _Tokens | None = None
        self._tokens_lock = threading.Lock()

    def _compile(self, lark: str, is_json: bool = False) -> Grammar:
        with self._tokens_lock:
            if self._tokens is None:  # Building it takes a quarter of a second and 20 MB.
                self._tokens = _tokens_of(self._vocabulary)
        matcher = LLMatcher(self._tokens.tokenizer, lark, log_level=0, limits=LIMITS)
        grammar = Grammar(matcher, self._tokens, is_json)
        grammar.allowed()  # If the grammar allows no first token, raise before the stream opens.
        return grammar


def grammar_problem(lark: str) -> str:
    """Check a grammar without a model. Return its compile or start error, or an empty string."""
    try:
        lark.encode()
    except UnicodeEncodeError:
        return "it holds half of a surrogate pair"
    matcher = LLMatcher(_byte_tokenizer(), lark, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    # Drop the error's lines that start with a number or a caret: they only quote the grammar.
    lines = [line.strip() for line in matcher.get_error().partition("<state>")[0].splitlines()]
    return " ".join(line for line in lines if line[:1].isalpha() or "): " in line[:16])


def _tokens_of(vocabulary: Vocabulary) -> _Tokens:
    adapter = _TokenizerAdapter(vocabulary)
    # Slices are masks that llguidance precomputes for common patterns. They would double the time
    # and memory that this takes, to save a millisecond in a mask. Only a refused token needs one.
    ends = sorted(vocabulary.eog_tokens)
    tokenizer = LLTokenizer(TokenizerWrapper(adapter), eos_token=ends, slices=[])
    special = frozenset(adapter.special_token_ids)
    of_byte = {
        piece[0]: token
        for token, piece in enumerate(adapter.tokens)
        if len(piece) == 1 and token not in special
    }
    return _Tokens(tokenizer, vocabulary.size, adapter.eos_token_id, special, of_byte)


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


class _TokenizerAdapter:
    """A vocabulary for llguidance. Control and EOG tokens are special; all others are text."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokens = vocabulary.all_pieces()
        self.eos_token_id = min(vocabulary.eog_tokens)
        special = {*vocabulary.control_tokens.values(), *vocabulary.eog_tokens}
        self.special_token_ids = sorted(special)

    def __call__(self, data: bytes) -> list[int]:
        return self._vocabulary.encode(data.decode(), continuing=True, parse_special=False)
