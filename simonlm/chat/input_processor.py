"""The input processor: it turns a ChatRequest into an engine Job and the parser of its output."""

from dataclasses import dataclass, field, replace
from itertools import groupby

from simonlm.chat.media.reader import MediaConfig, MediaReader
from simonlm.chat.message_phases import phase_builder_for
from simonlm.chat.output_parser import ChoiceParser, OutputParser
from simonlm.chat.phase_builder import ANSWER, Constraints
from simonlm.chat.prompt import PromptBuilder
from simonlm.chat.raw_prompt import raw_prompt
from simonlm.chat.reasoning import HARMONY
from simonlm.chat.sandbox import Sandbox, SandboxLimitExceeded, run_inline
from simonlm.chat.schemas.enforceable import enforceable_schema
from simonlm.chat.size_limits import PromptLimits, check_json_fields
from simonlm.chat.template import CHATML, Template, template_limit_errors
from simonlm.chat.text_constraints import validate_constraint
from simonlm.chat.tools.detection import detect_formats
from simonlm.chat.tools.past_calls import pair_results
from simonlm.chat.tools.tool_choice import allowed_tools, resolve_tool_choice
from simonlm.chat.truncation import Messages, images_in, measure_truncation
from simonlm.engine.backend import Vocabulary
from simonlm.engine.images import ImageChunk
from simonlm.engine.job import Job
from simonlm.errors import BadRequest, PromptTooLong
from simonlm.events import Truncation
from simonlm.request import ChatRequest, Message, Raw, Sampling, Schema, SearchResults

MAX_ECHO_LOGPROBS = 250_000
"""They all reach the request's output queue at once, and must fit in it."""
IMAGE_TEXT = "<__media__>"
"""How a rendered prompt shows an image's embeddings. It is llama.cpp's marker."""
NO_TEMPLATE = "has no chat template, so ChatML is used; replies may be poor"
NOT_CONTINUED = "a schema or a forced call can't continue a message, so the reply is a new turn"


@dataclass(frozen=True)
class ChatConfig:
    name: str
    n_ctx: int
    template: str | None
    sampling: Sampling
    tool_loop_limit: int | None = None
    sandbox: Sandbox = run_inline
    media: MediaConfig = field(default_factory=MediaConfig)


class InputProcessor:
    """Safe to call from several threads."""

    def __init__(self, config: ChatConfig, vocabulary: Vocabulary) -> None:
        self._config, self._vocabulary = config, vocabulary
        self.warnings = () if config.template else (f"{config.name} {NO_TEMPLATE}",)
        template = Template(config.template or CHATML, vocabulary.bos, vocabulary.eos)
        with template_limit_errors():
            reasoning, support = config.sandbox(detect_formats, template)
        self._reasoning, self._tool_support = reasoning, support
        self._limits = limits = PromptLimits(config.name, config.n_ctx, vocabulary)
        self._prompts = PromptBuilder(limits, template, config.sandbox, reasoning, support)
        self.media = MediaReader(config.name, config.n_ctx, config.media, config.sandbox)
        self._phases = phase_builder_for(vocabulary, reasoning, support)
        self._message_ends = set(vocabulary.eog_tokens)
        if reasoning == HARMONY:  # Harmony's `<|end|>` ends a message, but not a generation.
            self._message_ends.update(vocabulary.encode(HARMONY.closer, continuing=True)[-1:])

    def prepare(self, job_id: int, request: ChatRequest) -> OutputParser:
        self._vocabulary.check(request.sampling.logit_bias or (), "logit_bias")
        self._vocabulary.check(request.stop_tokens, "stop_token_ids")
        if isinstance(request.prompt, Raw):
            return self._prepare_raw(job_id, self._constraints(request), request.prompt)
        return self._prepare_chat(job_id, self._constraints(self._resolved(request)))

    def count(self, request: ChatRequest) -> int:
        """Count the prompt's tokens, even if they don't fit. A huge count is only an estimate."""
        try:
            return len(self._whole_prompt(request))
        except PromptTooLong as error:
            assert error.numbers
            return error.numbers[0]

    def render(self, request: ChatRequest) -> str:
        """The prompt's text, without the BOS that a plain completion of it would add again."""
        tokens = self._whole_prompt(request)[len(self._vocabulary.leading_tokens) :]
        return "".join(
            IMAGE_TEXT if is_image else self._vocabulary.decode(list(run))
            for is_image, run in groupby(tokens, key=lambda token: token < 0)
        )

    def next_turn_prefill(self, job_id: int, reply: OutputParser) -> Job:
        """A job that prefills the conversation as the template will render it on the next turn."""
        history = [
            replace(m, content=tuple(p for p in m.content if not isinstance(p, SearchResults)))
            for m in reply.request.messages
        ]
        answer = reply.as_message()
        if history[-1].role == "assistant" and not history[-1].content:
            history.pop()
        if reply.continues:
            begun = history.pop()
            answer = replace(answer, content=begun.content + answer.content, name=begun.name)
        # `pair_results` adds a placeholder result for each call. The prefill ends where the first
        # result's text would begin.
        if answer.calls:
            paired = pair_results([*history, answer])
            messages = paired[: len(paired) - len(answer.calls) + 1]
        else:
            messages = pair_results([*history, answer, Message("user", "")])
        return self._idle_prefill(job_id, replace(reply.request, prompt=tuple(messages)))

    def prefix_prefill(self, job_id: int, request: ChatRequest) -> Job:
        """A job that prefills all that comes before the text of the request's last message."""
        request = resolve_tool_choice(self.media.read(request), None)
        check_json_fields(request)
        return self._idle_prefill(job_id, request)

    def warm_up(self) -> None:
        """Do what the first schema or tool would wait for: imports, and llguidance's token trie."""
        request = ChatRequest(Raw(""), schema=Schema({"type": "object"}))
        self._phases.raw_phases(self._constraints(request))

    def _prepare_chat(self, job_id: int, constraints: Constraints) -> OutputParser:
        config, request = self._config, constraints.request
        warnings = [*self.warnings, *request.warnings]
        if request.continue_final_message and not constraints.may_continue:
            last = request.messages[-1]
            if last.role == "assistant" and last.content:
                warnings.append(NOT_CONTINUED)
        prompt = self._prompts.build(request, constraints.may_continue)
        if lost := measure_truncation(request.messages, prompt.messages):
            images = len(images_in(*request.messages)) - len(images_in(*prompt.messages))
            with_images = f", with {images} images," if images else ""
            warnings.append(
                f"{lost.messages} messages and {lost.characters:,} characters in all{with_images} "
                f"were left out to fit the {config.n_ctx:,} tokens of {config.name}"
            )
        job = self._job(job_id, request, prompt.tokens, prompt.start_phase)
        phases, start = self._phases.chat_phases(constraints, prompt.start_phase, job.max_tokens)
        visible, chunks = self._phases.visible_tokens(constraints), _chunks(prompt.messages)
        job = replace(job, phases=phases, start=start, visible=visible, image_chunks=chunks)
        request = replace(request, prompt=tuple(prompt.messages), warnings=tuple(warnings))
        choices = self._choices(constraints)
        return OutputParser(job, request, choices, config.sandbox, lost, prompt.continues)

    def _prepare_raw(self, job_id: int, constraints: Constraints, raw: Raw) -> OutputParser:
        request, lost = constraints.request, None
        tokens, dropped = raw_prompt(raw, request.max_tokens, self._limits)
        if dropped:
            lost = Truncation(0, sum(len(text) for _, text in raw.files[:dropped]))
            warning = f"the first {dropped} of `input_extra` were left out, for lack of room"
            request = replace(request, warnings=(*request.warnings, warning))
        shown = self._vocabulary.control_tokens.values() if request.show_control_tokens else ()
        job = replace(
            self._job(job_id, request, tokens, ANSWER),
            phases=self._phases.raw_phases(constraints),
            visible=frozenset(shown),
            min_indent=raw.min_indent,
            max_seconds=raw.max_seconds,
            echo_from=self._echo_start(request, raw, len(tokens)) if raw.echo else None,
        )
        choices = self._choices(constraints)
        return OutputParser(job, request, choices, self._config.sandbox, lost)

    def _job(self, job_id: int, request: ChatRequest, tokens: list[int], start: str) -> Job:
        room = self._config.n_ctx - len(tokens)
        return Job(
            id=job_id,
            prompt=tokens,
            start=start,
            sampling=request.sampling.over(self._config.sampling),
            max_tokens=room if request.max_tokens is None else min(request.max_tokens, room),
            choices=request.n,
            logprobs=request.logprobs,
            checkpoints=self._checkpoints(tokens),
            salt=request.cache_salt,
            retention=request.retention,
            priority=request.priority,
            client=request.client.name,
            prediction=self._prediction(request, start),
            banned_words=request.banned_words,
            min_tokens=request.min_tokens,
            stop_tokens=frozenset(request.stop_tokens),
            reports_progress=request.reports_progress,
        )

    def _choices(self, constraints: Constraints) -> list[ChoiceParser]:
        support, tools = self._tool_support, constraints.tools
        # Look for calls without `<tool_call>`, except from reasoning models, which know that tag.
        may_be_untagged = support.format.is_hermes and not self._reasoning.trained
        finds_untagged = may_be_untagged and bool(tools.callable) and not constraints.needs_grammar
        indices = range(constraints.request.n)
        return [ChoiceParser(index, support, tools, finds_untagged) for index in indices]

    def _whole_prompt(self, request: ChatRequest) -> list[int]:
        if isinstance(request.prompt, Raw):
            return raw_prompt(request.prompt, request.max_tokens, self._limits)[0]
        constraints = self._constraints(self._resolved(replace(request, truncate=False)))
        return self._prompts.build(constraints.request, constraints.may_continue).tokens

    def _resolved(self, request: ChatRequest) -> ChatRequest:
        """The chat with its attachments read, and its calls paired with their results."""
        return resolve_tool_choice(self.media.read(request), self._config.tool_loop_limit)

    def _echo_start(self, request: ChatRequest, raw: Raw, length: int) -> int:
        """The index of the first token that the client has sent."""
        logprobs = 0 if request.logprobs is None else length * (1 + request.logprobs) * request.n
        if logprobs > MAX_ECHO_LOGPROBS:
            raise BadRequest(
                f"the echo would have over {MAX_ECHO_LOGPROBS:,} log-probabilities; "
                "lower `logprobs` or `n`",
                "logprobs",
            )
        if not isinstance(raw.prompt, str) or raw.prompt.startswith(self._vocabulary.bos):
            return 0
        return len(self._vocabulary.leading_tokens)

    def _idle_prefill(self, job_id: int, request: ChatRequest) -> Job:
        if not (tokens := self._prompts.before_last_message(request)):
            raise BadRequest("the template puts nothing before the message")
        ends = self._checkpoints(tokens)
        return Job(
            job_id,
            tokens,
            checkpoints=ends,
            salt=request.cache_salt,
            retention=request.retention,
            idle_priority=True,
            image_chunks=_chunks(request.messages),
        )

    def _constraints(self, request: ChatRequest) -> Constraints:
        check_json_fields(request)
        sandbox, param = self._config.sandbox, "response_format"
        try:
            schema = sandbox(enforceable_schema, request.schema, param) if request.schema else None
            if constraint := request.constraint:
                param = constraint.param
                constraint = sandbox(validate_constraint, constraint)
            param = "tools"
            return Constraints(request, allowed_tools(request, sandbox), schema, constraint)
        except SandboxLimitExceeded as error:
            raise BadRequest(f"`{param}` {error} to compile; simplify it", param) from None

    def _prediction(self, request: ChatRequest, start_phase: str) -> tuple[int, ...]:
        given = request.prediction[: 8 * self._config.n_ctx]
        text = given or self._phases.likely_start(request, start_phase)
        return tuple(self._vocabulary.encode(text, continuing=True, parse_special=not given))

    def _checkpoints(self, tokens: list[int]) -> tuple[int, ...]:
        """The ends of the first message and of the last two, where later prompts may diverge."""
        ends = [at + 1 for at, token in enumerate(tokens[:-1]) if token in self._message_ends]
        return (*ends[:1], *ends[-2:])


def _chunks(messages: Messages) -> dict[int, ImageChunk]:
    return {chunk.key: chunk for image in images_in(*messages) for chunk in image.chunks}
