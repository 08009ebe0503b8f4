"""From a request's messages to token ids."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

from simonlm.chat.bounds import PromptBounds, shown_texts
from simonlm.chat.harmony_phases import FINAL
from simonlm.chat.history import (
    History,
    mend,
    shown_reasoning,
    with_instruction,
    with_speaker,
    without_noise,
)
from simonlm.chat.raw import raw_tokens
from simonlm.chat.reasoning import HARMONY, ReasoningFormat, template_effort
from simonlm.chat.schemas import showing
from simonlm.chat.special_tokens import ESCAPE_MARK, SpecialTokenEscaper, chunks
from simonlm.chat.template import RESERVED, Template, TemplateRejected
from simonlm.chat.tools.detection import ToolSupport, tool_definition
from simonlm.engine.backend import Vocabulary
from simonlm.errors import BadRequest
from simonlm.request import ChatRequest, Message, Raw

CUT = f"cut{ESCAPE_MARK[::-1]}"
ENDING_CHARACTERS = 200
"""A template that opens or closes a thought for the model does so this near the prompt's end."""

Position = Literal["start", "thought", "thought over", "answer"]


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    position: Position
    """Where in its turn the model goes on."""
    continues: bool = False
    """Whether it ends inside the final assistant message."""


class Prompter:
    def __init__(
        self,
        name: str,
        n_ctx: int,
        template: Template,
        vocabulary: Vocabulary,
        thoughts: ReasoningFormat,
        protocol: ToolSupport,
    ) -> None:
        self._bounds = PromptBounds(name, n_ctx, vocabulary)
        self._template = template
        self._vocabulary = vocabulary
        self._thoughts = thoughts
        self._protocol = protocol
        self._quoter = SpecialTokenEscaper(vocabulary)
        self._closed_turns = tuple(
            f"{text}\n"
            for text, token in vocabulary.control_tokens.items()
            if token in vocabulary.eog_tokens
        )

    def build(self, request: ChatRequest, may_continue: bool) -> Prompt:
        history, variables = self._inputs(request)
        if history[-1].role == "assistant" and not history[-1].content and len(history) > 1:
            history.pop()
        continues = may_continue and history[-1].role == "assistant" and bool(history[-1].content)
        if continues:
            text, position = self._continue(history, variables)
        else:
            text, position = self._begin(history, variables, request.think)
        may_call = request.tools and request.tool_choice.mode != "none"
        if self._thoughts is HARMONY and request.think is False and not (continues or may_call):
            # Harmony has no switch for thinking, so the prompt opens the answer's message.
            text, position = text + FINAL, "answer"
        return Prompt(self._encode(text), position, continues)

    def build_raw(self, raw: Raw) -> Prompt:
        if isinstance(raw.prompt, str):
            self._bounds.check_texts([raw.prompt, raw.suffix])
        else:
            self._bounds.check_tokens(len(raw.prompt))
            self._bounds.check_texts([raw.suffix])
        if not (tokens := raw_tokens(raw, self._vocabulary)):
            raise BadRequest("`prompt` is empty; add some text", "prompt")
        self._bounds.check_tokens(len(tokens))
        return Prompt(tokens, "answer")

    def before_last_message(self, request: ChatRequest) -> list[int]:
        """The prompt as far as it doesn't depend on what the last message says."""
        *earlier, last = request.messages
        blank = replace(last, content="", quoted="")
        (*earlier, last), variables = self._inputs(replace(request, messages=(*earlier, blank)))
        text = self._render([*earlier, replace(last, content=CUT)], variables).partition(CUT)[0]
        # The last token may yet merge with the message's first.
        return self._encode(text)[:-1]

    def _inputs(self, request: ChatRequest) -> tuple[History, dict[str, Any]]:
        self._bounds.check_texts(chain.from_iterable(map(shown_texts, request.messages)))
        variables = self._variables(request)
        messages = [with_speaker(m, self._thoughts) for m in without_noise(request.messages)]
        request = replace(request, tools=tuple(tool for tool in request.tools if tool.listed))
        if request.tools and not self._template_lists(request, variables):
            messages = with_instruction(messages, self._protocol.instruction(request.tools))
        if request.schema:
            messages = with_instruction(messages, showing.instruction(request.schema.body))
        if sum(len(message.reasoning) for message in messages) > self._bounds.characters:
            messages = shown_reasoning(messages, self._template, self._protocol, variables)
            self._bounds.check_texts(message.reasoning for message in messages)
        if request.tools or request.schema:
            self._bounds.check_texts(m.content for m in messages if m.role == "system")
        return [self._quote(message) for message in messages], variables

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        for name in RESERVED.intersection(request.template_kwargs):
            raise BadRequest(
                f"chat_template_kwargs can't set `{name}`; remove it", "chat_template_kwargs"
            )
        variables: dict[str, Any] = self._quoter.data(dict(request.template_kwargs))
        if request.think is not None:
            # Templates know the switch by one of these two names.
            variables |= {"enable_thinking": request.think, "thinking": request.think}
        effort = template_effort(request, self._thoughts)
        if effort and "reasoning_effort" in self._template.source:
            with_effort = {"reasoning_effort": effort} | variables
            # A template that has other levels refuses ours, and then its default applies.
            if self._takes(with_effort):
                return with_effort
        return variables

    def _template_lists(self, request: ChatRequest, variables: dict[str, Any]) -> bool:
        """Give the tools to the template, unless it knows none or an odd schema trips it up."""
        if not self._protocol.lists_tools:
            return False
        tools = self._quoter.data([tool_definition(tool) for tool in request.tools])
        if not self._takes(variables | {"tools": tools}):
            return False
        variables["tools"] = tools
        return True

    def _takes(self, variables: dict[str, Any]) -> bool:
        try:
            self._template.render([Message("user", CUT)], variables)
        except TemplateRejected:
            return False
        return True

    def _quote(self, message: Message) -> Message:
        quote = self._quoter.foreign if message.role == "tool" else self._quoter.text
        calls = tuple(
            replace(call, name=quote(call.name), arguments=self._quoter.data(call.arguments))
            for call in message.calls
        )
        content = quote(message.content) + self._quoter.foreign(message.quoted)
        # Only a result that answers no call still has the client's own id, which nothing needs.
        call_id = quote(message.call_id[:64])
        return Message(message.role, content, quote(message.reasoning), calls, call_id)

    def _render(self, history: History, variables: dict[str, Any], reply: bool = True) -> str:
        mended = mend(history, self._template, self._protocol, variables)
        return self._render_mended(mended, variables, reply)

    def _render_mended(self, mended: History, variables: dict[str, Any], reply: bool) -> str:
        text = self._template.render(mended, variables, reply=reply)
        self._bounds.check_texts(chunk.replace(ESCAPE_MARK, "") for chunk in chunks(text))
        # A template that deletes text, as SmolLM3's does "/think", can join a marker's halves.
        parted = [replace(m, content=self._quoter.everywhere(m.content)) for m in mended]
        if parted != mended:
            with suppress(TemplateRejected):
                safe = self._template.render(parted, variables, reply=reply)
                return min(text, safe, key=self._quoter.count_controls)
        return text

    def _begin(
        self, history: History, variables: dict[str, Any], think: bool | None
    ) -> tuple[str, Position]:
        if history[-1].role == "assistant" and not self._opens_turn_after_assistant(variables):
            history = [*history, Message("user", "")]
        mended = mend(history, self._template, self._protocol, variables)
        text = self._render_mended(mended, variables, reply=True)
        thoughts, ending = self._thoughts, text[-ENDING_CHARACTERS:]
        if thoughts is HARMONY:
            return text, "start"
        if thoughts.opener in ending or thoughts.closer in ending:
            # Only the template's own text counts, since a message may end in `<think>` too.
            ending = _common_suffix(ending, self._template_ending(mended, variables))
        # After a call with text, Gemma 4's templates close the model's turn and open no other.
        # The newer one then opens a thought all the same, outside any turn.
        unopened = text.removesuffix(thoughts.opener + "\n")
        if unopened.endswith(self._closed_turns):
            after_user = self._template_ending([Message("user", "")], variables)
            closed = after_user.partition("\n")[0] + "\n"
            if closed in self._closed_turns and unopened.endswith(closed):
                text, ending = unopened.removesuffix(closed) + after_user, after_user
        if thoughts.left_open(ending):
            if think is False:
                return f"{text}\n{thoughts.closer}{thoughts.gap}", "thought over"
            return text, "thought"
        return text, "thought over" if thoughts.closer in ending else "start"

    def _template_ending(self, mended: Sequence[Message], variables: dict[str, Any]) -> str:
        """What the template writes after the last of the messages' text.

        That depends on the history: Gemma 4's opens a thought only after a tool's result.
        """
        *earlier, last = mended
        marked = [*earlier, replace(last, content=last.content + CUT)]
        return self._template.render(marked, variables).rpartition(CUT)[2]

    def _opens_turn_after_assistant(self, variables: dict[str, Any]) -> bool:
        """Some templates, such as Mistral's, prompt the model only at the end of a user's turn."""
        exchange = [Message("user", "Hi"), Message("assistant", "Hello")]
        try:
            prompted = self._template.render(exchange, variables)
            return prompted != self._template.render(exchange, variables, reply=False)
        except TemplateRejected:
            return False

    def _continue(self, history: History, variables: dict[str, Any]) -> tuple[str, Position]:
        """The prompt ends inside the final assistant message."""
        *earlier, last = history
        if self._thoughts.left_open(last.content) and earlier:
            text, position = self._begin(earlier, variables, think=True)
            begun = last.content.partition(self._thoughts.opener)[2].lstrip("\n")
            return text + (begun if position == "thought" else last.content), "thought"
        marked = [*earlier, replace(last, content=last.content + CUT)]
        return self._render(marked, variables, reply=False).partition(CUT)[0], "answer"

    def _encode(self, text: str) -> list[int]:
        tokens, leading = self._quoter.encode(text), self._vocabulary.leading_tokens
        if not tokens:
            raise BadRequest("the messages make an empty prompt; add some text", "messages")
        if tokens[: len(leading)] != leading:
            tokens = leading + tokens
        self._bounds.check_tokens(len(tokens))
        return tokens


def _common_suffix(first: str, second: str) -> str:
    while not second.endswith(first):
        first = first[1:]
    return first
