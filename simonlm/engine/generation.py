"""The generation of one choice of a job: sampling, forced tokens, phases and stop conditions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from simonlm.engine.backend import LogitsRow, Mask, TopCandidates, Vocabulary
from simonlm.engine.banned_words import BannedWords
from simonlm.engine.grammar import Grammar
from simonlm.engine.job import FinishOutput, GenerationStats, Job, Output, TokenOutput
from simonlm.engine.line_limits import LineLimits
from simonlm.engine.logprobs import LogprobBuffer, PromptScorer, logprob_of
from simonlm.engine.ngram_lookup import NgramLookup
from simonlm.engine.options import EngineOptions
from simonlm.engine.phases import END, Phase, PhaseScanner, Piece
from simonlm.engine.sampling import CANDIDATES_FOR_BANS, Sampler
from simonlm.events import Logprob

MIN_DRAFT_ACCEPTANCE = 0.1
LOOP_NGRAM_TOKENS = 8
MIN_LOOP_REPEATS = 3
MIN_LOOP_TOKENS = 64
"""Legitimate repetition, such as a rule of dashes or a row of zeros, is shorter than this."""


class Generation:
    def __init__(
        self, job: Job, choice: int, vocabulary: Vocabulary, options: EngineOptions
    ) -> None:
        self.job = job
        self.tokens = list(job.prompt)
        self.stats = GenerationStats()
        self.finished = False
        self._choice = choice
        self._vocabulary = vocabulary
        self._hidden_tokens = set(vocabulary.control_tokens.values()) - job.visible
        self._end_tokens = vocabulary.eog_tokens | job.stop_tokens
        phases = job.phases
        if job.min_tokens:
            phases = {
                name: _without_stops(phase, self._end_tokens) for name, phase in phases.items()
            }
        self._scanner = PhaseScanner(phases, job.start)
        self.prompt_scorer = (
            PromptScorer(job, choice, vocabulary) if job.echo_from is not None else None
        )
        # After an echo, a client finds tokens by counting, so every sampled one keeps its logprob.
        drops_logprobs = job.logprobs is not None and not self.prompt_scorer
        self._logprob_buffer = LogprobBuffer(self._scanner) if drops_logprobs else None
        self._end_logprob: Logprob | None = None
        has_line_limits = job.min_indent or job.max_seconds
        self._line_limits = LineLimits(job.min_indent, job.max_seconds) if has_line_limits else None
        self._banned_words = BannedWords(job.banned_words) if job.banned_words else None
        self._generated_text = bytearray()
        self._token_starts: set[int] = set()
        """Each token's offset in `_generated_text`. Both are kept only for banned words."""
        self._sampler = Sampler(job.sampling, job.prompt, choice)
        self._lookup = NgramLookup(job.prompt, job.prediction) if options.guess else None
        # A stop token acts only when it is sampled, so a job with stop tokens can't force any.
        can_force = job.logprobs is None and self._end_tokens == vocabulary.eog_tokens
        self._forces_tokens = options.force_tokens and can_force
        self._outputs: list[Output] = []
        self._constrained = any(phase.grammar for phase in job.phases.values())
        self._grammar: Grammar | None = None
        self._phase_tokens: Counter[str] = Counter()
        """The reply's total tokens in each part that has a token budget, such as the reasoning."""
        many_end_tokens = len(self._end_tokens) > CANDIDATES_FOR_BANS // 2
        bans_many = job.banned_words or (job.min_tokens and many_end_tokens)
        plain = not self._constrained and job.logprobs is None and not bans_many
        self.candidates_only = plain and self._sampler.can_use_top_candidates()
        """Whether backend sampling's top candidates are enough, in place of all the logits."""
        if not job.phases:
            self.finish("stop")
        elif not job.max_tokens:
            self.finish("length")
        else:
            self._enter_phase()
            self._append_forced_tokens()

    @property
    def n_generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def unscored(self) -> int:
        """How many of the prompt's tokens still need a log-probability."""
        return self.prompt_scorer.unscored if self.prompt_scorer else 0

    @property
    def reusable(self) -> list[int]:
        """The tokens that may come from the prefix cache. The others' logits are needed."""
        if self.unscored:
            return self.job.prompt[: -1 - self.unscored]
        return self.tokens[:-1]

    def sample(self, row: LogitsRow) -> None:
        """Sample the next token and append it with any forced tokens that follow, or finish."""
        allowed = self._grammar_mask(self._grammar) if self._grammar else None
        if self._banned_words and not isinstance(row, TopCandidates):
            token = self._sampler.sample_unless(self._spells_banned, row, self._banned, allowed)
        else:
            token = self._sampler.sample(row, self._banned, allowed)
        if token not in self._end_tokens or (token in self._ignored_ends and not self._grammar):
            self._extend(self._cut_before_grammar(token), self._logprob(token, row))
        elif token in self._vocabulary.eog_tokens and self._phase.closing:
            self._close_phase()
        else:
            self._end_logprob = self._logprob(token, row) if self.prompt_scorer else None
            is_hidden = token in self._hidden_tokens
            last = self._scanner.feed_hidden(self._vocabulary.piece(token)) if is_hidden else ()
            self.finish("stop", last)
        self._append_forced_tokens()

    @property
    def room_for_draft(self) -> int:
        return 0 if self.finished else max(0, self.job.max_tokens - self.n_generated - 1)

    @property
    def under_grammar(self) -> bool:
        return self._grammar is not None

    def look_up_draft(self, max_tokens: int) -> tuple[list[int], list[float]]:
        """An n-gram draft, with the probability that it is accepted up to each token."""
        max_tokens = min(max_tokens, self.room_for_draft)
        if not (self._lookup and max_tokens):
            return [], []
        return self._lookup.draft(max_tokens, MIN_DRAFT_ACCEPTANCE)

    def count_draftable(self, tokens: list[int]) -> int:
        """How many of a draft's tokens `max_tokens` and the grammar allow."""
        tokens = tokens[: self.room_for_draft]
        return self._grammar.count_allowed(tokens) if self._grammar and tokens else len(tokens)

    def finish(self, reason: Literal["stop", "length"], last: Sequence[Piece] = ()) -> None:
        self.finished = True
        pieces = (*last, *self._scanner.flush())
        if self._logprob_buffer:
            self._outputs += self._logprob_buffer.release(final=True)
            pieces = (*self._logprob_buffer.pieces, *pieces)
        if self._banned_words:
            text = bytes(self._generated_text)
            self.stats.wrote_banned_word = self._banned_words.completed_by(b"", text)
        marker = self._scanner.marker if self._scanner.phase == END else b""
        output = FinishOutput(
            self.job.id, self._choice, reason, pieces, self.stats, marker, self._end_logprob
        )
        self._outputs.append(output)

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        if self.prompt_scorer and (echo := self.prompt_scorer.take_output()):
            outputs.insert(0, echo)
        return outputs

    def _enter_phase(self) -> None:
        phase = self._load_phase()
        self._entered_at = self.n_generated
        self._loop = _LoopDetector()
        if not phase.inherits:
            self._grammar = phase.grammar.copy() if phase.grammar else None

    def _load_phase(self) -> Phase:
        self._phase = phase = self._scanner.phases[self._scanner.phase]
        self._banned = phase.banned
        self._ignored_ends: set[int] = set()
        """Banned EOG tokens that a stop string contains. They may be sampled, to match it."""
        # `ignore_eos` bans the EOG tokens, but the request can still name one as a stop.
        text_phase = self._scanner.text_phase
        banned_ends = self._vocabulary.eog_tokens & text_phase.banned
        if banned_ends and self.n_generated >= self.job.min_tokens:
            for token in banned_ends - self.job.stop_tokens:
                if any(self._vocabulary.piece(token) in stop for stop in text_phase.stops):
                    self._ignored_ends.add(token)
            self._banned = phase.banned - self._ignored_ends - (banned_ends & self.job.stop_tokens)
        return phase

    def _grammar_mask(self, grammar: Grammar) -> Mask:
        allowed = grammar.allowed()
        if self.n_generated < self.job.min_tokens:
            without_ends = allowed.copy()
            without_ends[list(self._end_tokens)] = False
            if without_ends.any():
                return without_ends
        return allowed

    def _spells_banned(self, token: int) -> bool:
        words, text = self._banned_words, self._text(token)
        if not words or token in self._end_tokens:
            return False
        name, vocabulary = text.decode(errors="replace"), self._vocabulary
        if token in (vocabulary.control_tokens.get(name), vocabulary.user_defined_tokens.get(name)):
            return name in words.words  # Banning "think" must not ban the token `</think>`.
        if words.completed_by(self._generated_text, text, self._token_starts):
            return True
        if not self._grammar:
            return False
        # The token may commit the reply to an enum value or a JSON string whose rest is forced.
        trial = self._grammar.copy()
        trial.accept(token)
        forced = b"" if trial.complete else b"".join(map(self._text, trial.forced()))
        return words.completed_by(self._generated_text, text + forced.partition(b'"')[0])

    def _append_forced_tokens(self) -> None:
        while not self.finished:
            if self._phase_must_close():
                self._close_phase()
            elif self._forces_tokens and self._grammar and (tokens := self._grammar.forced()):
                self._extend(tokens, forced=True)
            else:
                return

    def _phase_must_close(self) -> bool:
        budget = self._phase.budget
        if budget is None:
            return False
        if self._phase.closing:
            spent = self._phase_tokens[self._scanner.phase]
        else:
            spent = self.n_generated - self._entered_at
        return spent >= budget or self._loop.found

    def _close_phase(self) -> None:
        if self._phase.closing:
            self._extend(self._phase.closing, forced=True)
        else:
            self.finish("stop")

    def _cut_before_grammar(self, token: int) -> Sequence[int]:
        """Cut `>{` to `>` if that ends a tag that starts a grammar, which never checked the `{`."""
        if self._constrained and not self._grammar:
            data = self._text(token)
            if (kept := self._scanner.before_grammar(data)) != data:
                text = kept.decode(errors="ignore")
                return self._vocabulary.encode(text, continuing=True, parse_special=False)
        return [token]

    def _extend(
        self, tokens: Sequence[int], logprob: Logprob | None = None, forced: bool = False
    ) -> None:
        for token in tokens:
            if self.finished:
                return
            if forced:
                self.stats.forced += 1
            self._sampler.accept(token, sampled=not forced)
            if self._lookup:
                self._lookup.add(token, chosen=not forced)
            self._append(token, logprob)

    def _append(self, token: int, logprob: Logprob | None) -> None:
        self.tokens.append(token)
        if self._grammar:
            self._grammar.accept(token)
        if self._phase.budget is not None:
            self._loop.add(token)
            self._phase_tokens[self._scanner.phase] += 1
        start_phase = self._scanner.phase
        text = self._text(token)
        kept = self._line_limits.cut(text) if self._line_limits else None
        if text:
            pieces = self._scanner.feed(text := text[:kept])
        else:
            pieces = self._scanner.feed_hidden(self._vocabulary.piece(token))
        if self._banned_words:
            self._token_starts.add(len(self._generated_text))
            self._generated_text += text
        if self._scanner.phase not in (start_phase, END):
            self._enter_phase()
        if self._scanner.phase != END and self._grammar and self._grammar.complete:
            pieces += self._scanner.complete()
            if self._scanner.phase != END:
                self._enter_phase()
        output = TokenOutput(self.job.id, self._choice, token, start_phase, tuple(pieces), logprob)
        if self._logprob_buffer:
            self._logprob_buffer.add(output, len(text))
            self._outputs += self._logprob_buffer.release()
        else:
            self._outputs.append(output)
        if self._scanner.phase == END:
            self.finish("stop")
        elif self.n_generated >= self.job.max_tokens or kept is not None:
            self.finish("length")
        elif self.n_generated == self.job.min_tokens:
            self._scanner.phases = self.job.phases
            self._load_phase()

    def _text(self, token: int) -> bytes:
        return b"" if token in self._hidden_tokens else self._vocabulary.piece(token)

    def _logprob(self, token: int, row: LogitsRow) -> Logprob | None:
        """Report the model's raw log-probabilities, before any sampling parameter is applied."""
        if self.job.logprobs is None or isinstance(row, TopCandidates):
            return None
        return logprob_of(token, row, self.job.logprobs, self._vocabulary)


def _without_stops(phase: Phase, ends: frozenset[int]) -> Phase:
    """A copy of `phase` with no stop strings and with `ends` banned, for use until `min_tokens`."""
    exits = {marker: target for marker, target in phase.exits.items() if target != END}
    return replace(phase, exits=exits, banned=phase.banned | ends)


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
