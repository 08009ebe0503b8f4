"""The phases of a reply in Harmony, gpt-oss's format.

A reply is a series of messages. Each has a header that says what its body is:

    <|start|>assistant<|channel|>analysis<|message|>...<|end|>                 a thought
    <|start|>assistant<|channel|>commentary<|message|>...<|end|>               text before a call
    <|start|>assistant<|channel|>commentary to=functions.NAME<|message|>...    a call
    <|start|>assistant<|channel|>final<|message|>...                           the answer

The prompt ends with the first `<|start|>assistant`. A header's text never reaches the client.
"""

from dataclasses import replace

from simonlm.chat.lark import Lark
from simonlm.chat.phase_builder import (
    ANSWER,
    CALL,
    START,
    THOUGHT,
    THOUGHT_OVER,
    Constraints,
    PhaseBuilder,
    stops,
)
from simonlm.chat.reasoning import HARMONY, thought_budget
from simonlm.chat.tools import harmony
from simonlm.chat.tools.harmony import CHANNEL, CONSTRAIN, CONTENT_TYPES, MESSAGE, Harmony
from simonlm.engine.phases import END, Phase
from simonlm.request import ChatRequest

HEADER, PRIVATE_HEADER, LAST_HEADER = "header", "private header", "last header"
HEADER_TOKENS = 256
"""The cap on a header in which the model never writes `<|message|>`."""
NEXT_MESSAGE = f"{harmony.START}assistant"
FINAL = f"{CHANNEL}final{MESSAGE}"
"""The header of the answer."""


class HarmonyPhaseBuilder(PhaseBuilder):
    def visible(self, wanted: Constraints) -> frozenset[int]:
        if wanted.request.raw:
            return super().visible(wanted)
        return self._special(harmony.START + harmony.END + Harmony.markers)

    def likely_start(self, request: ChatRequest, position: str) -> str:
        return HARMONY.opener if position == START and request.think is not False else ""

    def _draw_chat(
        self, wanted: Constraints, position: str, max_tokens: int
    ) -> tuple[dict[str, Phase], str]:
        thinks = wanted.request.think is not False
        phases = self._free_messages(wanted)
        phases[THOUGHT] = self._thought(wanted, max_tokens)
        if wanted.offer.callable:
            phases[CALL] = Phase(grammar=self._call_grammar(wanted))
        if wanted.offer.callable or wanted.constrained:
            phases[LAST_HEADER] = self._forced_header(wanted, NEXT_MESSAGE, may_think=False)
        if position == START and (wanted.constrained or not thinks):
            phases[START] = self._forced_header(wanted, "", may_think=thinks)
        if wanted.constrained:
            phases[THOUGHT_OVER] = self._forced_header(wanted, NEXT_MESSAGE, may_think=thinks)
        if wanted.constrains_answer:
            phases[ANSWER] = Phase(stops(wanted.request), grammar=self._answer_grammar(wanted))
        return phases, position

    def _free_messages(self, wanted: Constraints) -> dict[str, Phase]:
        """Headers and text under no grammar, so that plain chat can sample on the GPU."""
        ends = self._vocabulary.eog_tokens
        banned = ends if wanted.request.ignore_eos else frozenset()
        openers = {harmony.START: HEADER, CHANNEL: HEADER, "to=": PRIVATE_HEADER}
        public = {
            "analysis": PRIVATE_HEADER,
            "to=": PRIVATE_HEADER,
            MESSAGE: ANSWER,
            f"user{MESSAGE}": END,
        }
        # A message to a tool that was not offered, such as the built-in `python`, is a thought.
        private = {MESSAGE: THOUGHT, f"{CHANNEL}final": HEADER}
        if wanted.offer.callable:
            private["functions"] = CALL
        text = {
            harmony.END: START,
            harmony.START: HEADER,
            CHANNEL: HEADER,
            MESSAGE: ANSWER,
            CONSTRAIN: ANSWER,
        }
        header = Phase(banned=banned, budget=HEADER_TOKENS, closing=self._tokens(MESSAGE))
        return {
            START: Phase(_encoded(openers), otherwise=ANSWER, banned=banned),
            THOUGHT_OVER: Phase(_encoded(openers), otherwise=ANSWER, skips_space=True, banned=ends),
            HEADER: replace(header, exits=_encoded(public)),
            PRIVATE_HEADER: replace(header, exits=_encoded(private)),
            ANSWER: Phase(stops(wanted.request) | _encoded(text), banned=banned),
        }

    def _thought(self, wanted: Constraints, max_tokens: int) -> Phase:
        """When the engine closes it, the next message can't be another thought."""
        exits = dict.fromkeys((harmony.END, harmony.START, CHANNEL), THOUGHT_OVER)
        exits |= {MESSAGE: THOUGHT, CONSTRAIN: THOUGHT}
        if not wanted.constrained:
            exits |= {harmony.START: HEADER, CHANNEL: HEADER}
        if wanted.offer.callable or wanted.constrained:
            closing = "\n" + harmony.END  # The newline tells it from the model's own `<|end|>`.
            exits[closing] = LAST_HEADER
        else:
            closing = harmony.END + NEXT_MESSAGE + FINAL
        request, tokens = wanted.request, self._tokens(closing)
        budget = 0 if request.think is False else thought_budget(request, max_tokens)
        return Phase(
            _encoded(exits),
            banned=self._vocabulary.eog_tokens if request.ignore_eos else frozenset(),
            budget=max(0, budget - len(tokens)),
            closing=tokens,
        )

    def _forced_header(self, wanted: Constraints, prefix: str, may_think: bool) -> Phase:
        """A header under a grammar that allows only the messages that the request does."""
        headers = [HARMONY.opener] if may_think else []
        if not wanted.offer.required:
            headers += [f"{CHANNEL}final{kind}{MESSAGE}" for kind in CONTENT_TYPES]
        if wanted.offer.callable:
            headers += [f"{channel} {Harmony.opener}" for channel in harmony.CHANNELS]
        lark = Lark(self._vocabulary)
        grammar = self._compile(lark, lark.either(lark.marker(prefix + each) for each in headers))
        exits = {HARMONY.opener: THOUGHT, MESSAGE: ANSWER, Harmony.opener: CALL}
        return Phase(_encoded(exits), grammar=grammar)


def _encoded(exits: dict[str, str]) -> dict[bytes, str]:
    return {marker.encode(): phase for marker, phase in exits.items()}
