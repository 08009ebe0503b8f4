"""Reasoning formats (how a model marks its reasoning), reasoning effort and token budgets."""

from dataclasses import dataclass

from simonlm.request import ChatRequest

EFFORT_TOKENS = {"minimal": 128, "low": 512, "medium": 2048, "high": 8192}
TEMPLATE_EFFORTS = {"none": None, "minimal": "low", "xhigh": "high", "max": "high"}
MIN_ANSWER_TOKENS = 1024


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    trained: bool = True
    """False if the template has no known reasoning tags. `<think>` in an answer is then text."""
    gap: str = ""
    """What the model writes between the closer and its answer."""
    answer_openers: tuple[str, ...] = ()
    """Control tokens that the model may put before its answer."""

    def left_open(self, text: str) -> bool:
        return text.rfind(self.opener) > text.rfind(self.closer)


HARMONY = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>")
HARMONY_ANSWER_HEADER = "<|channel|>final<|message|>"
FORMATS = (
    HARMONY,
    ReasoningFormat("<think>", "</think>", gap="\n\n"),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<ifm|think>", "</ifm|think>"),
    ReasoningFormat("<mm:think>", "</mm:think>"),
    ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    ReasoningFormat(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        answer_openers=("<|START_TEXT|>", "<|START_RESPONSE|>"),
    ),
    ReasoningFormat("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", gap="\n"),
)


def detect_reasoning_format(template: str) -> ReasoningFormat:
    for known in FORMATS:
        # Harmony's closer, `<|end|>`, doesn't identify it, since Phi's templates have that too.
        if known.opener in template or (known != HARMONY and known.closer in template):
            return known
    return ReasoningFormat("<think>", "</think>", trained=False, gap="\n\n")


def template_effort(request: ChatRequest, reasoning: ReasoningFormat) -> str | None:
    """The request's effort as a template's `reasoning_effort`: low, medium or high."""
    if not reasoning.trained:  # An effort might turn on reasoning that we can't recognise.
        return None
    if request.think is False:
        return "low" if reasoning == HARMONY else None
    return TEMPLATE_EFFORTS.get(request.effort or "none", request.effort)


def reasoning_budget(request: ChatRequest, max_tokens: int) -> int:
    """The cap on reasoning tokens.

    By default the answer keeps a quarter of `max_tokens` or 1,024 if more, but never over half.
    """
    budget = max_tokens - min(max_tokens // 2, max(MIN_ANSWER_TOKENS, max_tokens // 4))
    if request.thinking_budget is not None and request.thinking_budget < max_tokens:
        budget = request.thinking_budget
    return min(budget, EFFORT_TOKENS.get(request.effort or "", budget))
