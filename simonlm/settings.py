"""Every setting. A flag overrides a `SIMONLM_*` variable, which overrides a line in `.env`.

The current folder's `.env` overrides the one in the user's config folder.
"""

import hashlib
import io
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from dotenv.parser import parse_stream
from platformdirs import user_cache_path, user_config_path
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    Field,
    PrivateAttr,
    ValidationError,
)

from simonlm.clients import without_keys
from simonlm.errors import ConfigError
from simonlm.userfiles import (
    check_rpc_servers,
    check_url,
    did_you_mean,
    exists,
    expand_home,
    read_text,
)

log = logging.getLogger(__name__)

PREFIX = "SIMONLM_"
DOTENV = Path(".env")
# These variables also work without the SIMONLM_ prefix, because existing deployments use them.
BARE = (
    "MODEL_REPO",
    "MODEL_FILE",
    "API_MODEL_ID",
    "N_CTX",
    "N_THREADS",
    "N_GPU_LAYERS",
    "MAX_TOKENS",
    "PORT",
    "HF_TOKEN",
)
# Kubernetes and Docker's links set NAME_PORT=tcp://10.0.0.7:8000 for a service called NAME.
SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")


@dataclass(frozen=True)
class FolderFiles:
    """What to use of the current folder's `.env` and `models.toml`, which may be untrusted."""

    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The lines of `.env`."""
    models_file: bool = False
    """Whether `models.toml` is read."""


DotenvFiles = Mapping[Path, Mapping[str, str]]
"""The variables of each `.env` in use, the strongest file first."""


def _split(value: object) -> object:
    if not isinstance(value, str):
        return value
    items = value.removeprefix("[").removesuffix("]") if '"' in value else value
    return [item.strip("\"'") for item in items.replace(",", " ").split()]


Names = Annotated[tuple[str, ...], BeforeValidator(_split)]
RpcServers = Annotated[Names, AfterValidator(check_rpc_servers)]
UserPath = Annotated[Path, AfterValidator(expand_home)]
Url = Annotated[str, AfterValidator(check_url)]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)]


def _setting(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


class ServerSettings(BaseModel, title="Server"):
    host: str = _setting("127.0.0.1", "Address to listen on.")
    port: int = _setting(8000, "Port to listen on; 0 picks a free one.", ge=0, le=65535)
    ollama: bool = _setting(False, "Also listen on Ollama's port, in its place.")
    ollama_port: int = _setting(11434, "The port that `ollama` adds.", ge=1, le=65535)
    api_key: str | None = _setting(None, "Key that may do everything.", repr=False)
    client_keys: str | None = _setting(
        None, "Keys that may only ask: NAME:KEY with commas, or a file of those.", repr=False
    )
    allow_no_key: bool = _setting(False, "Listen beyond loopback without a key.")
    keyless_load: bool = _setting(False, "Let /metrics/load be read without a key.")
    allowed_origins: Names = _setting((), "Web origins that may call, with commas; * is any text.")
    allowed_hosts: Names = _setting((), "More Host names to accept on loopback; * is any text.")
    allow_local_apps: bool = _setting(
        True, "Accept localhost pages, desktop apps and Docker's host name."
    )
    role: str = _setting("server", "The role that `GET /` reports to a front server.")
    web_search: bool = _setting(True, "Let a request ask for a web search.")
    searxng_url: Url | None = _setting(None, "Search with this SearXNG, in place of ddgs.")
    fetch_urls: bool = _setting(False, "Fetch a request's images and files from public URLs.")
    log_json: bool = _setting(False, "Write the log as JSON lines.")
    log_level: LogLevel = _setting("info", "debug (with llama.cpp's log), info, warning or error.")


class ModelSettings(BaseModel, title="Models"):
    model: str | None = _setting(None, "The one model to serve, as MODEL in `simonlm serve`.")
    model_repo: str | None = _setting(None, "Hub repository of the one model to serve.")
    model_file: str | None = _setting(None, "The GGUF in model_repo, or without that a path.")
    api_model_id: str | None = _setting(None, "The name that clients see for the one model.")
    task: str | None = _setting(None, "The task that an Inference Endpoint runs.")
    models: UserPath | None = _setting(None, "Path of your own models.toml.")
    hf_token: str | None = _setting(None, "Hub token; by default your Hub login.", repr=False)
    cache_dir: UserPath = Field(
        default_factory=lambda: user_cache_path("simonlm"),
        description="Folder for converted models and the disk cache; by default the user's cache.",
    )
    unknown_model: Literal["error", "default"] = _setting(
        "error", "What a request for an unlisted model gets: error, or the default route."
    )
    pull_any_model: bool = _setting(False, "Let `/api/pull` fetch Hub models that aren't listed.")
    max_loaded: int | None = _setting(None, "Most models in memory; by default all that fit.", ge=1)
    max_memory_bytes: ByteSize | None = _setting(
        None, "Most RAM for models, such as 8GB; by default all that is free.", ge=1
    )
    idle_seconds: float = _setting(600, "An idle model unloads after this long; 0 is never.", ge=0)


class EngineSettings(BaseModel, title="Engine"):
    n_ctx: int | None = _setting(
        None, "Context length; by default the model's, up to 32,768, as memory allows.", ge=0
    )
    kv_tokens: int | None = _setting(
        None, "Most tokens in the KV cache; by default up to 2 x n_ctx, or 8 x on a GPU.", ge=256
    )
    n_threads: int | None = _setting(None, "CPU threads; by default the physical cores.", ge=0)
    n_gpu_layers: int | None = _setting(
        None, "Layers on the GPU: -1 for all, 0 for none; by default all that fit.", ge=-1
    )
    vram_margin_bytes: ByteSize | None = _setting(
        None, "VRAM to leave free on each GPU; by default a tenth, up to 1 GiB.", ge=0
    )
    require_gpu: bool = _setting(False, "Stop if no GPU is usable, unless n_gpu_layers is 0.")
    rpc: RpcServers = _setting((), "RPC servers for chat models, as HOST:PORT with commas.")
    parallel: int | None = _setting(
        None, "Sequences decoded in one step; by default 8 on a CPU and 32 on a GPU.", ge=1, le=128
    )
    prefix_caching: bool = _setting(True, "Prefix caching. Idle prefill also needs it.")
    disk_cache_bytes: ByteSize = _setting(
        4 * 10**9, "Size of the prefix cache on disk, such as 10GB; 0 is off.", ge=0
    )
    idle_prefill: bool = _setting(
        True, "While idle, prefill the next turn and `warm` prompts, and get ready for grammars."
    )
    speculative_turns: bool = _setting(
        True, "In a spoken conversation, transcribe, prefill and reply before the turn has ended."
    )
    speculative: bool = _setting(
        True, "Speculative decoding, with n-grams, lookahead and a model's `draft`."
    )
    mtp: bool = _setting(True, "With `speculative`, also draft with a model's own MTP head.")
    force_tokens: bool = _setting(
        True, "Draft the text that a grammar forces (jump-forward decoding)."
    )
    tune_kernels: bool = _setting(True, "On x86, use our CPU kernels instead of ggml's.")
    kernel_isa: Literal["avx512-vnni", "avx-vnni", "avx2"] | None = _setting(
        None, "Force our kernels to avx512-vnni, avx-vnni or avx2; by default the CPU's best."
    )
    backend_sampling: bool | None = _setting(
        None, "Select top-k candidates inside llama.cpp's graph; by default on a GPU."
    )
    steady_batches: bool | None = _setting(
        None, "Keep the shape of a crowd's batches steady; by default on a GPU."
    )
    buffer_tokens: bool = _setting(True, "Send the tokens of fast steps together, within 30 ms.")


class LimitSettings(BaseModel, title="Limits and timeouts"):
    max_tokens: int | None = _setting(None, "Default and cap for a reply's tokens.", ge=1)
    max_body_bytes: int = _setting(32 * 2**20, "Largest request body.", ge=1)
    max_json_depth: int = _setting(200, "Deepest nesting in a request body.", ge=4, le=400)
    max_json_values: int = _setting(2_000_000, "Most JSON values in a request body.", ge=100)
    max_messages: int = _setting(20_000, "Most messages or items in a conversation.", ge=1)
    max_choices: int = _setting(16, "Largest `n`.", ge=1)
    max_tools: int = _setting(512, "Most tools in a request.", ge=0)
    max_mcp_calls: int = _setting(20, "Most calls of MCP tools in a request.", ge=1)
    max_images: int = _setting(100, "Most images, PDFs and scanned pages in a conversation.", ge=1)
    max_image_pixels: int = _setting(2**26, "Most pixels in one image.", ge=1)
    max_pdf_pages: int = _setting(1000, "Most pages in one PDF.", ge=1)
    max_audio_bytes: int = _setting(2**30, "Largest upload to transcribe.", ge=1)
    max_audio_seconds: int = _setting(4 * 3600, "Most audio in a file or a conversation.", ge=1)
    max_schema_bytes: int = _setting(2**20, "Largest JSON schema or grammar.", ge=1)
    max_connections: int = _setting(2048, "Most open connections.", ge=1)
    max_realtime_sessions: int = _setting(32, "Most open sessions of `/v1/realtime`.", ge=0)
    max_waiting: int = _setting(64, "Most requests that wait for a model; more get 429.", ge=0)
    response_store_bytes: ByteSize = _setting(
        64 * 10**6, "Memory for the latest responses, which `previous_response_id` names.", ge=0
    )
    read_seconds: float = _setting(30, "Longest wait for more of a request.", gt=0)
    load_seconds: float = _setting(600, "Timeout of a model load or a stalled download.", gt=0)
    upstream_silence_seconds: float = _setting(
        120, "Longest wait for an upstream's next token; the first gets five times this.", gt=0
    )
    mcp_seconds: float = _setting(600, "A request this old starts no more MCP calls.", gt=0)
    heartbeat_seconds: float = _setting(10, "A stream this silent gets an empty chunk.", gt=0)
    drain_seconds: int | None = _setting(
        None, "Time to serve on, unready, after SIGTERM; by default 5 if /readyz is in use.", ge=0
    )
    grace_seconds: float = _setting(8, "Time that replies get to finish, after the drain.", ge=0)
    hang_seconds: float = _setting(120, "An engine that is silent this long is restarted.", gt=0)


TOPICS = (ServerSettings, ModelSettings, EngineSettings, LimitSettings)


class Settings(
    LimitSettings,
    EngineSettings,
    ModelSettings,
    ServerSettings,
    extra="forbid",
    validate_default=True,
):
    """`Settings(...)` takes its arguments alone. `load` also reads the environment and `.env`."""

    _folder: FolderFiles = PrivateAttr(FolderFiles(models_file=True))
    _dotenvs: DotenvFiles = PrivateAttr(default_factory=dict)

    @classmethod
    def load(cls, **flags: object) -> Self:
        """The settings of this process: `flags`, then the environment, then `.env`."""
        settings = cls.with_folder(FolderFiles(_read_dotenv(DOTENV), models_file=True), flags)
        settings.warn_of_unused()
        return settings

    @classmethod
    def with_folder(
        cls, folder: FolderFiles, flags: Mapping[str, object], bare: bool = True
    ) -> Self:
        """Like `load`, but uses `folder` in place of the current folder's files. Logs nothing.

        Without `bare`, the environment's `BARE` variables are taken to be another program's.
        """
        dotenvs = {DOTENV: folder.variables, user_dotenv(): _read_user_dotenv()}
        for path, variables in dotenvs.items():
            if unknown := _unknown(variables):
                key = unknown[0]
                raise ConfigError(f"{key} in {path} is not a setting; {_advice_on(key)}")
        environment = {key: v for key, v in _environment().items() if bare or key not in BARE}
        given = _given(flags, environment, dotenvs)
        try:
            settings = cls(**{name: value for name, (value, _) in given.items()})
        except ValidationError as error:
            first = error.errors()[0]
            value, origin = given[str(first["loc"][0])]
            reason = first["msg"].removeprefix("Value error, ")
            raise ConfigError(f"{origin} is {value!r}: {reason.lower()}") from None
        settings._folder, settings._dotenvs = folder, dotenvs
        return settings

    def __getstate__(self) -> dict[Any, Any]:
        """A pickle goes to a child process, which gets no key. Its disk cache needs only to tell
        one `api_key` from another.
        """
        digest = self.api_key and hashlib.sha256(self.api_key.encode()).hexdigest()
        copy = self.model_copy(update={"api_key": digest, "client_keys": None})
        copy._folder = replace(self._folder, variables=without_keys(self._folder.variables))
        copy._dotenvs = {path: without_keys(each) for path, each in self._dotenvs.items()}
        return BaseModel.__getstate__(copy)

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.client_keys)

    @property
    def reads_folder_models(self) -> bool:
        return self._folder.models_file

    @property
    def folder_names_models(self) -> bool:
        """Whether `models` is the file that the current folder's `.env` names."""
        named = self._folder.variables.get(f"{PREFIX}MODELS", "").strip()
        return bool(named) and expand_home(named) == self.models

    def variable(self, name: str) -> str:
        """Read a variable that is not a setting, such as an upstream's key."""
        for variables in (os.environ, *self._dotenvs.values()):
            if value := variables.get(name, "").strip():
                return value
        return ""

    def warn_of_unused(self) -> None:
        """Warn about misspelt variables, and about settings that another setting overrides."""
        for key in _unknown(_environment()):
            log.warning("%s is not a setting; %s", key, _advice_on(key))
        for path, variables in self._dotenvs.items():
            for key in variables:
                if key.lower() in Settings.model_fields and key not in BARE:
                    log.warning("%s in %s is not read; did you mean %s%s?", key, path, PREFIX, key)
        for name in ("model_repo", "model_file"):
            if self.model and getattr(self, name):
                log.warning("`%s` has no effect, since the model is given as %s", name, self.model)


def _given(
    flags: Mapping[str, object], environment: Mapping[str, str], dotenvs: DotenvFiles
) -> dict[str, tuple[Any, str]]:
    """The strongest value of each setting that was given, and where it was given."""
    given = {
        name: (value, "--" + name.replace("_", "-"))
        for name, value in flags.items()
        if value is not None
    }
    for where, all_variables in (("the environment", environment), *dotenvs.items()):
        variables = _setting_variables(all_variables)
        for name in Settings.model_fields:
            for key in (PREFIX + name.upper(), name.upper()):
                if key in variables:
                    given.setdefault(name, (variables[key], f"{key} in {where}"))
    return given


def _setting_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that can set a setting, stripped. A blank value counts as unset."""
    ours = (key for key in variables if key.startswith(PREFIX) or key in BARE)
    return {key: value for key in ours if (value := variables[key].strip())}


def _environment() -> dict[str, str]:
    """The environment, without the variables Kubernetes or Docker sets for a `simonlm*` service."""
    links = [
        key.removesuffix("_PORT")
        for key, value in os.environ.items()
        if key.startswith(PREFIX) and key.endswith("_PORT") and SERVICE_LINK.match(value)
    ]
    if not links:
        return dict(os.environ)
    platforms = re.compile(rf"({'|'.join(map(re.escape, links))})_(PORT|SERVICE|NAME|ENV)(_.+)?")
    return {key: value for key, value in os.environ.items() if not platforms.fullmatch(key)}


def user_dotenv() -> Path:
    return user_config_path("simonlm") / DOTENV


def _read_user_dotenv() -> dict[str, str]:
    """The file applies in every folder, so a relative path in it starts at the file's own."""
    variables = _read_dotenv(path := user_dotenv())
    for key, value in _setting_variables(variables).items():
        name = key.removeprefix(PREFIX).lower()
        may_be_path = name in ("model", "model_file", "client_keys") and exists(path.parent / value)
        if may_be_path or name in ("models", "cache_dir"):
            variables[key] = str(path.parent / expand_home(value))
    return variables


def _read_dotenv(path: Path) -> dict[str, str]:
    return parse_dotenv(read_text(path), path=path) if exists(path) and path.is_file() else {}


def parse_dotenv(text: str, skip_bad_lines: bool = False, path: Path = DOTENV) -> dict[str, str]:
    variables = {}
    for line in parse_stream(io.StringIO(text)):
        if (line.error or (line.key and line.value is None)) and not skip_bad_lines:
            # The line itself is not quoted, since it may hold a key.
            bad = line.original.string
            number = line.original.line + bad[: len(bad) - len(bad.lstrip())].count("\n")
            raise ConfigError(f"{path}, line {number}, can't be read; write it as NAME=value")
        if line.key:
            variables[line.key.upper()] = line.value or ""
    return variables


def _unknown(variables: Mapping[str, str]) -> list[str]:
    ours = (key for key in variables if key.startswith(PREFIX))
    return [key for key in ours if key.removeprefix(PREFIX).lower() not in Settings.model_fields]


def _advice_on(unknown_key: str) -> str:
    names = map(str.upper, Settings.model_fields)
    hint = did_you_mean(unknown_key.removeprefix(PREFIX), names, PREFIX + "{}")
    return hint or "`simonlm serve --help` lists the settings"
