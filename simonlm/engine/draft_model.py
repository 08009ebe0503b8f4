"""A draft model's context, which follows each reply as text, so any vocabulary will do."""

import codecs
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import accumulate, islice
from operator import itemgetter

import numpy as np

from simonlm.engine.backend import (
    Alternative,
    Context,
    KVCacheFull,
    Logits,
    LogitsRow,
    SequenceInput,
    TopCandidates,
    Vocabulary,
)
from simonlm.engine.generation import Generation
from simonlm.engine.kv_cache_manager import KVCacheManager, Slot, common_length
from simonlm.engine.model_drafter import SourceDraft
from simonlm.engine.sequence import Sequence
from simonlm.request import Retention

START_TOKENS = 64
"""The draft model starts on this many of the last tokens. N-grams copy from further back."""
MAX_TOKENS = 640
"""At this length the draft model starts again, on the last `START_TOKENS`."""
RETOKENISED_TOKENS = 4
"""New text may merge with this many tokens before it."""
MIN_ALTERNATIVE_PROBABILITY = 0.01
"""A less likely token is no alternative, and neither noise nor a correction can promote it."""
NOISE_WEIGHT = 0.65
"""The factor on the sampler's Gumbel noise in a draft. At 1, fewer draft tokens are accepted."""
CORRECTION_WEIGHT, CORRECTION_DECAY = 0.25, 0.6
"""How much the correction counts for a draft's first token, and the factor for each later one."""


@dataclass(eq=False)
class Follower:
    """One reply as the draft model sees it."""

    tokens: list[int] = field(default_factory=list)
    followed: int = 0
    """How many of the generation's tokens `tokens` has the text of."""
    drafted: list[int] = field(default_factory=list)
    candidates: list[dict[int, float]] = field(default_factory=list)
    """For each token in `drafted`, its probability and those of its alternatives."""
    slot: Slot | None = None
    target_logits: Logits | None = None
    draft_logits: Logits | None = None
    """Both models' logits for the reply's latest token, whose difference corrects the draft."""


class DraftModel:
    def __init__(self, context: Context, vocabulary: Vocabulary, target: Vocabulary) -> None:
        self._context, self._vocabulary, self._target = context, vocabulary, target
        self.kv_cache = KVCacheManager(context, context.cells)
        self.last_batch_tokens = 0
        self._followers: dict[Generation, Follower] = {}
        self._in_target = functools.cache(self._translate_token)

    def keep_only(self, generations: Collection[Generation]) -> None:
        """The others' cells stay cached, for a preempted reply or a conversation's next turn."""
        for generation in self._followers.keys() - set(generations):
            self._release(self._followers.pop(generation))

    def drop_erased(self, is_erased: Callable[[Retention], bool]) -> None:
        self.kv_cache.drop_erased(is_erased)

    def tokens_behind(self, generation: Generation) -> int:
        follower = self._followers.get(generation)
        followed = follower.followed if follower and follower.slot else 0
        return min(len(generation.tokens) - followed, START_TOKENS)

    def follow(self, sequence: Sequence) -> bool:
        generation = sequence.generation
        follower = self._followers.setdefault(generation, Follower())
        follower.drafted, follower.candidates = [], []
        follower.target_logits, follower.draft_logits = sequence.last_logits, None
        behind = len(generation.tokens) - follower.followed
        if behind > START_TOKENS or len(follower.tokens) > MAX_TOKENS:
            self._release(follower)
            follower.tokens, follower.followed = [], max(0, len(generation.tokens) - START_TOKENS)
        kept = _before_last_characters(follower.tokens, self._vocabulary)
        new = [token for token in generation.tokens[follower.followed :] if token >= 0]
        data = _bytes(follower.tokens[kept:], self._vocabulary) + _bytes(new, self._target)
        text, is_whole = _decode(data)
        if not (text and is_whole):
            return False
        tokens = self._vocabulary.encode(text, continuing=True)
        follower.tokens[kept:] = tokens if kept else [*self._vocabulary.leading_tokens, *tokens]
        follower.followed = len(generation.tokens)
        if not follower.slot and any(not slot.busy for slot in self.kv_cache.slots):
            follower.slot = self.kv_cache.acquire(follower.tokens[:-1], generation.job.salt)
            follower.slot.retention = generation.job.retention
        return follower.slot is not None and bool(follower.tokens)

    def extend(self, generations: list[Generation]) -> list[Generation]:
        inputs: dict[Generation, SequenceInput] = {}
        size = 0
        for generation in generations:
            follower = self._followers[generation]
            slot, tokens = follower.slot, follower.tokens + follower.drafted
            assert slot
            outputs = 1
            if follower.target_logits is not None and len(generations) == 1:
                # A correction needs one more row. Later steps keep that shape, to reuse the graph.
                outputs = min(2, len(tokens), self._context.max_outputs)
            self.kv_cache.rewind(slot, common_length(slot.tokens, tokens[:-outputs]))
            new = tokens[len(slot.tokens) :]
            fits = size + len(new) <= self._context.max_batch
            if fits and self.kv_cache.ensure_free(size + len(new)):
                inputs[generation] = SequenceInput(slot.id, len(slot.tokens), new, outputs)
                size += len(new)
            else:  # It starts again later, on a short context.
                self._release(self._followers.pop(generation))
        self.last_batch_tokens = size
        try:
            rows = iter(self._context.decode(list(inputs.values())))
        except KVCacheFull:
            return []
        extended = []
        for generation, decoded in inputs.items():
            follower = self._followers[generation]
            assert follower.slot
            self.kv_cache.append(follower.slot, decoded.tokens)
            candidates = self._candidates(generation, list(islice(rows, decoded.n_outputs)))
            if (token := next(iter(candidates))) not in self._vocabulary.eog_tokens:
                follower.drafted.append(token)
                follower.candidates.append(candidates)
                extended.append(generation)
        return extended

    def draft(self, generation: Generation) -> SourceDraft:
        follower = self._followers[generation]
        pieces = list(map(self._vocabulary.piece, follower.drafted))
        tokens = self._drafted_in_target(follower)
        starts = [0, *accumulate(map(len, pieces))]
        confidences, start = [], 0
        alternatives: dict[Alternative, float] = {}
        for depth, token in enumerate(tokens):
            end = start + len(self._target.piece(token))
            overlapping = (
                follower.candidates[index][drafted]
                for index, drafted in enumerate(follower.drafted)
                if starts[index] < end and starts[index + 1] > start
            )
            confidences.append(min(overlapping, default=0.0))
            if start in starts[:-1]:
                _, *others = follower.candidates[starts.index(start)].items()
                for candidate, confidence in others:
                    if (other := self._in_target(candidate)) and other[0] != token:
                        alternatives.setdefault(Alternative(depth, other[0]), confidence)
            start = end
        return SourceDraft(tokens, confidences, alternatives)

    def _candidates(self, generation: Generation, rows: list[LogitsRow]) -> dict[int, float]:
        """The likeliest next tokens with their probabilities, best first."""
        follower, first, last = self._followers[generation], rows[0], rows[-1]
        assert not isinstance(first, TopCandidates) and not isinstance(last, TopCandidates)
        if len(rows) > 1 and not follower.drafted:
            follower.draft_logits = first.copy()
        candidates = likeliest_tokens(last)
        if len(shared := list(filter(self._in_target, candidates))) < 2:
            return candidates
        in_target = [self._in_target(token)[0] for token in shared]
        depth = len(self._drafted_in_target(follower))
        shifts = sampling_shifts(generation, depth, in_target)
        target, draft = follower.target_logits, follower.draft_logits
        if target is not None and draft is not None:
            # A token that the target has just rated higher than the draft model did, such as a word
            # of the topic, is likely to be underrated at the next positions too.
            weight = CORRECTION_WEIGHT * CORRECTION_DECAY ** len(follower.drafted)
            shifts += weight * (target[in_target] - draft[shared])
        return shift_logits(candidates, shared, shifts)

    def _drafted_in_target(self, follower: Follower) -> list[int]:
        if not follower.drafted:
            return []
        if len(follower.drafted) == 1:
            return self._in_target(follower.drafted[0])
        return self._encode_for_target(_bytes(follower.drafted, self._vocabulary))

    def _translate_token(self, token: int) -> list[int]:
        """The target's tokens for a draft token's text. One that ends the reply has none."""
        if token in self._vocabulary.eog_tokens:
            return []
        return self._encode_for_target(self._vocabulary.piece(token))

    def _encode_for_target(self, data: bytes) -> list[int]:
        return self._target.encode(_decode(data)[0], continuing=True)

    def _release(self, follower: Follower) -> None:
        if follower.slot:
            self.kv_cache.release(follower.slot)
            follower.slot = None


def likeliest_tokens(logits: Logits) -> dict[int, float]:
    """The likeliest token and any close alternatives, in that order, with their probabilities."""
    best = int(logits.argmax())
    weights = np.exp(logits - logits[best])
    total = float(weights.sum())
    others = np.flatnonzero(weights > MIN_ALTERNATIVE_PROBABILITY * total).tolist()
    others.sort(key=weights.__getitem__, reverse=True)
    return {token: float(weights[token]) / total for token in (best, *others)}


def sampling_shifts(generation: Generation, depth: int, tokens: list[int]) -> Logits:
    """What a draft adds to its logits for these tokens of the target, to follow the sampler."""
    noise = [generation.logit_noise(depth, token) for token in tokens]
    return np.array([NOISE_WEIGHT * each for each in noise], np.float32)


def shift_logits(candidates: dict[int, float], ids: list[int], shifts: Logits) -> dict[int, float]:
    """Add `shifts` to the logits of `ids`, which keep their total probability. Best comes first."""
    before = np.array([candidates[token] for token in ids])
    after = before * np.exp(shifts - shifts.max())
    after *= before.sum() / after.sum()
    shifted = candidates | dict(zip(ids, after.tolist(), strict=True))
    return dict(sorted(shifted.items(), key=itemgetter(1), reverse=True))


def _bytes(tokens: list[int], vocabulary: Vocabulary) -> bytes:
    return b"".join(map(vocabulary.piece, tokens))


def _decode(data: bytes) -> tuple[str, bool]:
    """The text, and whether `data` ends with a whole character."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    return decoder.decode(data), not decoder.getstate()[0]


def _before_last_characters(tokens: list[int], vocabulary: Vocabulary) -> int:
    """How many tokens to keep as they are. The rest begins with a whole character."""
    kept = len(tokens) - RETOKENISED_TOKENS
    while kept > 0 and b"\x80" <= vocabulary.piece(tokens[kept])[:1] < b"\xc0":
        kept -= 1
    return max(kept, min(len(tokens), len(vocabulary.leading_tokens)))
