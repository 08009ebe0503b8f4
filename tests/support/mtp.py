"""Recording what a model's MTP head drafts."""

from simonlm.engine.mtp_model import MtpModel
from simonlm.engine.speculative import Draft
from tests.support.jobs import cheap_drafts, engine_of

DRAFT_TOKENS = 3


class Recorder:
    """Drafts three tokens at every step, whether or not they pay."""

    def __init__(self, model, verifies):
        self._source, self._verifies = MtpModel(model.context, model.vocabulary), verifies
        self.drafts = {}
        """Each draft's tokens and confidences, by the prompt and the reply before it."""

    def propose(self, plan):
        if not plan.estimate(0):
            return
        sequences = [sequence for sequence in plan.sequences if self._source.follow(sequence)]
        generations = [sequence.generation for sequence in sequences]
        for _ in range(DRAFT_TOKENS):
            generations = self._source.extend(generations)
        for sequence in sequences:
            tokens, confidences, _ = self._source.draft(generation := sequence.generation)
            self.drafts[tuple(generation.tokens)] = tokens, confidences
            if self._verifies and (count := generation.count_draftable(tokens)):
                plan.drafts[sequence] = Draft(tokens[:count], [0.9, 0.8, 0.7][:count])


def recording_engine(model, verifies=True, **options):
    """An engine that drafts only with the head, and the dict that gets its drafts."""
    engine, recorder = cheap_drafts(engine_of(model, **options)), Recorder(model, verifies)
    engine._drafters = [recorder]
    return engine, recorder.drafts
