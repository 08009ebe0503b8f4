"""The log-probabilities of a reply's tokens, and of an echoed prompt's."""

import math
from collections import deque
from collections.abc import Sequence

from simonlm.engine.backend import Logits, LogitsRow, TopCandidates, Vocabulary
from simonlm.engine.job import Job, PromptOutput, TokenOutput
from simonlm.engine.phases import PhaseScanner, Piece
from simonlm.engine.sampling import log_softmax, top_tokens
from simonlm.events import Logprob


def logprob_of(token: int, row: Logits, alternatives: int, vocabulary: Vocabulary) -> Logprob:
    values = log_softmax(row)
    best = top_tokens(values, alternatives).tolist() if alternatives else []
    others = tuple(Logprob(vocabulary.piece(other), float(values[other])) for other in best)
    return Logprob(vocabulary.piece(token), float(values[token]), others)


class PromptScorer:
    """Collects an echoed prompt's log-probabilities as it is prefilled, if the job wants them."""

    def __init__(self, job: Job, choice: int, vocabulary: Vocabulary) -> None:
        self._job, self._choice, self._vocabulary = job, choice, vocabulary
        self._text: str | None = vocabulary.decode(job.prompt[job.echo_from :])
        self._logprobs = [Logprob(vocabulary.piece(job.prompt[0]), math.nan)]

    @property
    def unscored(self) -> int:
        return 0 if self._job.logprobs is None else len(self._job.prompt) - len(self._logprobs)

    def add(self, position: int, rows: Sequence[LogitsRow]) -> None:
        """`rows` are the logits from `position` on. A preempted job may evaluate some twice."""
        for predicted, row in enumerate(rows, position + 1):
            if self.unscored and predicted == len(self._logprobs):
                assert not isinstance(row, TopCandidates)
                token, alternatives = self._job.prompt[predicted], self._job.logprobs or 0
                self._logprobs.append(logprob_of(token, row, alternatives, self._vocabulary))

    def take_output(self) -> PromptOutput | None:
        """Call this once the prefill has ended. Only the first call returns the output."""
        text, self._text = self._text, None
        if text is None:
            return None
        logprobs = () if self._job.logprobs is None else self._logprobs[self._job.echo_from :]
        return PromptOutput(self._job.id, self._choice, text, tuple(logprobs))


class LogprobBuffer:
    """Holds each token back until it is known whether any of its text reaches the output.

    A token with no text, or all inside a stop string or a tag like `</think>`, loses its logprob.
    """

    def __init__(self, scanner: PhaseScanner) -> None:
        self.pieces: list[Piece] = []
        """The text to attach to the next token that is released."""
        self._scanner = scanner
        self._tokens: deque[tuple[TokenOutput, range]] = deque()
        self._offset = 0

    def add(self, token: TokenOutput, size: int) -> None:
        self._tokens.append((token, range(self._offset, self._offset + size)))
        self._offset += size
        self.pieces += token.pieces

    def release(self, final: bool = False) -> list[TokenOutput]:
        n_released, omitted = self._scanner.n_released, self._scanner.omitted
        released = []
        while self._tokens:
            token, span = self._tokens[0]
            shown = any(at < n_released and at not in omitted for at in span)
            if not (shown or span.stop <= n_released or final):
                break
            self._tokens.popleft()
            released.append(token._replace(pieces=(), logprob=token.logprob if shown else None))
        if released:
            released[-1] = released[-1]._replace(pieces=tuple(self.pieces))
            self.pieces = []
        return released
