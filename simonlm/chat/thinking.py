"""How a model marks its thoughts, and how long it may think."""

from dataclasses import dataclass

from simonlm.request import ChatRequest

EFFORTS = {"minimal": 128, "low": 512, "medium": 2048, "high": 8192}
ANSWER_ROOM = 1024


@dataclass(frozen=True)
class Thoughts:
    opener: str
    closer: str
    trained: bool = True
    """False for a model that shows no sign of thinking, whose `<think>` is mostly just text."""

    def left_open(self, text: str) -> bool:
        return text.rfind(self.opener) > text.rfind(self.closer)


STYLES = (
    Thoughts("<think>", "</think>"),
    Thoughts("<|channel>thought", "<channel|>"),
    Thoughts("[THINK]", "[/THINK]"),
    Thoughts("<seed:think>", "</seed:think>"),
    Thoughts("<ifm|think>", "</ifm|think>"),
)


def thoughts_of(template: str) -> Thoughts:
    for style in STYLES:
        if style.opener in template or style.closer in template:
            return style
    return Thoughts("<think>", "</think>", trained=False)


def thought_budget(request: ChatRequest, max_tokens: int) -> int:
    """The answer gets a quarter of `max_tokens`, or half if they are few."""
    budget = max_tokens - min(max_tokens // 2, max(ANSWER_ROOM, max_tokens // 4))
    if request.thinking_budget is not None and request.thinking_budget < max_tokens:
        budget = request.thinking_budget
    return min(budget, EFFORTS.get(request.effort or "", budget))
