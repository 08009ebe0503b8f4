"""The rules that ban a reply's tokens and end it. `rules_for` lists those that a job uses.

A new rule is a subclass of `Rule` and a line in `rules_for`. Biases and penalties, which only
change scores, are the logits processors of sampling.py.
"""

import time
from collections import Counter
from dataclasses import replace
from typing import Literal

from simonlm.engine.backend import Vocabulary
from simonlm.engine.banned_words import BannedWords
from simonlm.engine.constrained_decoding import ConstrainedDecoder
from simonlm.engine.job import GenerationStats, Job
from simonlm.engine.phases import END, PhaseScanner
from simonlm.engine.sampling import CANDIDATES_FOR_BANS

LOOP_NGRAM_TOKENS = 8
MIN_LOOP_REPEATS = 3
MIN_LOOP_TOKENS = 64
"""Legitimate repetition, such as a rule of dashes or a row of zeros, is shorter than this."""

Verdict = Literal["stop", "length", "close_phase"] | None
"""End the reply for that reason, force the tokens that close its phase, or with None go on."""


class Rule:
    """One choice's rule. The hooks are in the order of their calls, and the first verdict wins."""

    banned: frozenset[int] = frozenset()
    """The tokens that can't be sampled now, unless a grammar allows nothing else."""
    needs_all_logits = False
    """Whether the rule could ban or reject all of backend sampling's top candidates."""

    def enter_phase(self, name: str, n_generated: int, under_grammar: bool) -> None:
        """The reply has begun, or has moved to another of its job's phases."""

    def rejects(self, token: int, text: bytes, decoder: ConstrainedDecoder | None) -> bool:
        """Whether to sample again. A rule that may say so must set `needs_all_logits`."""
        return False

    def before_token(self, token: int) -> Verdict:
        """With a verdict, the sampled token doesn't join the reply."""
        return None

    def accept(self, token: int) -> None:
        """A sampled or forced token has joined the reply."""

    def filter_text(self, text: bytes) -> bytes:
        """Return the part of a token's text that goes to the output. A hidden token has none."""
        return text

    def after_token(self, n_generated: int) -> Verdict:
        """This is also called before the first token, and after a grammar has removed some."""
        return None

    def finish(self, stats: GenerationStats) -> None:
        """The reply has ended."""


def rules_for(job: Job, vocabulary: Vocabulary, scanner: PhaseScanner) -> list[Rule]:
    end_tokens = vocabulary.eog_tokens | job.stop_tokens
    rules = [EndTokens(job, vocabulary), MaxTokens(job.max_tokens)]
    if job.min_indent or job.max_seconds:
        rules.append(LineLimits(job.min_indent, job.max_seconds))
    if job.min_tokens:
        rules.append(MinTokens(job.min_tokens, end_tokens, scanner))
    if job.banned_words:
        rules.append(WordBan(BannedWords(job.banned_words), end_tokens, vocabulary))
    if any(phase.budget is not None for phase in job.phases.values()):
        rules.append(PhaseBudgets(job))
    return rules


class EndTokens(Rule):
    """EOG and stop tokens end the reply. A phase bans tokens, EOG among them under `ignore_eos`."""

    def __init__(self, job: Job, vocabulary: Vocabulary) -> None:
        self._job, self._vocabulary = job, vocabulary

    def enter_phase(self, name: str, n_generated: int, under_grammar: bool) -> None:
        job, eog_tokens = self._job, self._vocabulary.eog_tokens
        phase = job.phases[name]
        self._ends = eog_tokens | job.stop_tokens
        self._closers = eog_tokens if phase.closing else frozenset()
        if under_grammar:
            self.banned = frozenset()
            return
        # A request can still name an ignored EOG token as a stop token, or in a stop string.
        text_phase = job.phases.get(phase.otherwise or name, phase)
        ignored = eog_tokens & text_phase.banned
        in_stop_string = {
            token
            for token in ignored - job.stop_tokens
            if any(self._vocabulary.piece(token) in stop for stop in text_phase.stops)
        }
        self._ends -= in_stop_string
        self.banned = phase.banned - in_stop_string - (ignored & job.stop_tokens)

    def before_token(self, token: int) -> Verdict:
        if token not in self._ends:
            return None
        return "close_phase" if token in self._closers else "stop"


class MaxTokens(Rule):
    def __init__(self, limit: int) -> None:
        self._limit = limit

    def after_token(self, n_generated: int) -> Verdict:
        return "length" if n_generated >= self._limit else None


class MinTokens(Rule):
    """Until the reply has `minimum` tokens, end tokens are banned and no stop string matches."""

    def __init__(self, minimum: int, end_tokens: frozenset[int], scanner: PhaseScanner) -> None:
        self.needs_all_logits = len(end_tokens) > CANDIDATES_FOR_BANS // 2
        self._minimum, self._end_tokens, self._scanner = minimum, end_tokens, scanner
        self._with_stops, self._n_output = scanner.phases, 0
        scanner.phases = {
            name: replace(phase, exits={tag: to for tag, to in phase.exits.items() if to != END})
            for name, phase in scanner.phases.items()
        }

    def filter_text(self, text: bytes) -> bytes:
        """Stops count the tokens that are output, since a grammar may delay or remove others."""
        if self._n_output == self._minimum:
            self._scanner.phases = self._with_stops
        self._n_output += 1
        return text

    def after_token(self, n_generated: int) -> Verdict:
        self.banned = self._end_tokens if n_generated < self._minimum else frozenset()
        return None


class LineLimits(Rule):
    """Ends a code completion at a line that is indented too little, or once it has taken too long.

    These are llama-server's `n_indent` and `t_max_predict_ms`. Neither ends the first line.
    """

    def __init__(self, min_indent: int, max_seconds: float) -> None:
        self._min_indent, self._max_seconds = min_indent, max_seconds
        self._began: float | None = None
        self._indent: int | None = None
        """The length of the current line, while it is not the first and has only blanks."""
        self._reached = False

    def filter_text(self, text: bytes) -> bytes:
        if text and (kept := self.cut(text)) is not None:
            self._reached = True
            return text[:kept]
        return text

    def after_token(self, n_generated: int) -> Verdict:
        return "length" if self._reached else None

    def cut(self, text: bytes) -> int | None:
        """Take the next token's text. If the completion ends in it, return the bytes to keep."""
        self._began = self._began or time.monotonic()
        is_late = 0 < self._max_seconds < time.monotonic() - self._began
        for at, byte in enumerate(text):
            if byte == ord("\n"):
                if is_late:
                    return at + 1
                self._indent = 0
            elif self._indent is not None and byte in b" \t":
                self._indent += 1
            elif self._indent is not None and byte != ord("\r"):
                if self._indent < self._min_indent:
                    return at
                self._indent = None
        return None


class WordBan(Rule):
    """Rejects a token that would complete a banned word."""

    needs_all_logits = True

    def __init__(
        self, words: BannedWords, end_tokens: frozenset[int], vocabulary: Vocabulary
    ) -> None:
        self._words, self._end_tokens, self._vocabulary = words, end_tokens, vocabulary
        self._text = bytearray()
        self._token_starts: set[int] = set()
        """Each token's offset in `_text`."""

    def rejects(self, token: int, text: bytes, decoder: ConstrainedDecoder | None) -> bool:
        if token in self._end_tokens:
            return False
        name, vocabulary = text.decode(errors="replace"), self._vocabulary
        if token in (vocabulary.control_tokens.get(name), vocabulary.user_defined_tokens.get(name)):
            return name in self._words.words  # Banning "think" must not ban the token `</think>`.
        if self._words.completed_by(self._text, text, self._token_starts):
            return True
        # The token may commit the reply to an enum value or a JSON string whose rest is forced.
        bound_to = decoder.text_implied_by(token) if decoder else b""
        return self._words.completed_by(self._text, bound_to)

    def filter_text(self, text: bytes) -> bytes:
        self._token_starts.add(len(self._text))
        self._text += text
        return text

    def finish(self, stats: GenerationStats) -> None:
        stats.wrote_banned_word = self._words.completed_by(b"", bytes(self._text))


class PhaseBudgets(Rule):
    """Closes a phase that has a budget once that is spent, or once the model repeats itself."""

    def __init__(self, job: Job) -> None:
        self._phases = job.phases
        self._totals: Counter[str] = Counter()
        """The tokens of each phase, in all visits to it."""

    def enter_phase(self, name: str, n_generated: int, under_grammar: bool) -> None:
        self._name, self._phase = name, self._phases[name]
        self._entered_at, self._loop = n_generated, _LoopDetector()

    def accept(self, token: int) -> None:
        if self._phase.budget is not None:
            self._loop.add(token)
            self._totals[self._name] += 1

    def after_token(self, n_generated: int) -> Verdict:
        if self._phase.budget is None:
            return None
        spent = self._totals[self._name] if self._phase.closing else n_generated - self._entered_at
        return "close_phase" if spent >= self._phase.budget or self._loop.found else None


class _LoopDetector:
    """Detects that the generated tokens end in the same span, several times in a row."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._last_seen: dict[tuple[int, ...], int] = {}
        self._period = self._repeated = 0

    @property
    def found(self) -> bool:
        return self._repeated >= max(MIN_LOOP_TOKENS, (MIN_LOOP_REPEATS - 1) * self._period)

    def add(self, token: int) -> None:
        tokens = self._tokens
        tokens.append(token)
        ngram = tuple(tokens[-LOOP_NGRAM_TOKENS:])
        if self._period and token == tokens[-1 - self._period]:
            self._repeated += 1
        else:
            self._period, self._repeated = len(tokens) - self._last_seen.get(ngram, len(tokens)), 0
        self._last_seen[ngram] = len(tokens)
