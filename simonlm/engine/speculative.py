"""Speculative decoding: asking the drafters, choosing draft lengths, and verifying drafts.

A draft is verified by sampling as usual and comparing, so it never changes the reply.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

from simonlm.engine.backend import Alternative, Context, LogitsRow
from simonlm.engine.kv_cache_manager import KVCacheManager, common_length
from simonlm.engine.sequence import Sequence
from simonlm.engine.step_costs import StepCosts

MAX_DRAFT_TOKENS = 63
USUAL_DRAFT_TOKENS = 7
"""A step's cost estimates cover at least this many draft tokens, so drafters can share them."""
MIN_SPEEDUP = 1.05
"""The expected gain that drafting needs."""
MIN_REDO_SPEEDUP = 1.3
"""The gain that a recurrent model needs where a rejection would make it redo the step."""
MIN_PREFILL_ACCEPTANCE = 0.75
"""The acceptance probability above which a draft token joins the last step of a prefill."""
MAX_PREFILL_DRAFT_TOKENS = 3
"""A draft in a prefill step delays the first token, so it is short."""
FORCED_ACCEPTANCE, LAST_FORCED_ACCEPTANCE = 0.97, 0.7
"""A model seldom spells forced text in other tokens, but may join its end to the value after it."""
MIN_CPU_TOKEN_SECONDS = 0.002
"""Faster prefill implies a GPU, where a draft during prefill would turn off backend sampling."""


@dataclass(frozen=True)
class Draft:
    tokens: list[int]
    acceptance: list[float]
    """For each token, the probability that the draft is accepted up to and including it."""
    n_forced: int = 0
    alternatives: Mapping[Alternative, float] = field(default_factory=dict)
    """Each alternative's probability of being accepted.

    It never exceeds that of the draft token before it, so `likeliest` takes that token first.
    """

    @property
    def probabilities(self) -> list[float]:
        """The acceptance probabilities of the tokens and the alternatives, highest first."""
        return sorted([*self.acceptance, *self.alternatives.values()], reverse=True)

    def likeliest(self, count: int) -> "Draft":
        """The part that is most worth verifying, with `count` tokens and alternatives in all."""
        ranked = sorted(self.alternatives, key=self.alternatives.__getitem__, reverse=True)
        length, chosen = 0, {}
        for _ in range(count):
            next_acceptance = self.acceptance[length] if length < len(self.tokens) else -1
            if ranked and self.alternatives[ranked[0]] > next_acceptance:
                alternative = ranked.pop(0)
                chosen[alternative] = self.alternatives[alternative]
            else:
                length += 1
        forced = min(length, self.n_forced)
        return Draft(self.tokens[:length], self.acceptance[:length], forced, chosen)


@dataclass
class DraftPlan:
    """The drafts for one step, which each drafter in turn may improve."""

    sequences: list[Sequence]
    """Those that can take a draft."""
    batch_size: int
    max_tokens: int
    estimate: Callable[[int], list[float]]
    """Gives the step's time with each number of draft tokens up to the one given, from 0.

    The list is empty during a prefill, and until a step has been timed.
    """
    max_alternatives: int = 0
    drafts: dict[Sequence, Draft] = field(default_factory=dict)
    spent_seconds: float = 0
    """The time that drafting has taken so far."""

    def rate(self, others: Mapping[Sequence, list[float]], more_seconds: float = 0) -> float:
        """The best tokens a second, if `others` were those sequences' acceptance probabilities."""
        acceptance = {s: draft.probabilities for s, draft in self.drafts.items()} | dict(others)
        likeliest = sorted((p for each in acceptance.values() for p in each), reverse=True)
        expected = accumulate(likeliest, initial=float(self.batch_size))
        seconds = self.estimate(min(len(likeliest), self.max_tokens))
        overhead = self.spent_seconds + more_seconds
        return max(n / (step + overhead) for n, step in zip(expected, seconds, strict=False))


class Drafter(Protocol):
    def propose(self, plan: DraftPlan) -> None:
        """Replace any of the plan's drafts that can be bettered, and add the time that it took."""


class NgramDrafter:
    """Its drafts cost next to nothing, so it goes first and always proposes."""

    def propose(self, plan: DraftPlan) -> None:
        for sequence in plan.sequences:
            generation = sequence.generation
            draft = Draft(*generation.look_up_draft(plan.max_tokens))
            if count := generation.count_draftable(draft.tokens):
                plan.drafts[sequence] = Draft(draft.tokens[:count], draft.acceptance[:count])


class GrammarDrafter:
    """Jump-forward decoding: the text that a grammar forces, such as a key, takes one step.

    It is verified, since appending it unseen could split the model's own tokens or layout.
    """

    def propose(self, plan: DraftPlan) -> None:
        for sequence in plan.sequences:
            if not (tokens := sequence.generation.forced_draft(plan.max_tokens)):
                continue
            count, other = len(tokens), plan.drafts.get(sequence)
            acceptance = [FORCED_ACCEPTANCE] * (count - 1) + [LAST_FORCED_ACCEPTANCE]
            if other and other.tokens[:count] == tokens:
                acceptance[-1] = max(acceptance[-1], other.acceptance[count - 1])
                tokens, acceptance = other.tokens, acceptance + other.acceptance[count:]
            plan.drafts[sequence] = Draft(tokens, acceptance, count)


def propose(
    drafters: list[Drafter],
    batch: list[Sequence],
    counts: list[int],
    max_tokens: int,
    context: Context,
    costs: StepCosts,
) -> None:
    """Set each sequence's draft. With the `counts` already scheduled, they fit in `max_tokens`."""
    size = sum(counts)
    limit = min(MAX_DRAFT_TOKENS, max_tokens - size, context.max_outputs - len(batch))
    prefilling = any(sequence.prefilling for sequence in batch)
    if prefilling:  # A draft lengthens a prefill step, which only a lone sequence can afford.
        on_cpu = (costs.prefill_token_seconds or 0) > MIN_CPU_TOKEN_SECONDS
        affordable = on_cpu and len(batch) == 1 and context.memory_type == "full"
        limit = min(limit, MAX_PREFILL_DRAFT_TOKENS) if affordable else 0
    ready = []
    for sequence, count in zip(batch, counts, strict=True):
        sequence.draft, sequence.alternatives, sequence.before_draft = [], (), {}
        # A recurrent model doesn't draft while it redoes a step, or rejections would pile up.
        if count == sequence.pending and (count == 1 or context.memory_type != "recurrent"):
            ready.append(sequence)
    if limit <= 0 or not drafters:
        return

    estimates: list[float] = []

    def estimate(count: int) -> list[float]:
        if count >= len(estimates) and not prefilling:
            estimates[:] = costs.decode_seconds(size, 1 + max(count, USUAL_DRAFT_TOKENS))
        return estimates[: count + 1]

    # Only a lone reply may have alternatives. Several fill a step's spare width without them.
    alternatives = context.max_alternatives if len(batch) == 1 else 0
    plan = DraftPlan(ready, len(batch), limit, estimate, alternatives)
    for drafter in drafters:
        drafter.propose(plan)
    drafts = [plan.drafts.get(sequence, Draft([], [])) for sequence in batch]
    acceptance = [draft.probabilities for draft in drafts]
    lengths = [0] * len(batch)
    if prefilling:
        lengths = [sum(p > MIN_PREFILL_ACCEPTANCE for p in acceptance[0])]
    elif plan.drafts and (seconds := estimate(min(limit, sum(map(len, acceptance))))):
        seconds = [each + plan.spent_seconds for each in seconds]
        if context.memory_type == "recurrent":
            lengths = recurrent_draft_lengths(acceptance, seconds, context.snapshots)
        else:
            lengths = draft_lengths(acceptance, seconds, MIN_SPEEDUP)
    for sequence, draft, length in zip(batch, drafts, lengths, strict=True):
        chosen = draft.likeliest(length)
        sequence.draft, sequence.n_forced = chosen.tokens, chosen.n_forced
        sequence.alternatives = tuple(chosen.alternatives)


def draft_lengths(
    acceptance: list[list[float]], seconds: list[float], min_speedup: float
) -> list[int]:
    """Return how much of each sequence's draft to verify, for the most tokens a second.

    `acceptance` has cumulative probabilities. A step with n draft tokens takes `seconds[n]`.
    """
    likeliest = sorted(((p, i) for i, each in enumerate(acceptance) for p in each), reverse=True)
    expected = float(len(acceptance))
    best, best_rate = 0, min_speedup * expected / seconds[0]
    for count, ((p, _), cost) in enumerate(zip(likeliest, seconds[1:], strict=False), 1):
        expected += p
        if expected / cost > best_rate:
            best, best_rate = count, expected / cost
    chosen = Counter(i for _, i in likeliest[:best])
    return [chosen[i] for i in range(len(acceptance))]


def recurrent_draft_lengths(
    acceptance: list[list[float]], seconds: list[float], snapshots: int
) -> list[int]:
    """Prefer drafts that snapshots can roll back: those of one length, up to `snapshots`."""
    count = len(acceptance)
    longest = min(snapshots, (len(seconds) - 1) // count, *map(len, acceptance))
    best, best_speedup = 0, 1.0
    for length in range(1, longest + 1):
        tokens_each = 1 + sum(sum(each[:length]) for each in acceptance) / count
        speedup = tokens_each * seconds[0] / seconds[length * count]
        if speedup > max(best_speedup, MIN_SPEEDUP):
            best, best_speedup = length, speedup
    redoable = draft_lengths(acceptance, seconds, MIN_REDO_SPEEDUP * best_speedup)
    return redoable if any(redoable) else [best] * count


def checkpoint_before_drafts(batch: Iterable[Sequence], context: Context) -> None:
    """Where no snapshot will roll a recurrent state back, save it, to redo the step from there."""
    lengths = {len(sequence.draft) for sequence in batch}
    has_snapshots = len(lengths) == 1 and max(lengths) <= context.snapshots
    if context.memory_type != "recurrent" or has_snapshots:
        return
    for sequence in batch:
        if sequence.draft:
            slot = sequence.slot
            sequence.before_draft = {len(slot.tokens): context.checkpoint(slot.id)}


def sample_and_verify(seq: Sequence, rows: list[LogitsRow], kv_cache: KVCacheManager) -> LogitsRow:
    """Sample for as long as the reply matches the draft, and roll back the rejected tokens.

    Returns the last row that was sampled from.
    """
    generation, draft, alternatives = seq.generation, seq.draft, seq.alternatives
    if not (draft or alternatives or generation.has_grammar):  # Nothing is verified or rolled back.
        if not generation.finished:
            generation.sample(rows[0])
        return rows[0]
    start, stats = len(generation.tokens), generation.stats
    branches = [[*draft[: each.depth], each.token] for each in alternatives]
    sampled_at: list[int] = []
    row, rolled_back = rows[0], False
    while not (generation.finished or rolled_back):
        new = generation.tokens[start:]
        if new == draft[: len(new)]:
            row = rows[len(new)]
        elif new in branches:
            row = rows[1 + len(draft) + branches.index(new)]
        else:
            break
        forced = stats.forced
        generation.sample(row)
        rolled_back = len(generation.tokens) < start + len(new)
        sampled_at += range(len(new), len(generation.tokens) - start - (stats.forced - forced))
    matched = common_length(generation.tokens[start:], draft)
    accepted = sum(seq.n_forced <= at < matched for at in sampled_at)
    stats.drafted += accepted + len(draft) + len(alternatives) - max(matched, seq.n_forced)
    stats.accepted += accepted
    stats.forced += min(matched, seq.n_forced)
    checkpoints, seq.draft, seq.n_forced, seq.before_draft = seq.before_draft, [], 0, {}
    seq.alternatives = ()
    if rolled_back:  # The last token that is left is evaluated again, for its logits.
        kv_cache.roll_back(seq.slot, 1 - seq.pending, checkpoints)
        seq.prefilling = seq.pending > 1
        if seq.prefilling:  # With a checkpoint here, the next rollback recomputes less.
            seq.checkpoints.add(len(generation.tokens) - 1)
        return row
    if matched < len(draft):
        kv_cache.roll_back(seq.slot, len(draft) - matched, checkpoints)
    if (taken := generation.tokens[start : start + matched + 1]) in branches:
        kv_cache.append_alternative(seq.slot, branches.index(taken), taken[-1])
        stats.accepted += int(matched in sampled_at)
    return row
