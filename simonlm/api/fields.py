"""Request fields that several dialects share."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from simonlm.errors import BadRequest
from simonlm.request import Sampling
from simonlm.wire import Wire

Stop = Annotated[str, Field(max_length=1000)]
Stops = Annotated[
    list[Stop],
    Field(max_length=64),
    BeforeValidator(lambda s: [s] if isinstance(s, str) else s, json_schema_input_type=Stop | list[Stop]),
]


class Extras(Wire):
    """Our own, which every dialect takes."""

    seed: int | None = None
    cache_salt: str = ""
    web_search: bool | None = None


class OpenAISampling(Extras):
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None

    @property
    def sampling(self) -> Sampling:
        return Sampling(**{name: getattr(self, name) for name in vars(Sampling())})


def refuse_unsupported(body: BaseModel, harmless: Mapping[str, tuple[Any, ...]]) -> None:
    """Fields that would change the answer in ways that we don't offer, bar the values that don't."""
    for name, value in (body.model_extra or {}).items():
        if name in harmless and value not in harmless[name]:
            raise BadRequest(f"`{name}` is not supported; leave it out", name)
