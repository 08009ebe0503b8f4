"""One model's side of a conversation: a ChatRequest becomes a Job and the Reply that reads it."""

from dataclasses import dataclass

from simonlm.chat.phases import draw_phases, special_tokens
from simonlm.chat.prompt import Prompter
from simonlm.chat.reply import Reply
from simonlm.chat.template import CHATML, Template
from simonlm.chat.thinking import thoughts_of
from simonlm.engine.backend import Vocabulary
from simonlm.engine.job import Job
from simonlm.errors import BadRequest
from simonlm.request import ChatRequest, Sampling

NO_TEMPLATE = "has no chat template, so ChatML is used; replies may be poor"


@dataclass(frozen=True)
class Profile:
    """What is settled for a model before any request."""

    name: str
    n_ctx: int
    template: str | None
    sampling: Sampling


class Chat:
    def __init__(self, profile: Profile, vocabulary: Vocabulary) -> None:
        self._profile = profile
        self._vocabulary = vocabulary
        self.warnings = () if profile.template else (f"{profile.name} {NO_TEMPLATE}",)
        template = Template(profile.template or CHATML, vocabulary.bos, vocabulary.eos)
        self._thoughts = thoughts = thoughts_of(template.source)
        self._prompter = Prompter(profile.name, profile.n_ctx, template, vocabulary, thoughts)
        self._visible = special_tokens(thoughts.opener + thoughts.closer, vocabulary)

    def prepare(self, job_id: int, request: ChatRequest) -> Reply:
        """Safe to call from several threads."""
        self._check_bias(request.sampling)
        prompt = self._prompter.build(request)
        room = self._profile.n_ctx - len(prompt.tokens)
        job = Job(
            id=job_id,
            prompt=prompt.tokens,
            phases=draw_phases(request, self._thoughts, self._vocabulary),
            start=prompt.position,
            sampling=request.sampling.over(self._profile.sampling),
            max_tokens=min(request.max_tokens or room, room),
            choices=request.n,
            logprobs=request.logprobs,
            visible=self._visible,
            checkpoints=self._boundaries(prompt.tokens),
            salt=request.cache_salt,
        )
        return Reply(job, (*self.warnings, *request.warnings))

    def _check_bias(self, sampling: Sampling) -> None:
        for token in sampling.logit_bias or ():
            if not 0 <= token < self._vocabulary.size:
                raise BadRequest(
                    f"logit_bias names token {token}, but those of {self._profile.name} go from "
                    f"0 to {self._vocabulary.size - 1}; use this model's ids",
                    "logit_bias",
                )

    def _boundaries(self, tokens: list[int]) -> tuple[int, ...]:
        """The ends of the first message and the last two: where other prompts branch off."""
        ends = [at + 1 for at, token in enumerate(tokens[:-1]) if token in self._vocabulary.ends]
        return (*ends[:1], *ends[-2:])
