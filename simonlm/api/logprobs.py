"""Log-probabilities in the form that OpenAI's chat, Ollama and llama-server share."""

from collections.abc import Sequence
from functools import partial

from simonlm import events
from simonlm.api.encoding import Lazy
from simonlm.request import Json

MIN_LOGPROB = -9999.0
"""JSON has no -Infinity, and OpenAI writes this instead."""


def lazy_logprobs(logprobs: Sequence[events.Logprob]) -> list[Lazy[Json]]:
    """Build each token's logprob dict only as it is encoded: all at once could fill the memory."""
    return [partial(_with_alternatives, logprob) for logprob in logprobs]


def _with_alternatives(logprob: events.Logprob) -> Json:
    return _logprob(logprob) | {"top_logprobs": [_logprob(other) for other in logprob.alternatives]}


def _logprob(logprob: events.Logprob) -> Json:
    text, value = logprob.token.decode(errors="replace"), max(MIN_LOGPROB, logprob.logprob)
    return {"token": text, "logprob": value, "bytes": list(logprob.token)}
