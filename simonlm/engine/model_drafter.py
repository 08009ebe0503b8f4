"""The drafter that runs a draft model or an MTP head, for as many steps as are expected to pay."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection
from heapq import nlargest
from itertools import accumulate
from operator import itemgetter, mul
from typing import NamedTuple, Protocol

from simonlm.engine.backend import Alternative
from simonlm.engine.generation import Generation
from simonlm.engine.sequence import Sequence
from simonlm.engine.speculative import Draft, DraftPlan
from simonlm.request import Retention

MAX_STEPS = 12
LOOKAHEAD_STEPS = 4
"""One more token may not beat an n-gram draft where several would, so this many are weighed."""
MIN_SPEEDUP = 1.03
PROBE_SHARE = 0.01
"""Where drafting doesn't pay, this share of the time goes to finding out whether it does again."""
MAX_SKIPPED_STEPS = 32
"""Where it doesn't pay, it is also weighed ever less often, down to once in this many steps."""
EXPECTED_REPLY_TOKENS = 64
"""The draft model's prefill has to pay for itself within this many tokens."""
CONFIDENCE_BUCKETS = (0.08, 0.15, 0.3, 0.5, 0.7, 0.9)
ACCEPTANCE_PRIORS = (0.06, 0.11, 0.24, 0.42, 0.6, 0.8, 0.9)
"""The prior acceptance rate of each bucket, rounded from SmolLM2-135M drafting for SmolLM3-3B."""
MEAN_ACCEPTANCE_PRIOR = 0.6
PRIOR_TRIES = 6
DECAY = 0.99


class SourceDraft(NamedTuple):
    """A draft in the target's tokens, with the source's confidence in each token."""

    tokens: list[int]
    confidences: list[float]
    alternatives: dict[Alternative, float]


class DraftSource(Protocol):
    """A `DraftModel` or an `MtpModel`, which drafts a token at a time."""

    @property
    def last_batch_tokens(self) -> int:
        """How many tokens the last `extend` evaluated."""

    def keep_only(self, generations: Collection[Generation]) -> None:
        """Stop following any other reply."""

    def drop_erased(self, is_erased: Callable[[Retention], bool]) -> None:
        """Drop what is cached of the erased replies that are no longer followed."""

    def tokens_behind(self, generation: Generation) -> int:
        """How many tokens a draft would first have to evaluate."""

    def follow(self, sequence: Sequence) -> bool:
        """Take the reply's new text, and drop the last draft. False if it can't be drafted now."""

    def extend(self, generations: list[Generation]) -> list[Generation]:
        """Draft one more token for each, in one batch. Returns those that got one."""

    def draft(self, generation: Generation) -> SourceDraft: ...


class _Rate:
    """A share of hits, in which the latest tries count most."""

    def __init__(self, prior: float) -> None:
        self._hits, self._tries = PRIOR_TRIES * prior, float(PRIOR_TRIES)

    @property
    def value(self) -> float:
        return self._hits / self._tries

    def add(self, hit: bool) -> None:
        self._hits, self._tries = DECAY * self._hits + int(hit), DECAY * self._tries + 1


class _Acceptance:
    """How often a draft token is right, if those before it were: in all, and by its confidence.

    Alternatives count only by their confidence.
    """

    def __init__(self) -> None:
        self.mean = _Rate(MEAN_ACCEPTANCE_PRIOR)
        self._buckets = [_Rate(prior) for prior in ACCEPTANCE_PRIORS]

    def at(self, confidence: float) -> _Rate:
        return self._buckets[bisect_left(CONFIDENCE_BUCKETS, confidence)]


class _Proposal(NamedTuple):
    start: int
    drafted: SourceDraft
    acceptance: _Acceptance


class ModelDrafter:
    def __init__(
        self, model: DraftSource, snapshots: int = 0, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        """A hybrid target's `snapshots` limit the steps, since a longer draft costs it a redo."""
        self._model, self._clock = model, clock
        self._max_steps = snapshots or MAX_STEPS
        self._acceptance: dict[tuple[bool, bool], _Acceptance] = defaultdict(_Acceptance)
        self._proposals: dict[Generation, _Proposal] = {}
        self._step_seconds: dict[int, float] = {}
        """The time of one step of the draft model, by its number of sequences."""
        self._prefill_token_seconds = 0.0
        self._probe_seconds = 0.0
        self._skip, self._skips_left = 0, 0

    def propose(self, plan: DraftPlan) -> None:
        self._score_proposals()
        if not (plain := plan.estimate(0)):  # A prefill's first token never waits for a draft.
            return
        self._probe_seconds += PROBE_SHARE * plain[0]
        if self._skips_left:
            self._skips_left -= 1
            return
        self._model.keep_only([sequence.generation for sequence in plan.sequences])
        active = [sequence for sequence in plan.sequences if self._may_gain(sequence, plan)]
        if not active:
            return
        behind = sum(self._model.tokens_behind(sequence.generation) for sequence in active)
        catch_up = behind * self._prefill_token_seconds
        horizon = min(EXPECTED_REPLY_TOKENS, *(s.generation.room_for_draft for s in active))
        pays = self._pays(plan, {s: Draft([], []) for s in active}, MIN_SPEEDUP, catch_up / horizon)
        if not pays and self._probe_seconds < catch_up + self._seconds_a_step(len(active)):
            if not plan.drafts:
                self._skips_left = self._skip = min(2 * self._skip + 1, MAX_SKIPPED_STEPS)
            return
        began = self._clock()
        self._draft(plan, active)
        if pays:
            self._skip, self._probe_seconds = 0, 0.0
        else:
            self._probe_seconds -= self._clock() - began

    def drop_erased(
        self, is_erased: Callable[[Retention], bool], running: Collection[Generation]
    ) -> None:
        self._score_proposals()  # This lets go of them, and so of their replies' text.
        self._model.keep_only(running)
        self._model.drop_erased(is_erased)

    def _may_gain(self, sequence: Sequence, plan: DraftPlan) -> bool:
        """Whether the draft model is likelier to be right than the draft that the plan has."""
        generation = sequence.generation
        if not generation.room_for_draft:
            return False
        # At an edit in a rewrite, it would prefill all that was copied, to draft a few tokens.
        if generation.is_copying and self._model.tokens_behind(generation):
            return False
        other = plan.drafts.get(sequence)
        return not other or other.acceptance[0] < self._acceptance_of(generation).mean.value

    def _draft(self, plan: DraftPlan, active: list[Sequence]) -> None:
        began = self._clock()
        by_generation = {s.generation: s for s in active if self._model.follow(s)}
        generations = list(by_generation)
        for _ in range(self._max_steps):
            count = len(generations)
            generations = self._model.extend(generations)
            drafts = {by_generation[each]: self._take_draft(each, plan) for each in generations}
            for sequence, draft in drafts.items():
                other = plan.drafts.get(sequence)
                if sum(draft.probabilities) > (sum(other.probabilities) if other else 0):
                    plan.drafts[sequence] = draft
            ended = self._clock()
            plan.spent_seconds += self._record(count, ended - began)
            began = ended
            # A draft that the grammar or `max_tokens` has cut gains nothing from another step.
            growing = {
                sequence: draft
                for sequence, draft in drafts.items()
                if len(self._proposals[sequence.generation].drafted.tokens) == len(draft.tokens)
                and len(draft.tokens) < sequence.generation.room_for_draft
            }
            if not (growing and self._pays(plan, growing, 1.0, 0.0)):
                return
            generations = [sequence.generation for sequence in growing]

    def _take_draft(self, generation: Generation, plan: DraftPlan) -> Draft:
        drafted, rates = self._model.draft(generation), self._acceptance_of(generation)
        if not plan.max_alternatives:
            drafted = drafted._replace(alternatives={})
        self._proposals[generation] = _Proposal(len(generation.tokens), drafted, rates)
        count = generation.count_draftable(drafted.tokens)
        token_rates = (rates.at(confidence).value for confidence in drafted.confidences[:count])
        reached = list(accumulate(token_rates, mul, initial=1.0))
        alternatives = {
            alternative: reached[alternative.depth] * rates.at(confidence).value
            for alternative, confidence in drafted.alternatives.items()
            if alternative.depth < count
        }
        likeliest = nlargest(plan.max_alternatives, alternatives.items(), key=itemgetter(1))
        return Draft(drafted.tokens[:count], reached[1:], alternatives=dict(likeliest))

    def _pays(
        self, plan: DraftPlan, so_far: dict[Sequence, Draft], speedup: float, extra: float
    ) -> bool:
        """Whether more steps, on top of `extra` seconds, are expected to raise the plan's rate."""
        needed, step = speedup * plan.rate({}), self._seconds_a_step(len(so_far))
        hoped = {sequence: draft.probabilities for sequence, draft in so_far.items()}
        for steps in range(1, min(LOOKAHEAD_STEPS, self._max_steps) + 1):
            for sequence, draft in so_far.items():
                mean = self._acceptance_of(sequence.generation).mean.value
                reached = draft.acceptance[-1] if draft.tokens else 1
                hoped[sequence].append(reached * mean**steps)
            if plan.rate(hoped, steps * step + extra) > needed:
                return True
        return False

    def _seconds_a_step(self, sequences: int) -> float:
        """An optimistic estimate for an unmeasured batch, so that it gets tried."""
        measured = [size for size in self._step_seconds if size <= sequences]
        return self._step_seconds[max(measured)] if measured else 0.0

    def _record(self, sequences: int, seconds: float) -> float:
        """Learn from the draft model's last step. Returns its time, without that of any prefill."""
        step, tokens = self._seconds_a_step(sequences), self._model.last_batch_tokens
        if tokens > MAX_STEPS * sequences:
            rate = max(0.0, seconds - step) / tokens
            self._prefill_token_seconds = (rate + (self._prefill_token_seconds or rate)) / 2
            return step
        if tokens:
            # Noise only adds time, so one slow step moves the estimate little.
            known = self._step_seconds.get(sequences, seconds)
            self._step_seconds[sequences] = (3 * known + min(seconds, 2 * known)) / 4
        return seconds

    def _score_proposals(self) -> None:
        """Compare the last drafts with what was written, whether or not they were verified."""
        for generation, (start, drafted, acceptance) in self._proposals.items():
            tries = zip(
                drafted.tokens, drafted.confidences, generation.tokens[start:], strict=False
            )
            for depth, (token, confidence, actual) in enumerate(tries):
                acceptance.mean.add(token == actual)
                acceptance.at(confidence).add(token == actual)
                for alternative, its_confidence in drafted.alternatives.items():
                    if alternative.depth == depth:
                        acceptance.at(its_confidence).add(alternative.token == actual)
                if token != actual:
                    break
        self._proposals.clear()

    def _acceptance_of(self, generation: Generation) -> _Acceptance:
        is_greedy = generation.job.sampling.temperature == 0
        return self._acceptance[is_greedy, generation.under_grammar]
