"""Drafts from the model's own logits, for steps in which no draft model has run.

A step that waits for memory verifies a few guesses at the next token almost for free. A wrong
guess still gives logits for the token after it, which is often the same as after the right one
(lookahead decoding). Those logits are also kept, for when that guess does occur (token recycling).
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np

from simonlm.engine.backend import Alternative, LogitsRow, SequenceInput, TopCandidates
from simonlm.engine.sampling import top_tokens
from simonlm.engine.sequence import Sequence
from simonlm.engine.speculative import MIN_SPEEDUP, Draft, DraftPlan

ACCEPTANCE_PRIORS = (0.14, 0.08, 0.05)
"""How often the first, second and third guess were right in SmolLM3-3B's sampled prose."""
PRIOR_HITS = 3
OBSERVE_SECONDS_PRIOR = 0.0001
DECAY = 0.99
CANDIDATES_PER_ROW = 16

Scores = dict[int, float]


@dataclass
class _Reply:
    """What the logits have said about one reply. No other reply drafts from it."""

    successors: dict[int, Scores] = field(default_factory=dict)
    """For each token, the candidates for the next one, from when it was last evaluated."""
    lookahead: list[Scores] = field(default_factory=list)
    """The candidates from each wrong guess at the reply's latest token."""

    def guess(self, tokens: list[int]) -> list[int]:
        """The likeliest tokens to follow, best first."""
        scores = dict(self.successors.get(tokens[-1], {}))
        for candidates in self.lookahead:
            for token, score in candidates.items():
                scores[token] = scores.get(token, 0) + score / len(self.lookahead)
        if not scores:  # Any token's logits will start the lookahead.
            scores = {token: 0 for token in tokens[-CANDIDATES_PER_ROW:] if token >= 0}
        # After a wrong guess the model often expects the right one, which has now been written.
        scores.pop(tokens[-1], None)
        return sorted(scores, key=scores.__getitem__, reverse=True)


class LookaheadDrafter:
    """It adds guesses to a lone reply's draft, as alternatives for the first token."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._replies: WeakKeyDictionary[Sequence, _Reply] = WeakKeyDictionary()
        self._guesses: dict[Alternative, float] = {}
        """This step's guesses, each with its prior probability of being right."""
        self._start = 0
        """The index in the generation's tokens that they are guesses for."""
        self._hits = self._expected_hits = 0.0
        """The recent right guesses, and the sum of the priors. Their ratio scales the priors."""
        self._observe_seconds = OBSERVE_SECONDS_PRIOR

    def propose(self, plan: DraftPlan) -> None:
        self._guesses = {}
        if plan.spent_seconds:  # A draft model has run, and its alternatives are likelier.
            return
        if not (plan.max_alternatives and plan.sequences and plan.estimate(0)):
            return
        (sequence,) = plan.sequences
        generation, draft = sequence.generation, plan.drafts.get(sequence, Draft([], []))
        # These decay even while nothing is guessed, so that guesses get another try.
        self._observe_seconds = max(DECAY * self._observe_seconds, OBSERVE_SECONDS_PRIOR)
        self._hits, self._expected_hits = DECAY * self._hits, DECAY * self._expected_hits
        prior_scale = (self._hits + PRIOR_HITS) / (self._expected_hits + PRIOR_HITS)
        missed = 1 - draft.acceptance[0] if draft.tokens else 1
        priors = [missed * prior for prior in ACCEPTANCE_PRIORS[: plan.max_alternatives]]
        hoped = {sequence: [*draft.acceptance, *(prior_scale * prior for prior in priors)]}
        needed = plan.rate({}) * (1 if draft.tokens else MIN_SPEEDUP)
        if not generation.room_for_draft or plan.rate(hoped, self._observe_seconds) <= needed:
            return
        tokens = self._replies.setdefault(sequence, _Reply()).guess(generation.tokens)
        guesses = (Alternative(0, token) for token in tokens if [token] != draft.tokens[:1])
        self._guesses = dict(zip(guesses, priors, strict=False))
        self._start = len(generation.tokens)
        alternatives = {guess: prior_scale * prior for guess, prior in self._guesses.items()}
        plan.drafts[sequence] = replace(draft, alternatives=alternatives)

    def observe(self, sequence: Sequence, decoded: SequenceInput, rows: list[LogitsRow]) -> None:
        """Learn from the logits of a step that verified guesses, once its tokens are sampled."""
        guesses, self._guesses = self._guesses, {}
        if not (verified := guesses.keys() & decoded.alternatives):
            return
        began, reply = self._clock(), self._replies[sequence]
        written = sequence.generation.tokens[self._start :]
        self._hits += sum([guess.token] == written[:1] for guess in verified)
        self._expected_hits += sum(guesses[guess] for guess in verified)
        # Each row's token, with its index in `written`. The first was written before this step.
        chain = enumerate(decoded.tokens[-decoded.n_outputs :], -1)
        reply.lookahead = []
        for (index, token), row in zip([*chain, *decoded.alternatives], rows, strict=True):
            if index < len(written):
                reply.successors[token] = _candidates(row)
            if index == len(written) - 1:
                reply.lookahead.append(reply.successors[token])
        # After a right guess, the runners-up for the latest token are the best that there is.
        if not reply.lookahead and len(written) > 1:
            reply.lookahead = [reply.successors.get(written[-2], {})]
        # Noise only adds time, so one slow step moves the estimate little.
        self._observe_seconds = min(2 * self._observe_seconds, self._clock() - began)


def _candidates(row: LogitsRow) -> Scores:
    """Score the top tokens by their probability's square root, which favours those in many rows."""
    assert not isinstance(row, TopCandidates)
    ids = top_tokens(row, CANDIDATES_PER_ROW)
    roots = np.exp((row[ids] - row[ids[0]]) / 2)
    return dict(zip(ids.tolist(), (roots / np.linalg.norm(roots)).tolist(), strict=True))
