"""Drawing the phases that a reply may walk through.

start ──> thought ──> thought over ──> answer <──> call ──> called
  └────────────────────────┴──────────────┴─────────^─────────┘
"""

from dataclasses import dataclass, replace

from simonlm.chat.lark import SPACE, Lark
from simonlm.chat.thinking import Thoughts, thought_budget
from simonlm.chat.tools.offer import Offer
from simonlm.chat.tools.protocol import Protocol
from simonlm.engine.backend import Vocabulary
from simonlm.engine.grammar import Compiler, Grammar
from simonlm.engine.phases import END, Phase
from simonlm.request import ChatRequest, Json

START, THOUGHT, THOUGHT_OVER, ANSWER = "start", "thought", "thought over", "answer"
AFTERTHOUGHT, CALL, CALLED = "afterthought", "call", "called"
BETWEEN_CALLS = 24
"""Tokens of whitespace and the next opener."""


@dataclass(frozen=True)
class Wanted:
    request: ChatRequest
    offer: Offer
    schema: Json | None
    """The enforceable form of the request's."""

    @property
    def constrained(self) -> bool:
        return self.offer.required or self.schema is not None

    @property
    def may_continue(self) -> bool:
        """Whether the reply may continue a final assistant message. JSON and calls come whole."""
        whole = self.offer.required or self.schema is not None
        return self.request.continue_final_message and not whole


class Drawer:
    def __init__(self, vocabulary: Vocabulary, thoughts: Thoughts, protocol: Protocol) -> None:
        self._vocabulary = vocabulary
        self._thoughts = thoughts
        self._protocol = protocol
        self._format = protocol.format
        self._compiler = Compiler(vocabulary)
        self._closing = tuple(vocabulary.encode("\n" + thoughts.closer, continuing=True))
        self._thought_tokens = self._special(thoughts.opener) if thoughts.trained else frozenset()
        calling = self._format.opener + self._format.markers
        self._visible = self._special(thoughts.opener + thoughts.closer)
        self._visible_in_calls = self._special(calling)
        self._never_first = (
            set(vocabulary.controls.values()) - self._visible - self._visible_in_calls
        )

    def visible(self, wanted: Wanted) -> frozenset[int]:
        """The control tokens that have text in such a reply."""
        if wanted.request.raw:
            shown = wanted.request.show_control_tokens
            return frozenset(self._vocabulary.controls.values() if shown else ())
        return self._visible | self._visible_in_calls if wanted.offer.callable else self._visible

    def likely_start(self, request: ChatRequest, position: str) -> str:
        """What the reply is expected to begin with, if anything."""
        thinks = position == START and self._thoughts.trained and request.think is not False
        return self._thoughts.opener + "\n" if thinks else ""

    def draw(self, wanted: Wanted, position: str, max_tokens: int) -> tuple[dict[str, Phase], str]:
        """The phases, and the first of them, for a prompt that ends at `position`."""
        request = wanted.request
        if request.raw:
            banned = self._vocabulary.ends if request.ignore_eos else frozenset()
            return {ANSWER: Phase(_stops(request), banned=banned)}, ANSWER
        thinks = position in (START, THOUGHT) and request.think is not False
        budget = max(0, thought_budget(request, max_tokens) - len(self._closing)) if thinks else 0
        phases = self._free(request, budget)
        if wanted.offer.callable:
            self._add_calls(phases, wanted)
        elif wanted.offer.tempted:
            self._forbid_calls(phases)
        if not wanted.constrained:
            return phases, position
        thinks &= self._thoughts.trained
        phases[START] = replace(phases[START], grammar=self._opening(wanted, may_think=thinks))
        if thinks:
            after = self._opening(wanted, spaced=True)
            phases[THOUGHT_OVER] = replace(phases[THOUGHT_OVER], grammar=after)
        phases[ANSWER] = Phase(_stops(request), inherits=True)
        if wanted.offer.required:  # All that a fork can hold is an opener that was cut off.
            phases |= {name: replace(phases[name], otherwise=END) for name in (START, THOUGHT_OVER)}
        return phases, THOUGHT if position == THOUGHT else START

    def _free(self, request: ChatRequest, budget: int) -> dict[str, Phase]:
        opener, closer = self._thoughts.opener.encode(), self._thoughts.closer.encode()
        ends = self._vocabulary.ends
        banned = ends if request.ignore_eos else frozenset()
        late = banned | self._thought_tokens
        # Kept from ending at once, a model would open the user's turn instead.
        silent = late | ends | self._never_first
        again = {opener: AFTERTHOUGHT, closer: THOUGHT_OVER}
        stray = {opener: AFTERTHOUGHT, closer: ANSWER} if self._thoughts.trained else {}
        tags = {opener: THOUGHT, closer: THOUGHT_OVER}
        thought = Phase(tags, banned=banned, budget=budget, closing=self._closing)
        return {
            START: Phase(tags, otherwise=ANSWER, banned=late if request.think is False else banned),
            THOUGHT: thought,
            AFTERTHOUGHT: replace(thought, budget=0),
            THOUGHT_OVER: Phase(again, otherwise=ANSWER, skips_space=True, banned=silent),
            ANSWER: Phase(_stops(request) | stray, banned=late),
        }

    def _add_calls(self, phases: dict[str, Phase], wanted: Wanted) -> None:
        form, offer = self._format, wanted.offer
        for name in (START, THOUGHT_OVER):
            _add_exits(phases, name, self._openers(wanted), CALL)
        _add_exits(phases, ANSWER, [gap + form.opener for gap in ("", "\n", "\n\n")], CALL)
        lark = Lark(self._vocabulary)
        grammar = self._compile(lark, form.grammar(lark, offer.callable))
        phases[CALL] = Phase(
            grammar=grammar, then=CALLED if offer.parallel and form.parallel else END
        )
        speaks = form.speaks_after and self._protocol.lists_tools and not wanted.constrained
        phases[CALLED] = Phase(
            {(form.separator or form.opener).encode(): CALL},
            otherwise=ANSWER if speaks else END,
            skips_space=True,
            budget=BETWEEN_CALLS,
        )

    def _forbid_calls(self, phases: dict[str, Phase]) -> None:
        """Where an opener is plain text, it can't begin the answer, and later on it ends it."""
        form = self._format
        special = self._special(form.opener)
        plain = [form.bare_opener] + ([] if special else [form.opener])
        first = {t for text in plain for t in self._vocabulary.encode(text, continuing=True)[:1]}
        if self._thoughts.trained:
            thinking = set(self._vocabulary.encode(self._thoughts.opener, continuing=True))
        else:
            thinking = set()
        for name, more in {START: first - thinking, THOUGHT_OVER: first, ANSWER: set()}.items():
            phases[name] = replace(phases[name], banned=phases[name].banned | special | more)
        _add_exits(phases, ANSWER, [form.opener], END)

    def _openers(self, wanted: Wanted) -> list[str]:
        # A bare opener could be the start of the JSON answer too.
        bare = self._format.bare_opener if wanted.schema is None else ""
        return list(filter(None, [self._format.opener, bare])) if wanted.offer.callable else []

    def _opening(self, wanted: Wanted, may_think: bool = False, spaced: bool = False) -> Grammar:
        """For a fork: the whole JSON answer, or just the marker that leads to another phase."""
        lark = Lark(self._vocabulary)
        markers = self._openers(wanted) + [self._thoughts.opener] * may_think
        options = [lark.marker(marker) for marker in markers]
        if wanted.schema is not None and not wanted.offer.required:
            options.append(lark.json(wanted.schema))
        return self._compile(lark, f"{SPACE}? " * spaced + lark.either(options))

    def _compile(self, lark: Lark, start: str) -> Grammar:
        return self._compiler.compile(lark.grammar(start))

    def _special(self, marker: str) -> frozenset[int]:
        """The tokens in a marker that stand for nothing else; none where it is plain text."""
        vocabulary = self._vocabulary
        special = {*vocabulary.controls.values(), *vocabulary.markers.values()}
        tokens = special.intersection(vocabulary.encode(marker, continuing=True))
        return frozenset(token for token in tokens if vocabulary.piece(token).strip())


def _stops(request: ChatRequest) -> dict[bytes, str]:
    return {stop.encode(): END for stop in request.stop}


def _add_exits(phases: dict[str, Phase], name: str, markers: list[str], to: str) -> None:
    exits = {**phases[name].exits, **{marker.encode(): to for marker in markers}}
    phases[name] = replace(phases[name], exits=exits)
