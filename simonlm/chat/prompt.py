"""From a request's messages to token ids."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from simonlm.chat.history import History, mend, with_instruction, with_speaker, without_noise
from simonlm.chat.quoting import SEAM, Quoter
from simonlm.chat.raw import raw_tokens
from simonlm.chat.schemas import showing
from simonlm.chat.template import RESERVED, Refused, Template
from simonlm.chat.thinking import Thoughts
from simonlm.chat.tools.protocol import Protocol, describe
from simonlm.engine.backend import Vocabulary
from simonlm.errors import BadRequest, PromptTooLong
from simonlm.request import ChatRequest, Message, Raw

CUT = f"cut{SEAM[::-1]}"
SAMPLE_CHARACTERS = 2**15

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
        thoughts: Thoughts,
        protocol: Protocol,
    ) -> None:
        self._name = name
        self._n_ctx = n_ctx
        self._template = template
        self._vocabulary = vocabulary
        self._thoughts = thoughts
        self._protocol = protocol
        self._quoter = Quoter(vocabulary)

    def build(self, request: ChatRequest, may_continue: bool) -> Prompt:
        self._refuse_if_hopeless([message.content for message in request.messages])
        history, variables = self._inputs(request)
        if history[-1].role == "assistant" and not history[-1].content and len(history) > 1:
            history.pop()
        continues = may_continue and history[-1].role == "assistant" and bool(history[-1].content)
        if continues:
            text, position = self._continue(history, variables)
        else:
            text, position = self._begin(history, variables, request.think)
        self._refuse_if_hopeless([text.replace(SEAM, "")])
        return self._fitted(Prompt(self._encode(text), position, continues))

    def build_raw(self, raw: Raw) -> Prompt:
        self._refuse_if_hopeless([raw.prompt if isinstance(raw.prompt, str) else "", raw.suffix])
        if not (tokens := raw_tokens(raw, self._vocabulary)):
            raise BadRequest("`prompt` is empty; add some text", "prompt")
        return self._fitted(Prompt(tokens, "answer"))

    def _fitted(self, prompt: Prompt) -> Prompt:
        if len(prompt.tokens) >= self._n_ctx:
            raise self._too_long(len(prompt.tokens))
        return prompt

    def before_last_message(self, request: ChatRequest) -> list[int]:
        """The prompt as far as it doesn't depend on what the last message says."""
        (*earlier, last), variables = self._inputs(request)
        text = self._render([*earlier, replace(last, content=CUT)], variables).partition(CUT)[0]
        # The last token may yet merge with the message's first.
        return self._encode(text)[: self._n_ctx][:-1]

    def _inputs(self, request: ChatRequest) -> tuple[History, dict[str, Any]]:
        variables = self._variables(request)
        messages = [with_speaker(m, self._thoughts) for m in without_noise(request.messages)]
        request = replace(request, tools=tuple(tool for tool in request.tools if tool.listed))
        if request.tools and not self._template_lists(request, variables):
            messages = with_instruction(messages, self._protocol.instruction(request.tools))
        if request.schema:
            messages = with_instruction(messages, showing.instruction(request.schema.body))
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
        return variables

    def _template_lists(self, request: ChatRequest, variables: dict[str, Any]) -> bool:
        """Give the tools to the template, unless it knows none or an odd schema trips it up."""
        if not self._protocol.lists_tools:
            return False
        tools = self._quoter.data([describe(tool) for tool in request.tools])
        try:
            self._template.render([Message("user", CUT)], variables | {"tools": tools})
        except Refused:
            return False
        variables["tools"] = tools
        return True

    def _quote(self, message: Message) -> Message:
        quote = self._quoter.foreign if message.role == "tool" else self._quoter.text
        calls = tuple(
            replace(call, name=quote(call.name), arguments=self._quoter.data(call.arguments))
            for call in message.calls
        )
        content = quote(message.content) + self._quoter.foreign(message.quoted)
        return Message(message.role, content, quote(message.reasoning), calls, message.call_id)

    def _render(self, history: History, variables: dict[str, Any], reply: bool = True) -> str:
        mended = mend(history, self._template, self._protocol, variables)
        text = self._template.render(mended, variables, reply=reply)
        # A template that deletes text, as SmolLM3's does "/think", can join a marker's halves.
        parted = [replace(m, content=self._quoter.everywhere(m.content)) for m in mended]
        if parted != mended:
            with suppress(Refused):
                safe = self._template.render(parted, variables, reply=reply)
                return min(text, safe, key=self._quoter.count_controls)
        return text

    def _begin(
        self, history: History, variables: dict[str, Any], think: bool | None
    ) -> tuple[str, Position]:
        if history[-1].role == "assistant" and not self._opens_turn_after_assistant(variables):
            history = [*history, Message("user", "")]
        text = self._render(history, variables)
        # Read from an exchange of our own, because a user's text may end in `<think>` too.
        opening = self._template.render([Message("user", CUT)], variables).rpartition(CUT)[2]
        end = opening.partition("\n")[0]
        if self._vocabulary.controls.get(end) in self._vocabulary.ends and text.endswith(
            end + "\n"
        ):
            # Gemma 4's template closes the model's turn after a call with text, and opens no other.
            text = text.removesuffix(end + "\n") + opening
        if not text.endswith(opening[-len(self._thoughts.opener) - 2 :]):
            opening = ""  # After a tool's result, some templates open the turn differently.
        if self._thoughts.left_open(opening):
            if think is False:
                return f"{text}\n{self._thoughts.closer}\n\n", "thought over"
            return text, "thought"
        return text, "thought over" if self._thoughts.closer in opening else "start"

    def _opens_turn_after_assistant(self, variables: dict[str, Any]) -> bool:
        """Some templates, such as Mistral's, prompt the model only at the end of a user's turn."""
        exchange = [Message("user", "Hi"), Message("assistant", "Hello")]
        try:
            prompted = self._template.render(exchange, variables)
            return prompted != self._template.render(exchange, variables, reply=False)
        except Refused:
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
        tokens, leading = self._quoter.encode(text), self._vocabulary.leading
        if not tokens:
            raise BadRequest("the messages make an empty prompt; add some text", "messages")
        return tokens if tokens[: len(leading)] == leading else leading + tokens

    def _refuse_if_hopeless(self, texts: list[str]) -> None:
        """Count a huge prompt only as far as it takes to see that it can't fit."""
        size = sum(map(len, texts)) + len(texts)
        if size <= 8 * self._n_ctx and len(texts) < self._n_ctx:
            return
        text, count = "\n".join(texts), 0
        for start in range(0, size, SAMPLE_CHARACTERS):
            count += len(self._vocabulary.encode(text[start : start + SAMPLE_CHARACTERS]))
            if count > 2 * self._n_ctx:
                raise self._too_long(count * size // min(size, start + SAMPLE_CHARACTERS), "about ")

    def _too_long(self, count: int, hedge: str = "") -> PromptTooLong:
        error = PromptTooLong(
            f"the prompt has {hedge}{count:,} tokens and {self._name} holds {self._n_ctx:,}, "
            "its reply included; shorten it or raise n_ctx",
            "messages",
        )
        error.numbers = count, self._n_ctx - 1
        return error
