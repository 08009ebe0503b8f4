"""Drawing the phases that a reply may walk through.

start ──> thought ──> thought over ──> answer <──> call ──> called
  └────────────────────────┴──────────────┴─────────^─────────┘

A call that begins inside a thought has its own pair of phases. `channels.py` draws Harmony's.
"""

from dataclasses import dataclass, replace

from simonlm.chat.lark import SPACE, Lark
from simonlm.chat.reasoning import ReasoningFormat, thought_budget
from simonlm.chat.text_constraints import constraint_expression
from simonlm.chat.tools.detection import ToolSupport
from simonlm.chat.tools.tool_choice import AllowedTools
from simonlm.engine.backend import Vocabulary
from simonlm.engine.grammar import Compiler, Grammar
from simonlm.engine.phases import END, Phase
from simonlm.request import ChatRequest, Constraint, Json

START, THOUGHT, THOUGHT_OVER, ANSWER = "start", "thought", "thought over", "answer"
AFTERTHOUGHT, CALL, CALLED = "afterthought", "call", "called"
GAP, CALL_IN_THOUGHT, CALLED_IN_THOUGHT = "gap", "call in thought", "called in thought"
BETWEEN_CALLS = 24
"""Tokens of whitespace and the next opener."""


@dataclass(frozen=True)
class Constraints:
    request: ChatRequest
    offer: AllowedTools
    schema: Json | None
    """The enforceable form of the request's."""
    constraint: Constraint | None = None
    """The checked form of the request's."""

    @property
    def constrains_answer(self) -> bool:
        return self.schema is not None or self.constraint is not None

    @property
    def constrained(self) -> bool:
        return self.offer.required or self.constrains_answer

    @property
    def may_continue(self) -> bool:
        """Whether the reply may continue a final assistant message. JSON and calls come whole."""
        whole = self.offer.required or self.schema is not None
        return self.request.continue_final_message and not whole


class PhaseBuilder:
    def __init__(
        self, vocabulary: Vocabulary, thoughts: ReasoningFormat, protocol: ToolSupport
    ) -> None:
        self._vocabulary = vocabulary
        self._thoughts = thoughts
        self._protocol = protocol
        self._format = protocol.format
        self._compiler = Compiler(vocabulary)
        self._closing = self._tokens("\n" + thoughts.closer)
        self._thought_tokens = self._special(thoughts.opener) if thoughts.trained else frozenset()
        calling = self._format.opener + self._format.markers
        self._visible = self._special(thoughts.opener + thoughts.closer)
        self._visible_in_calls = self._special(calling)
        may_be_first = self._special("".join(thoughts.answer_openers))
        may_be_first |= self._visible | self._visible_in_calls
        self._never_first = set(vocabulary.control_tokens.values()) - may_be_first

    def visible(self, wanted: Constraints) -> frozenset[int]:
        """The control tokens that have text in such a reply."""
        if wanted.request.raw:
            shown = wanted.request.show_control_tokens
            return frozenset(self._vocabulary.control_tokens.values() if shown else ())
        return self._visible | self._visible_in_calls if wanted.offer.callable else self._visible

    def likely_start(self, request: ChatRequest, position: str) -> str:
        """What the reply is expected to begin with, if anything."""
        thinks = position == START and self._thoughts.trained and request.think is not False
        return self._thoughts.opener + "\n" if thinks else ""

    def draw(
        self, wanted: Constraints, position: str, max_tokens: int
    ) -> tuple[dict[str, Phase], str]:
        """The phases, and the first of them, for a prompt that ends at `position`."""
        request = wanted.request
        if not request.raw:
            return self._draw_chat(wanted, position, max_tokens)
        banned = self._vocabulary.eog_tokens if request.ignore_eos else frozenset()
        grammar = self._answer_grammar(wanted) if wanted.constrains_answer else None
        return {ANSWER: Phase(stops(request), banned=banned, grammar=grammar)}, ANSWER

    def _draw_chat(
        self, wanted: Constraints, position: str, max_tokens: int
    ) -> tuple[dict[str, Phase], str]:
        request = wanted.request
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
        phases[START] = self._forced_fork(wanted, may_think=thinks and position == START)
        phases[ANSWER] = Phase(stops(request), inherits=True)
        if thinks or position == THOUGHT:
            self._force_after_thought(phases, wanted)
        return phases, THOUGHT if position == THOUGHT else START

    def _free(self, request: ChatRequest, budget: int) -> dict[str, Phase]:
        opener, closer = self._thoughts.opener.encode(), self._thoughts.closer.encode()
        ends = self._vocabulary.eog_tokens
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
            ANSWER: Phase(stops(request) | stray, banned=late),
        }

    def _add_calls(self, phases: dict[str, Phase], wanted: Constraints) -> None:
        form, offer = self._format, wanted.offer
        for name in (START, THOUGHT_OVER):
            _add_exits(phases, name, self._openers(wanted), CALL)
        _add_exits(phases, ANSWER, [gap + form.opener for gap in ("", "\n", "\n\n")], CALL)
        grammar, parallel = self._call_grammar(wanted), offer.parallel and form.parallel
        next_call = (form.separator or form.opener).encode()
        phases[CALL] = Phase(grammar=grammar, then=CALLED if parallel else END)
        phases[CALLED] = Phase(
            {next_call: CALL},
            otherwise=ANSWER if self._protocol.speaks_after and not wanted.constrained else END,
            skips_space=True,
            budget=BETWEEN_CALLS,
        )
        if form.ends_thought:
            # Text after such a call is the rest of the thought, so it can't be the answer.
            _add_exits(phases, THOUGHT, [form.opener], CALL_IN_THOUGHT)
            phases[CALL_IN_THOUGHT] = Phase(
                grammar=grammar, then=CALLED_IN_THOUGHT if parallel else END
            )
            phases[CALLED_IN_THOUGHT] = replace(
                phases[CALLED], exits={next_call: CALL_IN_THOUGHT}, otherwise=END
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

    def _openers(self, wanted: Constraints) -> list[str]:
        # A bare opener could be the start of a constrained answer too.
        bare = "" if wanted.constrains_answer else self._format.bare_opener
        return list(filter(None, [self._format.opener, bare])) if wanted.offer.callable else []

    def _forced_fork(
        self, wanted: Constraints, may_think: bool = False, spaced: bool = False
    ) -> Phase:
        """A fork whose grammar is the whole answer, or just a marker that leads to another phase.

        It has no other exits, since a constrained answer may itself begin with a tag.
        """
        lark = Lark(self._vocabulary)
        exits = dict.fromkeys(self._openers(wanted), CALL)
        if may_think:
            exits[self._thoughts.opener] = THOUGHT
        if wanted.constraint:
            options = [self._marker_beside_constraint(lark, marker) for marker in exits]
        else:
            options = [lark.marker(marker) for marker in exits]
        if not wanted.offer.required:
            options.append(_answer_expression(lark, wanted))
        start = lark.either(options)
        return Phase(
            {marker.encode(): phase for marker, phase in exits.items()},
            # If a call is required, all that the fork can hold is an opener that was cut off.
            otherwise=END if wanted.offer.required else ANSWER,
            skips_space=spaced,
            grammar=self._compile(lark, f"{SPACE}? {start}" if spaced else start),
        )

    def _force_after_thought(self, phases: dict[str, Phase], wanted: Constraints) -> None:
        """Whitespace after a thought is dropped, unless the answer itself may begin with some.

        In that case the model's usual gap is forced, and all that follows it is the answer.
        """
        spaces = [self._tokens(space) for space in " \t\n\r\v\f"]
        answer = self._answer_grammar(wanted) if wanted.constraint else None
        keeps_space = answer and any(answer.count_allowed(list(space)) for space in spaces)
        phases[THOUGHT_OVER] = self._forced_fork(wanted, spaced=not keeps_space)
        if keeps_space and self._thoughts.gap:
            lark = Lark(self._vocabulary)
            gap = self._compile(lark, lark.text(self._thoughts.gap))
            phases[GAP] = Phase(grammar=gap, then=THOUGHT_OVER)
            _add_exits(phases, THOUGHT, [self._thoughts.closer], GAP)

    def _marker_beside_constraint(self, lark: Lark, marker: str) -> str:
        """llguidance's lexer never backtracks, so a terminal `<think>` would hide `<` `title>`.

        The marker is therefore written as its own token, or as single characters.
        """
        first = self._tokens(marker)[0]
        if first not in self._special(marker):
            return " ".join(map(lark.text, marker))
        rest = marker.removeprefix(self._vocabulary.piece(first).decode())
        return f"<[{first}]> {lark.marker(rest)}"

    def _answer_grammar(self, wanted: Constraints) -> Grammar:
        lark = Lark(self._vocabulary)
        return self._compile(lark, _answer_expression(lark, wanted))

    def _call_grammar(self, wanted: Constraints) -> Grammar:
        lark = Lark(self._vocabulary)
        return self._compile(lark, self._format.grammar(lark, wanted.offer.callable))

    def _tokens(self, text: str) -> tuple[int, ...]:
        return tuple(self._vocabulary.encode(text, continuing=True))

    def _compile(self, lark: Lark, start: str) -> Grammar:
        return self._compiler.compile(lark.grammar(start))

    def _special(self, marker: str) -> frozenset[int]:
        """The tokens in a marker that stand for nothing else; none where it is plain text."""
        vocabulary = self._vocabulary
        special = {*vocabulary.control_tokens.values(), *vocabulary.user_defined_tokens.values()}
        tokens = special.intersection(vocabulary.encode(marker, continuing=True))
        return frozenset(token for token in tokens if vocabulary.piece(token).strip())


def _answer_expression(lark: Lark, wanted: Constraints) -> str:
    if wanted.constraint:
        return constraint_expression(lark, wanted.constraint)
    assert wanted.schema is not None
    return lark.json(wanted.schema)


def stops(request: ChatRequest) -> dict[bytes, str]:
    return {stop.encode(): END for stop in request.stop}


def _add_exits(phases: dict[str, Phase], name: str, markers: list[str], to: str) -> None:
    exits = {**phases[name].exits, **{marker.encode(): to for marker in markers}}
    phases[name] = replace(phases[name], exits=exits)
