"""The generation of one choice of a job: sampling, grammars, phases and stop conditions."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

from simonlm.engine.backend import Logits, LogitsRow, Mask, TopCandidates, Vocabulary
from simonlm.engine.banned_words import BannedWords
from simonlm.engine.constrained_decoding import ConstrainedDecoder, decoder_for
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
        self._reached_line_limit = False
        self._banned_words = BannedWords(job.banned_words) if job.banned_words else None
        self._generated_text = bytearray()
        self._token_starts: set[int] = set()
        """Each token's offset in `_generated_text`. Both are kept only for banned words."""
        self._sampler = Sampler(job.sampling, job.prompt, choice)
        self._lookup = NgramLookup(job.prompt, job.prediction) if options.speculative else None
        self._outputs: list[Output] = []
        self._constrained = any(phase.grammar for phase in job.phases.values())
        self._decoder: ConstrainedDecoder | None = None
        self._uncommitted: list[tuple[int, Logprob | None]] = []
        """The last of `tokens`, which have no output yet because the decoder may roll them back."""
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
            self._close_spent_phases()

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
        """Append the next token, or finish. Under a grammar this may remove tokens instead."""
        if self._decoder and not isinstance(row, TopCandidates):
            token = self._sample_under_grammar(row, self._decoder)
        else:
            token = self._sample(row, self._banned)
        if token is None:
            del self.tokens[-len(self._uncommitted) :]
            self._uncommitted = []
        elif token not in self._end_tokens or (token in self._ignored_ends and not self._decoder):
            self._append_sampled(token, self._logprob(token, row))
        elif token in self._vocabulary.eog_tokens and self._phase.closing:
            self._close_phase()
        else:
            self._end_logprob = self._logprob(token, row) if self.prompt_scorer else None
            self._flush_uncommitted()
            is_hidden = token in self._hidden_tokens
            last = self._scanner.feed_hidden(self._vocabulary.piece(token)) if is_hidden else ()
            self.finish("stop", last)
        self._close_spent_phases()

    @property
    def room_for_draft(self) -> int:
        return 0 if self.finished else max(0, self.job.max_tokens - self.n_generated - 1)

    @property
    def under_grammar(self) -> bool:
        return self._decoder is not None

    def look_up_draft(self, max_tokens: int) -> tuple[list[int], list[float]]:
        """An n-gram draft, with the probability that it is accepted up to each token."""
        max_tokens = min(max_tokens, self.room_for_draft)
        if not (self._lookup and max_tokens):
            return [], []
        return self._lookup.draft(max_tokens, MIN_DRAFT_ACCEPTANCE)

    def forced_draft(self, max_tokens: int) -> list[int]:
        """A draft of the text that the grammar forces next, if any."""
        max_tokens = min(max_tokens, self.room_for_draft)
        return self._decoder.forced_draft()[:max_tokens] if self._decoder and max_tokens else []

    def count_draftable(self, tokens: list[int]) -> int:
        """How many of a draft's tokens `max_tokens` and the grammar allow."""
        tokens = tokens[: self.room_for_draft]
        return self._decoder.count_allowed(tokens) if self._decoder and tokens else len(tokens)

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
        if phase.grammar:
            self._decoder = decoder_for(phase.grammar, self._vocabulary, self._scanner.opener)
        elif not phase.inherits:
            self._decoder = None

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

    def _sample(self, row: LogitsRow, banned: Collection[int], allowed: Mask | None = None) -> int:
        if self._banned_words and not isinstance(row, TopCandidates):
            return self._sampler.sample_unless(self._spells_banned, row, banned, allowed)
        return self._sampler.sample(row, banned, allowed)

    def _sample_under_grammar(self, logits: Logits, decoder: ConstrainedDecoder) -> int | None:
        """Sample freely, and again under a mask if need be. None means a rollback."""
        too_early = self._end_tokens if self.n_generated < self.job.min_tokens else frozenset()
        token = self._sample(logits, too_early)
        if decoder.allows(token) or self._grammar_entry(token):
            return token
        if (allowed := decoder.overrule(logits)) is None:
            return None
        without_ends = allowed.copy()
        without_ends[list(too_early)] = False
        return self._sample(logits, (), without_ends if without_ends.any() else allowed)

    def _spells_banned(self, token: int) -> bool:
        words, text = self._banned_words, self._text(token)
        if not words or token in self._end_tokens:
            return False
        name, vocabulary = text.decode(errors="replace"), self._vocabulary
        if token in (vocabulary.control_tokens.get(name), vocabulary.user_defined_tokens.get(name)):
            return name in words.words  # Banning "think" must not ban the token `</think>`.
        if words.completed_by(self._generated_text, text, self._token_starts):
            return True
        # The token may commit the reply to an enum value or a JSON string whose rest is forced.
        bound_to = self._decoder.text_implied_by(token) if self._decoder else b""
        return words.completed_by(self._generated_text, bound_to)

    def _close_spent_phases(self) -> None:
        while not self.finished and self._phase_must_close():
            self._close_phase()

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
        if not self._phase.closing:
            self.finish("stop")
        for token in self._phase.closing:
            if not self.finished:
                self.stats.forced += 1
                self._append(token, None, sampled=False)

    def _grammar_entry(self, token: int) -> tuple[bytes, ConstrainedDecoder | None] | None:
        """Look into a token such as `>{`, which ends a tag and begins the text of its grammar.

        Return its output and that grammar's decoder. If the grammar refuses the token's second
        part, return only the first, with no decoder.
        """
        text = self._text(token)
        if not (self._constrained and (crossing := self._scanner.grammar_within(text))):
            return None
        offset, grammar, opener = crossing
        decoder = decoder_for(grammar, self._vocabulary, opener)
        rest = decoder.advance_text(text[offset:])
        return (text[:offset], None) if rest is None else (text[:offset] + rest, decoder)

    def _append_sampled(self, token: int, logprob: Logprob | None) -> None:
        if not (entry := self._grammar_entry(token)):
            self._append(token, logprob)
            return
        text, decoder = entry
        if decoder:
            self._record(token)
            self._output(token, text, logprob, entered=decoder)
            self._check_limits()
            return
        tag_end = text.decode(errors="ignore")
        for part in self._vocabulary.encode(tag_end, continuing=True, parse_special=False):
            if not self.finished:
                self._append(part, logprob)

    def _append(self, token: int, logprob: Logprob | None, sampled: bool = True) -> None:
        self._record(token, sampled)
        texts = self._decoder.advance(token) if self._decoder else [self._vocabulary.piece(token)]
        if texts:
            self._output_uncommitted(texts[:-1])
            self._output(token, texts[-1], logprob)
        else:
            self._uncommitted.append((token, logprob))
        self._check_limits()

    def _record(self, token: int, sampled: bool = True) -> None:
        self.tokens.append(token)
        self._sampler.accept(token)
        if self._lookup:
            self._lookup.add(token, chosen=sampled)
        if self._phase.budget is not None:
            self._loop.add(token)
            self._phase_tokens[self._scanner.phase] += 1

    def _flush_uncommitted(self) -> None:
        if self._decoder and self._uncommitted:
            self._output_uncommitted(self._decoder.flush())

    def _output_uncommitted(self, texts: list[bytes]) -> None:
        uncommitted, self._uncommitted = self._uncommitted, []
        for (token, logprob), text in zip(uncommitted, texts, strict=True):
            self._output(token, text, logprob, is_latest=False)

    def _output(
        self,
        token: int,
        text: bytes,
        logprob: Logprob | None,
        is_latest: bool = True,
        entered: ConstrainedDecoder | None = None,
    ) -> None:
        """Assign the token's text to phases. `entered` has followed the part that starts one."""
        if (start_phase := self._scanner.phase) == END:
            return
        if token in self._hidden_tokens:
            pieces, text = self._scanner.feed_hidden(text), b""
        else:
            if logprob:
                logprob = replace(logprob, token=text)
            if text and self._line_limits and (kept := self._line_limits.cut(text)) is not None:
                text, self._reached_line_limit = text[:kept], True
            pieces = self._scanner.feed(text)
        if self._banned_words:
            self._token_starts.add(len(self._generated_text))
            self._generated_text += text
        if self._scanner.phase not in (start_phase, END):
            self._enter_phase()
            self._decoder = entered or self._decoder
        if is_latest and self._scanner.phase != END and self._decoder and self._decoder.complete:
            pieces += self._scanner.complete()
            if self._scanner.phase != END:
                self._enter_phase()
        output = TokenOutput(self.job.id, self._choice, token, start_phase, tuple(pieces), logprob)
        if self._logprob_buffer:
            self._logprob_buffer.add(output, len(text))
            self._outputs += self._logprob_buffer.release()
        else:
            self._outputs.append(output)

    def _check_limits(self) -> None:
        if self._scanner.phase == END:
            self.finish("stop")
        elif self.n_generated >= self.job.max_tokens or self._reached_line_limit:
            self._flush_uncommitted()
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
