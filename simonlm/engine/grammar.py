"""Constrained decoding with llguidance: compiling Lark grammars and computing token masks."""

import functools
import threading

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from simonlm.engine.backend import Mask, Vocabulary
from simonlm.errors import BadRequest

MAX_CACHED_GRAMMARS = 32
LIMITS = LLParserLimits(verbose_errors=False)


class GrammarTooComplex(BadRequest):
    """llguidance has exceeded a parser limit, or reached a state that allows no token."""


class Grammar:
    """A matcher's state. Compiled grammars are shared, so each reply advances its own `copy`."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._n_vocab = size

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._n_vocab)

    def allowed(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_if_failed()
        return np.unpackbits(bits, count=self._n_vocab, bitorder="little").view(np.bool_)

    def forced(self) -> list[int]:
        """The fast-forward tokens: at each of them in turn, the mask would allow no other."""
        return self._matcher.compute_ff_tokens()

    def count_allowed(self, tokens: list[int]) -> int:
        return self._matcher.validate_tokens(tokens)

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
    """Compiles and caches grammars, on any thread. llguidance releases the GIL meanwhile."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.compile = functools.lru_cache(MAX_CACHED_GRAMMARS)(self._compile)
        self._vocabulary = vocabulary
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_lock = threading.Lock()

    def _compile(self, lark: str) -> Grammar:
        vocabulary = self._vocabulary
        with self._tokenizer_lock:
            if self._tokenizer is None:  # Building it takes a second and tens of megabytes.
                wrapper = TokenizerWrapper(_TokenizerAdapter(vocabulary))
                self._tokenizer = LLTokenizer(wrapper, eos_token=sorted(vocabulary.eog_tokens))
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=LIMITS)
        grammar = Grammar(matcher, vocabulary.size)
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


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


class _TokenizerAdapter:
    """A vocabulary for llguidance. Control and EOG tokens are special; all others are text."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokens = [vocabulary.piece(token) for token in range(vocabulary.size)]
        self.eos_token_id = min(vocabulary.eog_tokens)
        special = {*vocabulary.control_tokens.values(), *vocabulary.eog_tokens}
        self.special_token_ids = sorted(special)

    def __call__(self, data: bytes) -> list[int]:
        return self._vocabulary.encode(data.decode(), continuing=True, parse_special=False)
