"""Request fields that several dialects share."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from simonlm.errors import BadRequest
from simonlm.request import Sampling
from simonlm.wire import Wire, parse_json

Stop = Annotated[str, Field(max_length=1000)]
Stops = Annotated[
    list[Stop],
    Field(max_length=64),
    BeforeValidator(
        lambda s: [s] if isinstance(s, str) else s, json_schema_input_type=Stop | list[Stop]
    ),
]


class Extras(Wire):
    """Our own, which every dialect takes."""

    seed: int | None = None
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
    """Fields that would change the answer in ways that we don't offer, bar values that don't."""
    for name, value in (body.model_extra or {}).items():
        if name in harmless and value not in harmless[name]:
            raise BadRequest(f"`{name}` is not supported; leave it out", name)
