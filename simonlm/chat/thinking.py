"""How a model marks its thoughts."""

from dataclasses import dataclass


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
