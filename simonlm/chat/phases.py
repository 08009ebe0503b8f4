"""Drawing the phases that a reply may walk through."""

from simonlm.chat.thinking import Thoughts
from simonlm.engine.backend import Vocabulary
from simonlm.engine.phases import END, Phase
from simonlm.request import ChatRequest

START, THOUGHT, THOUGHT_OVER, ANSWER = "start", "thought", "thought over", "answer"


def draw_phases(
    request: ChatRequest, thoughts: Thoughts, vocabulary: Vocabulary
) -> dict[str, Phase]:
    opener, closer = thoughts.opener.encode(), thoughts.closer.encode()
    tags = {opener: THOUGHT, closer: THOUGHT_OVER}
    stops = {stop.encode(): END for stop in request.stop}
    banned: frozenset[int] = vocabulary.ends if request.ignore_eos else frozenset()
    if request.think is False:
        banned |= special_tokens(thoughts.opener, vocabulary)
    stray_tags = {opener: THOUGHT, closer: ANSWER} if thoughts.trained else {}
    return {
        START: Phase(tags, otherwise=ANSWER, banned=banned),
        THOUGHT: Phase(tags, banned=banned),
        THOUGHT_OVER: Phase(tags, otherwise=ANSWER, skips_space=True, banned=banned),
        ANSWER: Phase(stray_tags | stops, banned=banned),
    }


def special_tokens(marker: str, vocabulary: Vocabulary) -> frozenset[int]:
    """The tokens in a marker that stand for nothing else; none where it is plain text."""
    special = {*vocabulary.controls.values(), *vocabulary.markers.values()}
    tokens = special.intersection(vocabulary.encode(marker, continuing=True))
    return frozenset(token for token in tokens if vocabulary.piece(token).strip())
