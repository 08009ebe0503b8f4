"""The format of `models.toml`."""

import json
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from simonlm.engine.sizing import KvType
from simonlm.errors import ConfigError
from simonlm.request import Effort, Json, Sampling
from simonlm.settings import Settings, Url
from simonlm.userfiles import nearest, read_text

INPUTS = "{inputs}"
Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class _Table(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    pass


class SamplingKeys(_Table, frozen=True):
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)

    @property
    def sampling(self) -> Sampling:
        return Sampling(**{key: getattr(self, key) for key in SamplingKeys.model_fields})


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


class ModelEntry(SamplingKeys, frozen=True):
    repo: str | None = None
    file: str | None = None
    quant: str | None = None
    path: Path | None = None
    convert_from: str | None = None
    url: Url | None = None
    model: str | None = None
    api_key_env: str | None = Field(None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    first_token_seconds: float | None = Field(None, gt=0)
    aliases: Names = ()
    n_ctx: int | None = Field(None, ge=1)
    n_gpu_layers: int | None = Field(None, ge=-1)
    kv_type: Annotated[KvType, BeforeValidator(_lower)] = "f16"
    template: Path | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_tokens_cap: int | None = Field(None, ge=1)
    temperature_cap: float | None = Field(None, ge=0)
    think: bool | None = None
    reasoning_effort: Effort | None = None
    thinking_budget: int | None = Field(None, ge=1)
    warm: Names = ()
    overflow: Literal["error", "trim"] = "error"
    tool_loop_limit: int | None = Field(None, ge=1)

    def n_ctx_under(self, settings: Settings) -> int | None:
        return settings.n_ctx or self.n_ctx

    def gpu_layers_under(self, settings: Settings) -> int | None:
        return self.n_gpu_layers if settings.n_gpu_layers is None else settings.n_gpu_layers

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.url and (self.path or self.repo):
            raise ValueError("a model with a `url` runs elsewhere; remove `path` and `repo`")
        if self.url and "@" in urlsplit(self.url).netloc:
            raise ValueError("`url` holds a password; put the key in the variable `api_key_env`")
        if self.path and (self.repo or self.file):
            raise ValueError("give `path` or `repo`, not both")
        if self.file and not self.repo:
            raise ValueError("`file` needs a `repo`; for a file on this machine use `path`")
        return self


def _as_schema(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


class TaskEntry(SamplingKeys, frozen=True):
    model: str | None = None
    system: str = ""
    prompt: str = INPUTS
    json_schema: Annotated[Json | None, BeforeValidator(_as_schema)] = Field(None, alias="schema")
    max_tokens: int | None = Field(None, ge=1)
    think: bool = False

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        if INPUTS not in self.prompt:
            raise ValueError(f"`prompt` must hold {INPUTS}, where the request's inputs go")
        try:
            json.dumps(self.json_schema)
        except TypeError:
            raise ValueError("`schema` holds a date or a time; put it in quotes") from None
        return self


class ModelsFile(_Table, frozen=True):
    models: dict[str, ModelEntry] = {}
    routes: dict[str, Annotated[Names, Field(min_length=1)]] = {}
    tasks: dict[str, TaskEntry] = {}


_TABLES: dict[str, type[BaseModel]] = {"models": ModelEntry, "tasks": TaskEntry}


def read_models_file(path: Path) -> ModelsFile:
    text = read_text(path)
    try:
        parsed = ModelsFile.model_validate(_parse(text))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}; {_syntax_hint(text)}") from None
    except ValidationError as error:
        raise ConfigError(f"{path}: {_explain(error.errors()[0])}") from None
    for name, entry in parsed.models.items():
        own = {key: value for key, value in entry if isinstance(value, Path)}
        absolute = {key: path.absolute().parent / value.expanduser() for key, value in own.items()}
        parsed.models[name] = entry.model_copy(update=absolute)
    return parsed


def _parse(text: str) -> dict[str, Any]:
    # In a pasted Windows path, `\n` and `\U` are not meant as escapes.
    windows_path = r"""(?m)^(\s*(?:path|template)\s*=\s*)"([^"'\n\\]*(?:\\[^"'\n\\]+)+)\""""
    return tomllib.loads(re.sub(windows_path, r"\1'\2'", text))


def _syntax_hint(text: str) -> str:
    if re.search("[“”‘’\u00a0]", text):
        return "replace curly quotes and non-breaking spaces with plain ones"
    return "correct that line, and put text in quotes"


def _explain(error: ErrorDetails) -> str:
    *table, key = map(str, error["loc"])
    where = f" in [{'.'.join(table)}]" if table else ""
    if key == "api_key_env":
        return f"`{key}`{where} takes the name of a variable, such as CLOUD_KEY, and not the key"
    if error["type"] != "extra_forbidden":
        return f"`{key}`{where}: {error['msg'].removeprefix('Value error, ')}"
    if len(table) == 2 and isinstance(error["input"], dict):
        return f'a name with a dot needs quotes: write [{table[0]}."{table[1]}.{key}"]'
    fields = (_TABLES[table[0]] if table else ModelsFile).model_fields
    valid = [field.alias or name for name, field in fields.items()]
    return f"unknown key `{key}`{where}; did you mean `{nearest(key, valid)}`?"
