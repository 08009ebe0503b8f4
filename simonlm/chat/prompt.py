"""From a chat to its prompt's token ids: size checks, one sandbox call, then tokenising.

A template takes only text. So a message's parts are flattened here, and a secret mark stands for
each image until the rendered text is tokenised.
"""

import re
import secrets
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import NamedTuple

from simonlm.chat.media.documents import QuotedPages
from simonlm.chat.reasoning import ReasoningFormat
from simonlm.chat.renderer import LABEL, Ending, History, Rendered, Renderer, render_prompts
from simonlm.chat.sandbox import Sandbox
from simonlm.chat.schemas import system_prompt
from simonlm.chat.size_limits import PromptLimits, shown_texts
from simonlm.chat.special_tokens import ESCAPE_MARK, SpecialTokenEscaper, chunks
from simonlm.chat.template import Template, Turn, template_limit_errors
from simonlm.chat.tools.detection import ToolSupport
from simonlm.chat.truncation import Messages, images_in, truncate
from simonlm.errors import BadRequest, PromptTooLong
from simonlm.request import ChatRequest, Media, Part, SearchResults

# Only these fields of a request go to the sandbox, since others may be huge.
TEMPLATE_FIELDS = ("tools", "tool_choice", "think", "effort", "template_kwargs")
# Digits pass unchanged through every filter that a template may apply.
IMAGE_SECRET = str(10**18 + secrets.randbelow(10**18))
IMAGE_MARK = re.compile(rf"{IMAGE_SECRET}([0-9]{{6}})")
Render = Callable[[Messages], Rendered]


class Prompt(NamedTuple):
    tokens: list[int]
    start_phase: str
    continues: bool
    messages: Messages  # The messages that truncation kept.


class PromptBuilder:
    def __init__(
        self,
        limits: PromptLimits,
        template: Template,
        sandbox: Sandbox,
        reasoning: ReasoningFormat,
        tool_support: ToolSupport,
    ) -> None:
        self._limits, self._sandbox, self._tool_support = limits, sandbox, tool_support
        self._vocabulary = vocabulary = limits.vocabulary
        self._escaper = escaper = SpecialTokenEscaper(vocabulary)
        controls = vocabulary.control_tokens
        ends = tuple(f"{text}\n" for text in controls if controls[text] in vocabulary.eog_tokens)
        self._renderer = partial(Renderer, template, reasoning, tool_support, escaper, ends)

    def build(self, request: ChatRequest, may_continue: bool) -> Prompt:
        with self._sandbox_call(request, "continue" if may_continue else "new turn") as render:
            if request.truncate:
                return self._truncated(request, render)
            rendered = render(request.messages)
        return self._tokenise(rendered, request.messages)

    def before_last_message(self, request: ChatRequest) -> list[int]:
        """The part of the prompt that doesn't depend on what the last message says."""
        *earlier, last = request.messages
        with self._sandbox_call(request, "before last message") as render:
            rendered = render([*earlier, replace(last, content=())])
        # The last token is left out, since it may merge with the message's first.
        return self._tokenise(rendered, earlier).tokens[:-1]

    def _truncated(self, request: ChatRequest, render: Render) -> Prompt:
        """Truncate outside the sandbox, which can't tokenise and shouldn't get a huge history."""
        n_ctx, fitting = self._limits.n_ctx, None
        reply_tokens = n_ctx // 8 if request.max_tokens is None else request.max_tokens

        def fits(messages: Messages) -> bool:
            nonlocal fitting
            with suppress(PromptTooLong):
                prompt = self._tokenise(render(messages), messages)
                if len(prompt.tokens) <= n_ctx - min(reply_tokens, n_ctx // 4):
                    fitting = prompt
                    return True
            return False

        kept = truncate(request.messages, fits, n_ctx)
        return fitting or self._tokenise(render(kept), kept)

    @contextmanager
    def _sandbox_call(self, request: ChatRequest, ending: Ending) -> Iterator[Render]:
        """Yield a function that renders messages. All its uses share one call to the sandbox."""
        limits, instructions = self._limits, []
        listed = [tool for tool in request.tools if tool.listed]
        if listed and not self._tool_support.lists_tools:
            instructions.append(self._tool_support.instruction(listed))
        schema = request.schema
        if schema and (text := system_prompt.instruction(schema.body, request.messages)):
            instructions.append(text)
        options = ChatRequest((), **{name: getattr(request, name) for name in TEMPLATE_FIELDS})
        renderer = self._renderer(options, instructions, ending)
        call: Generator[Rendered, History, None] | None = None

        def send(history: History) -> Rendered:
            nonlocal call
            if call:
                return call.send(history)
            call = self._sandbox(render_prompts, renderer, history)
            return next(call)

        def render(messages: Messages) -> Rendered:
            limits.check_texts(chain.from_iterable(map(shown_texts, messages)))
            if instructions:
                system = [message.text for message in messages if message.role == "system"]
                limits.check_texts(system + instructions)
            history = self._flattened(messages)
            if sum(len(message.reasoning) for message in history) > limits.max_characters:
                history = _without_hidden_reasoning(history, send)
                limits.check_texts(message.reasoning for message in history)
            return send(history)

        try:
            with template_limit_errors():
                yield render
        finally:
            if call:
                call.close()

    def _flattened(self, messages: Messages) -> History:
        image_numbers = count()

        def text(part: Part) -> str:
            if isinstance(part, Media):
                return f"{IMAGE_SECRET}{next(image_numbers):06}"
            if isinstance(part, QuotedPages | SearchResults):
                return self._escaper.escape(part.text, tags_too=True)
            return part.text

        # `pair_results` shortened the ids, except on a tool result that matches no call.
        return [
            Turn(
                m.role, "".join(map(text, m.content)), m.reasoning, m.calls, m.call_id[:64], m.name
            )
            for m in messages
        ]

    def _tokenise(self, rendered: Rendered, messages: Messages) -> Prompt:
        text, leading = rendered.text, self._vocabulary.leading_tokens
        self._limits.check_texts(chunk.replace(ESCAPE_MARK, "") for chunk in chunks(text))
        images = images_in(*messages)
        first, *rest = IMAGE_MARK.split(text) if images else [text]
        tokens = self._encode(first, continuing=False)
        for index, after in zip(rest[::2], rest[1::2], strict=True):
            tokens += images[int(index)].tokens + self._encode(after, continuing=True)
        if not tokens:
            raise BadRequest("the messages make an empty prompt; add some text", "messages")
        if tokens[: len(leading)] != leading:
            tokens = leading + tokens
        self._limits.check_tokens(len(tokens))
        return Prompt(tokens, rendered.start_phase, rendered.continues, messages)

    def _encode(self, text: str, continuing: bool) -> list[int]:
        first, *rest = text.split(ESCAPE_MARK)
        tokens = self._vocabulary.encode(first, continuing=continuing)
        for piece in rest:
            tokens += self._vocabulary.encode(piece, continuing=True)
        return tokens


def _without_hidden_reasoning(history: History, render: Callable[[History], Rendered]) -> History:
    """Drop reasoning that the template omits. A trial render with placeholders shows which."""
    labelled = [replace(m, reasoning=m.reasoning and f"{LABEL}{i}y") for i, m in enumerate(history)]
    shown = set(map(int, re.findall(rf"{LABEL}(\d+)y", render(labelled).text)))
    shown.add(len(history) - 1)  # The last message's reasoning is shown if it is continued.
    return [m if i in shown else replace(m, reasoning="") for i, m in enumerate(history)]
