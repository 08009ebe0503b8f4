"""One choice being written: which token comes next, what it means, and when to stop."""

from typing import Literal

from simonlm.engine.backend import Logits, Vocabulary
from simonlm.engine.job import End, Job, Output, Tally, Token
from simonlm.engine.phases import END, Scanner
from simonlm.engine.sampling import Sampler, log_softmax, shortlist
from simonlm.events import Logprob


class Generation:
    def __init__(self, job: Job, choice: int, vocabulary: Vocabulary) -> None:
        self.job = job
        self.tokens = list(job.prompt)
        self.tally = Tally()
        self.finished = False
        self._choice = choice
        self._vocabulary = vocabulary
        self._hidden = set(vocabulary.controls.values()) - job.visible
        self._scanner = Scanner(job.phases, job.start)
        self._sampler = Sampler(job.sampling, job.prompt, choice)
        self._outputs: list[Output] = []

    @property
    def written(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    def sample(self, logits: Logits) -> None:
        """Add the next token, or finish."""
        phase = self.job.phases[self._scanner.phase]
        token = self._sampler.pick(logits, phase.banned)
        if token in self._vocabulary.ends:
            self.finish("stop")
        else:
            self._append(token, self._logprob(token, logits))

    def finish(self, reason: Literal["stop", "length"]) -> None:
        self.finished = True
        pieces = tuple(self._scanner.flush())
        self._outputs.append(End(self.job.id, self._choice, reason, pieces, self.tally))

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def _append(self, token: int, logprob: Logprob | None) -> None:
        self.tokens.append(token)
        self._sampler.accept(token)
        phase = self._scanner.phase
        data = b"" if token in self._hidden else self._vocabulary.piece(token)
        pieces = tuple(self._scanner.feed(data))
        self._outputs.append(Token(self.job.id, self._choice, token, phase, pieces, logprob))
        if self._scanner.phase == END:
            self.finish("stop")
        elif self.written >= self.job.max_tokens:
            self.finish("length")

    def _logprob(self, token: int, logits: Logits) -> Logprob | None:
        """The model's own probabilities, before any sampling setting."""
        if self.job.logprobs is None:
            return None
        values, piece = log_softmax(logits), self._vocabulary.piece
        best = shortlist(values, self.job.logprobs).tolist() if self.job.logprobs else []
        alternatives = tuple(Logprob(piece(other), float(values[other])) for other in best)
        return Logprob(piece(token), float(values[token]), alternatives)
