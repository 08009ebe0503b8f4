"""Grammars, in llguidance's Lark: which tokens may come next."""

import functools
import threading

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from simonlm.engine.backend import Mask, Vocabulary
from simonlm.errors import BadRequest

CACHED_GRAMMARS = 32
LIMITS = LLParserLimits(verbose_errors=False)


class TooComplex(BadRequest):
    """llguidance has reached a limit, or a place from which no token leads on."""


class Grammar:
    """A place in a grammar. A compiled one is shared, so each reply advances its own `copy`."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._size)

    def allowed(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def forced(self) -> list[int]:
        """The tokens that must come next: those that `allowed` would leave alone, one by one."""
        return self._matcher.compute_ff_tokens()

    def count_allowed(self, tokens: list[int]) -> int:
        return self._matcher.validate_tokens(tokens)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        """llguidance never raises: past a limit it just stops."""
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise TooComplex(
                f"the schema or grammar can't be enforced ({reason:.300}); simplify it"
            )


class Compiler:
    """For any thread. llguidance lets go of the GIL while it compiles."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.compile = functools.lru_cache(CACHED_GRAMMARS)(self._compile)
        self._vocabulary = vocabulary
        self._tokenizer: LLTokenizer | None = None
        self._building = threading.Lock()

    def _compile(self, lark: str) -> Grammar:
        with self._building:  # It takes a second and tens of megabytes, so only when needed.
            if self._tokenizer is None:
                wrapper = TokenizerWrapper(_Tokens(self._vocabulary))
                self._tokenizer = LLTokenizer(
                    wrapper, eos_token=sorted(self._vocabulary.eog_tokens)
                )
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=LIMITS)
        grammar = Grammar(matcher, self._vocabulary.size)
        grammar.allowed()  # Raises now, and not in the middle of a stream, if nothing is.
        return grammar


def grammar_problem(lark: str) -> str:
    """Why a grammar of text can't be compiled or begun, whatever the vocabulary; else empty."""
    try:
        lark.encode()
    except UnicodeEncodeError:
        return "it holds half of a surrogate pair"
    matcher = LLMatcher(_byte_tokenizer(), lark, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    # The lines that start with a number or a caret quote the grammar.
    lines = [line.strip() for line in matcher.get_error().partition("<state>")[0].splitlines()]
    return " ".join(line for line in lines if line[:1].isalpha() or "): " in line[:16])


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


class _Tokens:
    """A vocabulary as llguidance reads it. Only control tokens are special: the rest are text."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokens = [vocabulary.piece(token) for token in range(vocabulary.size)]
        self.eos_token_id = min(vocabulary.eog_tokens)
        self.special_token_ids = sorted(
            {*vocabulary.control_tokens.values(), *vocabulary.eog_tokens}
        )

    def __call__(self, data: bytes) -> list[int]:
        return self._vocabulary.encode(data.decode(), continuing=True, parse_special=False)
