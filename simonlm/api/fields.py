"""Request fields that several dialects share."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from simonlm.errors import BadRequest
from simonlm.request import Effort, Json, Sampling
from simonlm.wire import Many, Wire, parse_json

RANDOM_SEEDS = (-1, 2**32 - 1)
"""vLLM and Ollama take -1 for no seed, and llama.cpp takes it signed or unsigned."""
MOST_BIASES = 2**18
BANNED = -100
VERBOSITY = {"low": "Keep your answers short.", "medium": "", "high": "Answer in full detail."}

Seed = Annotated[int | None, AfterValidator(lambda seed: None if seed in RANDOM_SEEDS else seed)]
Stop = Annotated[str, Field(max_length=1000)]
Stops = Annotated[
    Many[Stop],
    Field(max_length=64),
    BeforeValidator(
        lambda s: [s] if isinstance(s, str) else s, json_schema_input_type=Stop | list[Stop]
    ),
]
Bias = Annotated[float, Field(ge=-100, le=100)]


def _as_biases(given: Any) -> Any:
    """llama-server also takes a list of pairs, `false` for a ban, and text in place of an id."""
    if not isinstance(given, dict | list):
        return given
    if len(given) > MOST_BIASES:
        raise ValueError(f"it has over {MOST_BIASES:,} entries; send fewer")
    biases: dict[int | str, float] = {}
    for pair in given.items() if isinstance(given, dict) else given:
        try:
            token, bias = pair
            bias = BANNED if bias is False else float(bias)
            token = token if isinstance(token, str) and not token.isdecimal() else int(token)
        except (TypeError, ValueError, OverflowError):
            raise ValueError("give each token id a number") from None
        if not abs(bias) <= 100:
            raise ValueError("a bias goes from -100 to 100")
        if isinstance(token, str) and (bias != BANNED or len(token) > 200):
            raise ValueError("a word can only be banned, with false; get its ids from /tokenize")
        biases[token] = bias
    if sum(isinstance(token, str) for token in biases) > 1024:
        raise ValueError("it bans over 1,024 words; send fewer")
    return biases


Biases = Annotated[
    dict[int | str, float], BeforeValidator(_as_biases, json_schema_input_type=dict[int, Bias])
]


class Extras(Wire):
    """Our own, which every dialect takes."""

    seed: Seed = None
    cache_salt: str = ""
    web_search: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_those_in_metadata(cls, given: Any) -> Any:
        """A router drops the fields that it doesn't know, but passes strings in `metadata`."""
        metadata = given.get("metadata") if isinstance(given, dict) else None
        if not (isinstance(metadata, dict) and (packed := metadata.get("simonlm"))):
            return given
        try:
            return given | (parse_json(packed, 32) if isinstance(packed, str) else packed)
        except (ValueError, TypeError, RecursionError):
            raise BadRequest("`metadata.simonlm` must hold a JSON object", "metadata") from None


class SamplingFields(Wire):
    seed: Seed = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: Biases | None = None

    @property
    def sampling(self) -> Sampling:
        values = {name: getattr(self, name) for name in vars(Sampling())}
        biases = (self.logit_bias or {}).items()
        values["logit_bias"] = {t: bias for t, bias in biases if isinstance(t, int)} or None
        return Sampling(**values)

    @property
    def banned_words(self) -> tuple[str, ...]:
        return tuple(t for t in self.logit_bias or () if isinstance(t, str) and t.strip())


class OpenAISampling(Extras, SamplingFields):
    pass


def thinking_switch(
    switches: Iterable[bool | None], variables: Json, effort: Effort | None, budget: int | None
) -> bool | None:
    """Off if any of the request's fields says so, and None if none speaks of thinking."""
    in_template = variables.get("enable_thinking")
    if not isinstance(in_template, bool | None):
        name = "chat_template_kwargs.enable_thinking"
        raise BadRequest(f"`{name}` must be true or false, without quotes", name)
    said = [switch for switch in (*switches, in_template) if switch is not None]
    if effort:
        said.append(effort != "none")
    if budget is not None:
        said.append(budget > 0)
    return all(said) if said else None


def refuse_unsupported(body: BaseModel, harmless: Mapping[str, tuple[Any, ...]]) -> None:
    """Fields that would change the answer in ways that we don't offer, bar values that don't."""
    for name, value in (body.model_extra or {}).items():
        if name in harmless and value not in harmless[name]:
            raise BadRequest(f"`{name}` is not supported; leave it out", name)


def describe_error(error: ValidationError) -> tuple[str, str]:
    """The first problem in words, and the path of its field."""
    first = error.errors(include_input=False, include_url=False)[0]
    path = "".join(f"[{s}]" if isinstance(s, int) else f".{s:.200}" for s in first["loc"])[1:200]
    return f"`{path}`: {first['msg'].removeprefix('Value error, ')}", path
