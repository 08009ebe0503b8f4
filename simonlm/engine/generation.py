"""One choice being written: which token comes next, what it means, and when to stop."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from simonlm.engine.backend import LogitsRow, Mask, TopCandidates, Vocabulary
from simonlm.engine.banned_words import BannedWords
from simonlm.engine.grammar import Grammar
from simonlm.engine.job import FinishOutput, GenerationStats, Job, Output, TokenOutput
from simonlm.engine.options import EngineOptions
from simonlm.engine.phases import END, Phase, Piece, Scanner
from simonlm.engine.repetition import Repetition
from simonlm.engine.sampling import ROOM_FOR_BANS, Sampler, log_softmax, top_tokens
from simonlm.engine.speculative import NgramDrafter
from simonlm.events import Logprob

LEAST_ODDS = 0.1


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
        self._hidden = set(vocabulary.control_tokens.values()) - job.visible
        self._ends = vocabulary.eog_tokens | job.stop_tokens
        phases = job.phases
        if job.min_tokens:
            phases = {name: _endless(phase, self._ends) for name, phase in phases.items()}
        self._scanner = Scanner(phases, job.start)
        self._unsettled = None if job.logprobs is None else _Unsettled(self._scanner)
        self._banned_words = BannedWords(job.banned_words) if job.banned_words else None
        self._written_text = bytearray()
        self._token_starts: set[int] = set()
        """The offsets of its tokens. Both are kept only where there are banned words."""
        self._sampler = Sampler(job.sampling, job.prompt, choice)
        self._guesser = NgramDrafter(job.prompt, job.prediction) if options.guess else None
        # A stop token takes effect only when it is sampled.
        self._forces = (
            options.force_tokens and job.logprobs is None and self._ends == vocabulary.eog_tokens
        )
        self._outputs: list[Output] = []
        self._constrained = any(phase.grammar for phase in job.phases.values())
        self._grammar: Grammar | None = None
        self._tokens_in: Counter[str] = Counter()
        """How many tokens were written in each phase that has a budget, over all its visits."""
        bans_many = job.banned_words or (job.min_tokens and len(self._ends) > ROOM_FOR_BANS // 2)
        plain = not self._constrained and job.logprobs is None and not bans_many
        self.candidates_only = plain and self._sampler.can_use_top_candidates()
        """Whether the best few tokens of a row are all that it needs."""
        if not job.phases:
            self.finish("stop")
        elif not job.max_tokens:
            self.finish("length")
        else:
            self._enter()
            self._add_the_inevitable()

    @property
    def written(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    def sample(self, row: LogitsRow) -> None:
        """Add the next token and any that must follow it, or finish."""
        allowed = self._allowed(self._grammar) if self._grammar else None
        if self._banned_words and not isinstance(row, TopCandidates):
            token = self._sampler.pick_unless(self._spells_banned_word, row, self._banned, allowed)
        else:
            token = self._sampler.pick(row, self._banned, allowed)
        if token not in self._ends or (token in self._ignored_ends and not self._grammar):
            self._extend(self._short_of_grammar(token), self._logprob(token, row))
        elif token in self._vocabulary.eog_tokens and self._phase.closing:
            self._close_phase()
        elif token in self._hidden:
            self.finish("stop", self._scanner.feed_hidden(self._vocabulary.piece(token)))
        else:
            self.finish("stop")
        self._add_the_inevitable()

    def guess(self, most: int) -> tuple[list[int], list[float]]:
        """What may come next, and the odds of getting as far as each token."""
        most = min(most, self.job.max_tokens - self.written - 1)
        if not self._guesser or self.finished or most <= 0:
            return [], []
        tokens, odds = self._guesser.guess(most, LEAST_ODDS)
        count = self._grammar.count_allowed(tokens) if self._grammar and tokens else len(tokens)
        return tokens[:count], odds[:count]

    def finish(self, reason: Literal["stop", "length"], last: Sequence[Piece] = ()) -> None:
        self.finished = True
        pieces = (*last, *self._scanner.flush())
        if self._unsettled:
            self._outputs += self._unsettled.release(everything=True)
            pieces = (*self._unsettled.pieces, *pieces)
        if self._banned_words:
            text = bytes(self._written_text)
            self.stats.wrote_banned_word = self._banned_words.completed_by(b"", text)
        marker = self._scanner.marker if self._scanner.phase == END else b""
        self._outputs.append(
            FinishOutput(self.job.id, self._choice, reason, pieces, self.stats, marker)
        )

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def _enter(self) -> None:
        phase = self._look_up_phase()
        self._entered_at = self.written
        self._repetition = Repetition()
        if not phase.inherits:
            self._grammar = phase.grammar.copy() if phase.grammar else None

    def _look_up_phase(self) -> Phase:
        self._phase = phase = self._scanner.phases[self._scanner.phase]
        self._banned = phase.banned
        self._ignored_ends: set[int] = set()
        """End tokens that are written like any hidden token, because a stop string has them."""
        # `ignore_eos` bans the end tokens, but the request can still name one as a stop.
        text_phase = self._scanner.text_phase
        banned_ends = self._vocabulary.eog_tokens & text_phase.banned
        if banned_ends and self.written >= self.job.min_tokens:
            for token in banned_ends - self.job.stop_tokens:
                if any(self._vocabulary.piece(token) in stop for stop in text_phase.stops):
                    self._ignored_ends.add(token)
            self._banned = phase.banned - self._ignored_ends - (banned_ends & self.job.stop_tokens)
        return phase

    def _allowed(self, grammar: Grammar) -> Mask:
        allowed = grammar.allowed()
        if self.written < self.job.min_tokens:
            going_on = allowed.copy()
            going_on[list(self._ends)] = False
            if going_on.any():
                return going_on
        return allowed

    def _spells_banned_word(self, token: int) -> bool:
        words, text = self._banned_words, self._text(token)
        if not words or token in self._ends:
            return False
        name = text.decode(errors="replace")
        if token in (
            self._vocabulary.control_tokens.get(name),
            self._vocabulary.user_defined_tokens.get(name),
        ):
            return name in words.words  # Banning "think" must not ban the token `</think>`.
        if words.completed_by(self._written_text, text, self._token_starts):
            return True
        if not self._grammar:
            return False
        # The token may commit the reply to a choice or a JSON string whose rest is forced.
        ahead = self._grammar.copy()
        ahead.accept(token)
        forced = b"" if ahead.complete else b"".join(map(self._text, ahead.forced()))
        return words.completed_by(self._written_text, text + forced.partition(b'"')[0])

    def _add_the_inevitable(self) -> None:
        while not self.finished:
            if self._exhausted():
                self._close_phase()
            elif self._forces and self._grammar and (tokens := self._grammar.forced()):
                self._extend(tokens, forced=True)
            else:
                return

    def _exhausted(self) -> bool:
        budget = self._phase.budget
        if budget is None:
            return False
        if self._phase.closing:
            spent = self._tokens_in[self._scanner.phase]
        else:
            spent = self.written - self._entered_at
        return spent >= budget or self._repetition.found

    def _close_phase(self) -> None:
        if self._phase.closing:
            self._extend(self._phase.closing, forced=True)
        else:
            self.finish("stop")

    def _short_of_grammar(self, token: int) -> Sequence[int]:
        """A token such as `>{` can end a marker and run on into a grammar that never allowed it."""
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
            self.stats.forced += forced
            self._sampler.accept(token, drawn=not forced)
            if self._guesser:
                self._guesser.add(token, chosen=not forced)
            self._append(token, logprob)

    def _append(self, token: int, logprob: Logprob | None) -> None:
        self.tokens.append(token)
        if self._grammar:
            self._grammar.accept(token)
        if self._phase.budget is not None:
            self._repetition.add(token)
            self._tokens_in[self._scanner.phase] += 1
        began = self._scanner.phase
        if text := self._text(token):
            pieces = self._scanner.feed(text)
        else:
            pieces = self._scanner.feed_hidden(self._vocabulary.piece(token))
        if self._banned_words:
            self._token_starts.add(len(self._written_text))
            self._written_text += text
        if self._scanner.phase not in (began, END):
            self._enter()
        if self._scanner.phase != END and self._grammar and self._grammar.complete:
            pieces += self._scanner.complete()
            if self._scanner.phase != END:
                self._enter()
        output = TokenOutput(self.job.id, self._choice, token, began, tuple(pieces), logprob)
        if self._unsettled:
            self._unsettled.add(output, len(text))
            self._outputs += self._unsettled.release()
        else:
            self._outputs.append(output)
        if self._scanner.phase == END:
            self.finish("stop")
        elif (written := self.written) >= self.job.max_tokens:
            self.finish("length")
        elif written == self.job.min_tokens:
            self._scanner.phases = self.job.phases
            self._look_up_phase()

    def _text(self, token: int) -> bytes:
        return b"" if token in self._hidden else self._vocabulary.piece(token)

    def _logprob(self, token: int, row: LogitsRow) -> Logprob | None:
        """The model's own probabilities, before any sampling setting."""
        if self.job.logprobs is None or isinstance(row, TopCandidates):
            return None
        values, piece = log_softmax(row), self._vocabulary.piece
        best = top_tokens(values, self.job.logprobs).tolist() if self.job.logprobs else []
        alternatives = tuple(Logprob(piece(other), float(values[other])) for other in best)
        return Logprob(piece(token), float(values[token]), alternatives)


class _Unsettled:
    """Holds each token back until it is known whether any of its text reaches the output.

    A token that is hidden, or all inside a marker or a stop string, loses its log-probability.
    """

    def __init__(self, scanner: Scanner) -> None:
        self.pieces: list[Piece] = []
        """Text that goes out with the next token to be released."""
        self._scanner = scanner
        self._tokens: deque[tuple[TokenOutput, range]] = deque()
        self._offset = 0

    def add(self, token: TokenOutput, size: int) -> None:
        self._tokens.append((token, range(self._offset, self._offset + size)))
        self._offset += size
        self.pieces += token.pieces

    def release(self, everything: bool = False) -> list[TokenOutput]:
        settled, left_out = self._scanner.settled, self._scanner.left_out
        released = []
        while self._tokens:
            token, span = self._tokens[0]
            shown = any(at < settled and at not in left_out for at in span)
            if not (shown or span.stop <= settled or everything):
                break
            self._tokens.popleft()
            released.append(replace(token, pieces=(), logprob=token.logprob if shown else None))
        if released:
            released[-1] = replace(released[-1], pieces=tuple(self.pieces))
            self.pieces = []
        return released


def _endless(phase: Phase, ends: frozenset[int]) -> Phase:
    """The phase as it is before the reply has `min_tokens`."""
    exits = {marker: target for marker, target in phase.exits.items() if target != END}
    return replace(phase, exits=exits, banned=phase.banned | ends)
