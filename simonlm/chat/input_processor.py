"""One model's side of a conversation: a ChatRequest becomes a Job and the Reply that reads it."""

from dataclasses import dataclass, replace

from simonlm.chat.bounds import check_json_fields
from simonlm.chat.harmony_phases import HarmonyPhaseBuilder
from simonlm.chat.output_parser import ChoiceParser, OutputParser, UntaggedCallPolicy
from simonlm.chat.phase_builder import Constraints, PhaseBuilder
from simonlm.chat.prompt import Prompt, Prompter
from simonlm.chat.reasoning import HARMONY, detect_reasoning_format
from simonlm.chat.sandbox import Sandbox, SandboxLimitExceeded, run_inline
from simonlm.chat.schemas.enforceable import enforceable_schema
from simonlm.chat.template import CHATML, Template
from simonlm.chat.text_constraints import validate_constraint
from simonlm.chat.tools.detection import detect_tool_support
from simonlm.chat.tools.past_calls import pair_results
from simonlm.chat.tools.tool_choice import allowed_tools, resolve_tool_choice
from simonlm.chat.truncation import History, loss, truncate
from simonlm.engine.backend import Vocabulary
from simonlm.engine.job import Job
from simonlm.errors import BadRequest, PromptTooLong
from simonlm.request import ChatRequest, Message, Sampling

NO_TEMPLATE = "has no chat template, so ChatML is used; replies may be poor"
NOT_CONTINUED = "a schema or a forced call can't continue a message, so the reply is a new turn"


@dataclass(frozen=True)
class ChatConfig:
    """What is settled for a model before any request."""

    name: str
    n_ctx: int
    template: str | None
    sampling: Sampling
    tool_loop_limit: int | None = None
    sandbox: Sandbox = run_inline


class InputProcessor:
    def __init__(self, profile: ChatConfig, vocabulary: Vocabulary) -> None:
        self._profile = profile
        self._vocabulary = vocabulary
        self.warnings = () if profile.template else (f"{profile.name} {NO_TEMPLATE}",)
        template = Template(
            profile.template or CHATML, vocabulary.bos, vocabulary.eos, profile.sandbox
        )
        self._thoughts = thoughts = detect_reasoning_format(template.source)
        self.protocol = protocol = detect_tool_support(template)
        drawer = HarmonyPhaseBuilder if thoughts is HARMONY else PhaseBuilder
        self._drawer = drawer(vocabulary, thoughts, protocol)
        self._message_ends = set(vocabulary.eog_tokens)
        if thoughts is HARMONY:  # Its `<|end|>` ends a message, but not a generation.
            self._message_ends.update(vocabulary.encode(HARMONY.closer, continuing=True)[-1:])
        self._prompter = Prompter(
            profile.name, profile.n_ctx, template, vocabulary, thoughts, protocol
        )

    def prepare(self, job_id: int, asked: ChatRequest) -> OutputParser:
        """Safe to call from several threads."""
        self._vocabulary.check(asked.sampling.logit_bias or (), "logit_bias")
        self._vocabulary.check(asked.stop_tokens, "stop_token_ids")
        wanted = self._wanted(asked)
        request = wanted.request
        warnings = [*(() if request.raw else self.warnings), *request.warnings]
        if request.continue_final_message and not wanted.may_continue and not request.raw:
            last = request.messages[-1]
            if last.role == "assistant" and last.content:
                warnings.append(NOT_CONTINUED)

        kept = self._truncated(wanted) if request.truncate and not request.raw else request.messages
        if lost := loss(request.messages, kept):
            warnings.append(
                f"{lost.messages} messages and {lost.characters:,} characters in all were left out "
                f"to fit the {self._profile.n_ctx:,} tokens of {self._profile.name}"
            )
        prompt = self._prompt(wanted, kept)
        room = self._profile.n_ctx - len(prompt.tokens)
        max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        phases, start = self._drawer.draw(wanted, prompt.position, max_tokens)
        job = Job(
            id=job_id,
            prompt=prompt.tokens,
            phases=phases,
            start=start,
            sampling=request.sampling.over(self._profile.sampling),
            max_tokens=max_tokens,
            choices=request.n,
            logprobs=request.logprobs,
            visible=self._drawer.visible(wanted),
            checkpoints=self._boundaries(prompt.tokens),
            salt=request.cache_salt,
            prediction=self._predicted(request, prompt.position),
            banned_words=request.banned_words,
            min_tokens=request.min_tokens,
            stop_tokens=frozenset(request.stop_tokens),
        )
        request = replace(request, messages=tuple(kept), warnings=tuple(warnings))
        form, untagged = self.protocol.format, self._untagged(wanted)
        choices = [ChoiceParser(n, form, wanted.offer.callable, untagged) for n in range(request.n)]
        return OutputParser(job, request, choices, lost, self._profile.sandbox, prompt.continues)

    def count(self, request: ChatRequest) -> int:
        """The prompt's tokens, even if they are too many. A hopeless one's are estimated."""
        wanted = self._wanted(request)
        try:
            return len(self._prompt(wanted, wanted.request.messages).tokens)
        except PromptTooLong as error:
            assert error.numbers
            return error.numbers[0]

    def next_turn_prefill(self, job_id: int, reply: OutputParser) -> Job:
        """A job that evaluates the conversation as the template will render it next time."""
        history = [replace(message, quoted="") for message in reply.request.messages]
        said = reply.as_message()
        if history[-1].role == "assistant" and not history[-1].content:
            history.pop()
        if reply.continues:
            begun = history.pop()
            said = replace(said, content=begun.content + said.content, name=begun.name)
        coming = (
            Message("tool", "", call_id=said.calls[0].id) if said.calls else Message("user", "")
        )
        paired = pair_results([*history, said, coming])
        later_results = max(0, len(said.calls) - 1)
        messages = tuple(paired[: len(paired) - later_results])
        return self._before_last_message(job_id, replace(reply.request, messages=messages))

    def prefix_prefill(self, job_id: int, request: ChatRequest) -> Job:
        """A job that evaluates all that comes before the text of the request's last message."""
        return self._before_last_message(job_id, _settled(request, None))

    def _before_last_message(self, job_id: int, request: ChatRequest) -> Job:
        tokens = self._prompter.before_last_message(request)
        if not tokens:
            raise BadRequest("the template puts nothing before the message")
        boundaries = self._boundaries(tokens)
        return Job(
            job_id, tokens, checkpoints=boundaries, salt=request.cache_salt, idle_priority=True
        )

    def _wanted(self, asked: ChatRequest) -> Constraints:
        request = _settled(asked, self._profile.tool_loop_limit)
        sandbox, param = self._profile.sandbox, "response_format"
        try:
            schema = sandbox(enforceable_schema, request.schema, param) if request.schema else None
            constraint = request.constraint
            if constraint:
                param = constraint.param
                constraint = sandbox(validate_constraint, constraint)
            param = "tools"
            return Constraints(request, allowed_tools(request, sandbox), schema, constraint)
        except SandboxLimitExceeded as error:
            raise BadRequest(f"`{param}` {error} to compile; simplify it", param) from None

    def _untagged(self, wanted: Constraints) -> UntaggedCallPolicy | None:
        """Models that think are recent enough to know their tags, so their JSON is always text."""
        expected = self.protocol.format.often_untagged and not self._thoughts.trained
        if expected and wanted.offer.callable and not wanted.constrained:
            return UntaggedCallPolicy(wanted.offer.parallel, self.protocol.speaks_after)
        return None

    def _predicted(self, request: ChatRequest, position: str) -> tuple[int, ...]:
        given = request.prediction[: 8 * self._profile.n_ctx]
        text = given or self._drawer.likely_start(request, position)
        return tuple(self._vocabulary.encode(text, continuing=True, parse_special=not given))

    def _prompt(self, wanted: Constraints, history: History) -> Prompt:
        if wanted.request.raw:
            return self._prompter.build_raw(wanted.request.raw)
        request = replace(wanted.request, messages=tuple(history))
        return self._prompter.build(request, wanted.may_continue)

    def _truncated(self, wanted: Constraints) -> History:
        request, n_ctx = wanted.request, self._profile.n_ctx
        reserved = n_ctx // 8 if request.max_tokens is None else request.max_tokens
        most = n_ctx - min(reserved, n_ctx // 4)

        def fits(history: History) -> bool:
            try:
                return len(self._prompt(wanted, history).tokens) <= most
            except PromptTooLong:
                return False

        return truncate(request.messages, fits, n_ctx)

    def _boundaries(self, tokens: list[int]) -> tuple[int, ...]:
        """The ends of the first message and the last two: where other prompts branch off."""
        ends = [at + 1 for at, token in enumerate(tokens[:-1]) if token in self._message_ends]
        return (*ends[:1], *ends[-2:])


def _settled(asked: ChatRequest, loop_limit: int | None) -> ChatRequest:
    request = resolve_tool_choice(asked, loop_limit)
    check_json_fields(request)
    return request
