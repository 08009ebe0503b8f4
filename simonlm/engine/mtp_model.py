"""Drafts from a model's own multi-token prediction (MTP) head, as a source for `ModelDrafter`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from simonlm.engine.backend import MtpHead, SequenceInput, Vocabulary
from simonlm.engine.draft_model import likeliest_tokens, sampling_shifts, shift_logits
from simonlm.engine.generation import Generation
from simonlm.engine.model_drafter import SourceDraft
from simonlm.engine.sequence import Sequence
from simonlm.request import Retention


@dataclass
class _Chain:
    """One reply's draft in this step."""

    slot: int
    position: int
    """The position of the reply's last token, which the model has yet to evaluate."""
    drafted: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)


class MtpModel:
    def __init__(self, head: MtpHead, vocabulary: Vocabulary) -> None:
        self._head, self._vocabulary = head, vocabulary
        self._chains: dict[Generation, _Chain] = {}

    @property
    def last_batch_tokens(self) -> int:
        return self._head.last_draft_tokens

    def keep_only(self, generations: Collection[Generation]) -> None:
        self._chains.clear()  # A chain lasts for one step.

    def drop_erased(self, is_erased: Callable[[Retention], bool]) -> None:
        """The head's KV cache has already been rewound with the model's."""

    def tokens_behind(self, generation: Generation) -> int:
        return 0  # The head evaluates every token, whether or not it drafts.

    def follow(self, sequence: Sequence) -> bool:
        if not self._head.can_draft or sequence.pending != 1:
            return False
        slot = sequence.slot
        self._chains[sequence.generation] = _Chain(slot.id, slot.position(len(slot.tokens)))
        return True

    def extend(self, generations: list[Generation]) -> list[Generation]:
        inputs = []
        for generation in generations:
            chain = self._chains[generation]
            last = (chain.drafted or generation.tokens)[-1]
            inputs.append(SequenceInput(chain.slot, chain.position + len(chain.drafted), [last], 1))
        extended = []
        for generation, logits in zip(generations, self._head.draft(inputs), strict=False):
            chain, candidates = self._chains[generation], likeliest_tokens(logits)
            shifts = sampling_shifts(generation, len(chain.drafted), list(candidates))
            candidates = shift_logits(candidates, list(candidates), shifts)
            token, confidence = next(iter(candidates.items()))
            if token not in self._vocabulary.eog_tokens:
                chain.drafted.append(token)
                chain.confidences.append(confidence)
                extended.append(generation)
        return extended

    def draft(self, generation: Generation) -> SourceDraft:
        chain = self._chains[generation]
        return SourceDraft(list(chain.drafted), list(chain.confidences), {})
