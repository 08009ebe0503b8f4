"""The generation of one choice of a job: sampling under its rules and grammars, and phases."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from simonlm.engine.backend import Logits, LogitsRow, Mask, TopCandidates, Vocabulary
from simonlm.engine.constrained_decoding import ConstrainedDecoder, decoder_for
from simonlm.engine.job import FinishOutput, GenerationStats, Job, Output, TokenOutput
from simonlm.engine.logprobs import LogprobBuffer, PromptScorer, logprob_of
from simonlm.engine.ngram_lookup import CachedReply, NgramLookup
from simonlm.engine.options import EngineOptions
from simonlm.engine.phases import END, PhaseScanner, Piece
from simonlm.engine.rules import rules_for
from simonlm.engine.sampling import Sampler
from simonlm.events import Logprob

MIN_DRAFT_ACCEPTANCE = 0.1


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
        self._scanner = PhaseScanner(job.phases, job.start)
        self._rules = rules_for(job, vocabulary, self._scanner) if job.phases else []
        self._must_close_phase = False
        self.prompt_scorer = (
            PromptScorer(job, choice, vocabulary) if job.echo_from is not None else None
        )
        # After an echo, a client finds tokens by counting, so every sampled one keeps its logprob.
        drops_logprobs = job.logprobs is not None and not self.prompt_scorer
        self._logprob_buffer = LogprobBuffer(self._scanner) if drops_logprobs else None
        self._sampler = Sampler(job.sampling, job.prompt, choice)
        self._lookup = NgramLookup(job.prompt, job.prediction) if options.speculative else None
        self._outputs: list[Output] = []
        self.has_grammar = any(phase.grammar for phase in job.phases.values())
        """Whether any phase has a grammar. `under_grammar` says whether one applies now."""
        self._decoder: ConstrainedDecoder | None = None
        self._uncommitted: list[tuple[int, Logprob | None]] = []
        """The last of `tokens`, which have no output yet because the decoder may roll them back."""
        self._needs_all_logits = any(rule.needs_all_logits for rule in self._rules)
        plain = not self.has_grammar and job.logprobs is None and not self._needs_all_logits
        self.candidates_only = plain and self._sampler.can_use_top_candidates()
        """Whether backend sampling's top candidates are enough, in place of all the logits."""
        if not job.phases:
            self._finish("stop")
            return
        self._enter_phase()
        self._check_limits()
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
        banned: frozenset[int] = frozenset()
        for rule in self._rules:
            if rule.banned:
                banned = banned | rule.banned if banned else rule.banned
        if self._decoder and not isinstance(row, TopCandidates):
            token = self._sample_under_grammar(row, banned, self._decoder)
        else:
            token = self._sample(row, banned)
        if token is None:
            del self.tokens[-len(self._uncommitted) :]
            self._uncommitted = []
            self._check_limits()
        else:
            self._take(token, row)
        self._close_spent_phases()

    @property
    def room_for_draft(self) -> int:
        return 0 if self.finished else max(0, self.job.max_tokens - self.n_generated - 1)

    @property
    def under_grammar(self) -> bool:
        return self._decoder is not None

    @property
    def is_copying(self) -> bool:
        return self._lookup is not None and self._lookup.is_copying

    def recall(self, replies: list[CachedReply]) -> None:
        """Look n-grams up in these earlier replies too."""
        if self._lookup:
            self._lookup.recall(replies)

    def look_up_draft(self, max_tokens: int) -> tuple[list[int], list[float]]:
        """An n-gram draft, with the probability that it is accepted up to each token."""
        max_tokens = min(max_tokens, self.room_for_draft)
        if not (self._lookup and max_tokens):
            return [], []
        return self._lookup.draft(max_tokens, MIN_DRAFT_ACCEPTANCE)

    def logit_noise(self, depth: int, token: int) -> float:
        """What sampling will add to the token's logit after `depth` accepted draft tokens."""
        return self._sampler.logit_noise(depth, token)

    def forced_draft(self, max_tokens: int) -> list[int]:
        """A draft of the text that the grammar forces next, if any."""
        max_tokens = min(max_tokens, self.room_for_draft)
        return self._decoder.forced_draft()[:max_tokens] if self._decoder and max_tokens else []

    def count_draftable(self, tokens: list[int]) -> int:
        """How many of a draft's tokens `max_tokens` and the grammar allow."""
        tokens = tokens[: self.room_for_draft]
        return self._decoder.count_allowed(tokens) if self._decoder and tokens else len(tokens)

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        if self.prompt_scorer and (echo := self.prompt_scorer.take_output()):
            outputs.insert(0, echo)
        return outputs

    def _finish(
        self,
        reason: Literal["stop", "length"],
        last: Sequence[Piece] = (),
        logprob: Logprob | None = None,
    ) -> None:
        self.finished = True
        pieces = (*last, *self._scanner.flush())
        if self._logprob_buffer:
            self._outputs += self._logprob_buffer.release(final=True)
            pieces = (*self._logprob_buffer.pieces, *pieces)
        for rule in self._rules:
            rule.finish(self.stats)
        marker = self._scanner.marker if self._scanner.phase == END else b""
        self._outputs.append(
            FinishOutput(self.job.id, self._choice, reason, pieces, self.stats, marker, logprob)
        )

    def _enter_phase(self, decoder: ConstrainedDecoder | None = None) -> None:
        """`decoder` is given if it has already followed the phase's first bytes."""
        self._phase = phase = self.job.phases[self._scanner.phase]
        if phase.grammar and not decoder:
            decoder = decoder_for(phase.grammar, self._vocabulary, self._scanner.opener)
        if decoder or not phase.inherits:
            self._decoder = decoder
        for rule in self._rules:
            rule.enter_phase(self._scanner.phase, self.n_generated, self.under_grammar)

    def _sample(self, row: LogitsRow, banned: frozenset[int], allowed: Mask | None = None) -> int:
        rejects = self._is_rejected if self._needs_all_logits else None
        return self._sampler.sample(row, banned, allowed, rejects)

    def _is_rejected(self, token: int) -> bool:
        return any(rule.rejects(token, self._text(token), self._decoder) for rule in self._rules)

    def _sample_under_grammar(
        self, logits: Logits, banned: frozenset[int], decoder: ConstrainedDecoder
    ) -> int | None:
        """Sample freely, and again under a mask if need be. None means a rollback."""
        token = self._sample(logits, banned)
        if decoder.allows(token) or self._grammar_entry(token):
            return token
        if (allowed := decoder.overrule(logits)) is None:
            return None
        return self._sample(logits, banned, allowed)

    def _take(self, token: int, row: LogitsRow) -> None:
        """Append a sampled token, unless a rule takes it for the end of its phase or the reply."""
        for rule in self._rules:
            if verdict := rule.before_token(token):
                break
        if verdict is None:
            self._append_sampled(token, self._logprob(token, row))
        elif verdict == "close_phase":
            self._close_phase()
        else:
            self._flush_uncommitted()
            is_hidden = token in self._hidden_tokens
            last = self._scanner.feed_hidden(self._vocabulary.piece(token)) if is_hidden else ()
            self._finish(verdict, last, self._logprob(token, row) if self.prompt_scorer else None)

    def _close_spent_phases(self) -> None:
        while self._must_close_phase and not self.finished:
            self._close_phase()

    def _close_phase(self) -> None:
        if not self._phase.closing:
            self._finish("stop")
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
        if not (crossing := self._scanner.grammar_within(text)):
            return None
        offset, grammar, opener = crossing
        decoder = decoder_for(grammar, self._vocabulary, opener)
        rest = decoder.advance_text(text[offset:])
        return (text[:offset], None) if rest is None else (text[:offset] + rest, decoder)

    def _append_sampled(self, token: int, logprob: Logprob | None) -> None:
        if not (self.has_grammar and (entry := self._grammar_entry(token))):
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
            if self._uncommitted:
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
        for rule in self._rules:
            rule.accept(token)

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
        hidden = b""
        if token in self._hidden_tokens:
            hidden, text = text, b""
        elif logprob:
            logprob = replace(logprob, token=text)
        for rule in self._rules:
            text = rule.filter_text(text)
        pieces = self._scanner.feed_hidden(hidden) if hidden else self._scanner.feed(text)
        if self._scanner.phase not in (start_phase, END):
            self._enter_phase(entered)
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
            self._finish("stop")
            return
        n_generated = self.n_generated
        for rule in self._rules:
            if verdict := rule.after_token(n_generated):
                break
        # A phase is closed later, since more tokens of a tag or of its closing may be due.
        self._must_close_phase = verdict == "close_phase"
        if verdict and verdict != "close_phase":
            self._flush_uncommitted()
            self._finish(verdict)

    def _text(self, token: int) -> bytes:
        return b"" if token in self._hidden_tokens else self._vocabulary.piece(token)

    def _logprob(self, token: int, row: LogitsRow) -> Logprob | None:
        """Report the model's raw log-probabilities, before any sampling parameter is applied."""
        if self.job.logprobs is None or isinstance(row, TopCandidates):
            return None
        return logprob_of(token, row, self.job.logprobs, self._vocabulary)
