"""One choice being written: which token comes next, what it means, and when to stop."""

from collections.abc import Sequence
from typing import Literal

from simonlm.engine.backend import Row, Shortlist, Vocabulary
from simonlm.engine.grammar import Grammar
from simonlm.engine.guessing import Guesser
from simonlm.engine.job import End, Job, Output, Shortcuts, Tally, Token
from simonlm.engine.phases import END, Scanner
from simonlm.engine.repetition import Repetition
from simonlm.engine.sampling import Sampler, log_softmax, shortlist
from simonlm.events import Logprob

LEAST_ODDS = 0.1


class Generation:
    def __init__(self, job: Job, choice: int, vocabulary: Vocabulary, shortcuts: Shortcuts) -> None:
        self.job = job
        self.tokens = list(job.prompt)
        self.tally = Tally()
        self.finished = False
        self._choice = choice
        self._vocabulary = vocabulary
        self._hidden = set(vocabulary.controls.values()) - job.visible
        self._scanner = Scanner(job.phases, job.start)
        self._sampler = Sampler(job.sampling, job.prompt, choice)
        self._guesser = Guesser(job.prompt, job.prediction) if shortcuts.guess else None
        self._forces = shortcuts.force_tokens and job.logprobs is None
        self._outputs: list[Output] = []
        self._constrained = any(phase.grammar for phase in job.phases.values())
        self._grammar: Grammar | None = None
        plain = not self._constrained and job.logprobs is None
        self.shortlisted = plain and self._sampler.can_use_shortlist()
        """Whether the best few tokens of a row are all that it needs."""
        if job.phases:
            self._enter()
            self._add_the_inevitable()
        else:
            self.finish("stop")

    @property
    def written(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    def sample(self, row: Row) -> None:
        """Add the next token and any that must follow it, or finish."""
        allowed = self._grammar.allowed() if self._grammar else None
        token = self._sampler.pick(row, self._phase.banned, allowed)
        if token in self._vocabulary.ends:
            self._close_phase()
        else:
            self._extend(self._short_of_grammar(token), self._logprob(token, row))
        self._add_the_inevitable()

    def guess(self, most: int) -> tuple[list[int], list[float]]:
        """What may come next, and the odds of getting as far as each token."""
        most = min(most, self.job.max_tokens - self.written - 1)
        if not self._guesser or self.finished or most <= 0:
            return [], []
        tokens, odds = self._guesser.guess(most, LEAST_ODDS)
        count = self._grammar.count_allowed(tokens) if self._grammar and tokens else len(tokens)
        return tokens[:count], odds[:count]

    def finish(self, reason: Literal["stop", "length"]) -> None:
        self.finished = True
        pieces = tuple(self._scanner.flush())
        marker = self._scanner.marker if self._scanner.phase == END else b""
        self._outputs.append(End(self.job.id, self._choice, reason, pieces, self.tally, marker))

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def _enter(self) -> None:
        self._phase = phase = self.job.phases[self._scanner.phase]
        self._entered_at = self.written
        self._repetition = Repetition()
        if not phase.inherits:
            self._grammar = phase.grammar.copy() if phase.grammar else None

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
        return self.written - self._entered_at >= budget or self._repetition.found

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
                return self._vocabulary.encode(text, continuing=True, controls=False)
        return [token]

    def _extend(
        self, tokens: Sequence[int], logprob: Logprob | None = None, forced: bool = False
    ) -> None:
        for token in tokens:
            if self.finished:
                return
            self.tally.forced += forced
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
        began = self._scanner.phase
        pieces = self._scanner.feed(self._text(token))
        if self._scanner.phase not in (began, END):
            self._enter()
        if self._scanner.phase != END and self._grammar and self._grammar.complete:
            pieces += self._scanner.complete()
            if self._scanner.phase != END:
                self._enter()
        self._outputs.append(Token(self.job.id, self._choice, token, began, tuple(pieces), logprob))
        if self._scanner.phase == END:
            self.finish("stop")
        elif self.written >= self.job.max_tokens:
            self.finish("length")

    def _text(self, token: int) -> bytes:
        return b"" if token in self._hidden else self._vocabulary.piece(token)

    def _logprob(self, token: int, row: Row) -> Logprob | None:
        """The model's own probabilities, before any sampling setting."""
        if self.job.logprobs is None or isinstance(row, Shortlist):
            return None
        values, piece = log_softmax(row), self._vocabulary.piece
        best = shortlist(values, self.job.logprobs).tolist() if self.job.logprobs else []
        alternatives = tuple(Logprob(piece(other), float(values[other])) for other in best)
        return Logprob(piece(token), float(values[token]), alternatives)
