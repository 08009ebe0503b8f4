"""From a request to its prompt's token ids: size checks, one sandbox call, then tokenising."""

import re
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from simonlm.chat.media.marks import IMAGE_MARK, Images, marked_images
from simonlm.chat.raw_prompt import raw_tokens
from simonlm.chat.reasoning import ReasoningFormat
from simonlm.chat.renderer import LABEL, Ending, History, Rendered, Renderer, render_prompts
from simonlm.chat.sandbox import Sandbox
from simonlm.chat.schemas import system_prompt
from simonlm.chat.size_limits import PromptLimits, shown_texts
from simonlm.chat.special_tokens import ESCAPE_MARK, SpecialTokenEscaper, chunks
from simonlm.chat.template import Template, template_limit_errors
from simonlm.chat.tools.detection import ToolSupport
from simonlm.chat.truncation import Messages, truncate
from simonlm.errors import BadRequest, PromptTooLong
from simonlm.request import ChatRequest, Message, Raw

# Only these fields of a request go to the sandbox, since others may be huge.
TEMPLATE_FIELDS = ("tools", "tool_choice", "think", "effort", "template_kwargs")
Render = Callable[[Messages], Rendered]


class Prompt(NamedTuple):
    tokens: list[int]
    start_phase: str
    continues: bool = False
    messages: Messages = ()  # The messages that truncation kept.
    dropped_files: int = 0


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
        self.escaper = escaper = SpecialTokenEscaper(vocabulary)
        controls = vocabulary.control_tokens
        ends = tuple(f"{text}\n" for text in controls if controls[text] in vocabulary.eog_tokens)
        self._renderer = partial(Renderer, template, reasoning, tool_support, escaper, ends)

    def build(self, request: ChatRequest, may_continue: bool, images: Images) -> Prompt:
        if request.raw:
            return self._raw_prompt(request, request.raw)
        with self._sandbox_call(request, "continue" if may_continue else "new turn") as render:
            if request.truncate:
                return self._truncated(request, render, images)
            rendered = render(request.messages)
        return self._tokenise(rendered, request.messages, images)

    def before_last_message(self, request: ChatRequest, images: Images) -> list[int]:
        """The part of the prompt that doesn't depend on what the last message says."""
        *earlier, last = request.messages
        with self._sandbox_call(request, "before last message") as render:
            rendered = render([*earlier, replace(last, content="", quoted="")])
        # The last token is left out, since it may merge with the message's first.
        return self._tokenise(rendered, earlier, images).tokens[:-1]

    def _truncated(self, request: ChatRequest, render: Render, images: Images) -> Prompt:
        """Truncate outside the sandbox, which can't tokenise and shouldn't get a huge history."""
        n_ctx, fitting = self._limits.n_ctx, None
        reply_tokens = n_ctx // 8 if request.max_tokens is None else request.max_tokens

        def fits(messages: Messages) -> bool:
            nonlocal fitting
            with suppress(PromptTooLong):
                prompt = self._tokenise(render(messages), messages, images)
                if len(prompt.tokens) <= n_ctx - min(reply_tokens, n_ctx // 4):
                    fitting = prompt
                    return True
            return False

        def image_tokens(message: Message) -> int:
            return sum(len(image.tokens) for image in marked_images(message.content, images))

        kept = truncate(request.messages, fits, n_ctx, image_tokens)
        return fitting or self._tokenise(render(kept), kept, images)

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
                system = [message.content for message in messages if message.role == "system"]
                limits.check_texts(system + instructions)
            # `pair_results` shortened the ids, except on a tool result that matches no call.
            history = [replace(m, call_id=m.call_id[:64]) if m.call_id else m for m in messages]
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

    def _tokenise(self, rendered: Rendered, messages: Messages, images: Images) -> Prompt:
        text, leading = rendered.text, self._vocabulary.leading_tokens
        self._limits.check_texts(chunk.replace(ESCAPE_MARK, "") for chunk in chunks(text))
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

    def _raw_prompt(self, request: ChatRequest, raw: Raw) -> Prompt:
        """Other files are left out, from the first on, until a fill-in has room for its reply."""
        n_ctx = self._limits.n_ctx
        room = n_ctx - min(request.max_tokens or 1, n_ctx // 4)

        def fits(dropped: int) -> bool:
            with suppress(PromptTooLong):
                return len(self._raw_tokens(replace(raw, files=raw.files[dropped:]))) <= room
            return False

        dropped = 0
        if raw.files and not fits(0):
            dropped = bisect_left(range(len(raw.files)), True, key=fits)
        tokens = self._raw_tokens(replace(raw, files=raw.files[dropped:]))
        return Prompt(tokens, "answer", messages=request.messages, dropped_files=dropped)

    def _raw_tokens(self, raw: Raw) -> list[int]:
        texts = [raw.suffix, *chain.from_iterable(raw.files)]
        if isinstance(raw.prompt, str):
            self._limits.check_texts([raw.prompt, *texts])
        else:
            self._limits.check_tokens(len(raw.prompt))
            self._limits.check_texts(texts)
        if not (tokens := raw_tokens(raw, self._vocabulary)):
            raise BadRequest("`prompt` is empty; add some text", "prompt")
        self._limits.check_tokens(len(tokens))
        return tokens


def _without_hidden_reasoning(history: History, render: Callable[[History], Rendered]) -> History:
    """Drop reasoning that the template omits. A trial render with placeholders shows which."""
    labelled = [replace(m, reasoning=m.reasoning and f"{LABEL}{i}y") for i, m in enumerate(history)]
    shown = set(map(int, re.findall(rf"{LABEL}(\d+)y", render(labelled).text)))
    shown.add(len(history) - 1)  # The last message's reasoning is shown if it is continued.
    return [m if i in shown else replace(m, reasoning="") for i, m in enumerate(history)]
