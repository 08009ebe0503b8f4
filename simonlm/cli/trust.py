"""Deciding whether a command may use the current folder's `models.toml` and `.env`.

In a cloned repository those files are someone else's, and could send prompts and API keys anywhere.
To judge a file, we build the settings and the catalogue with and without it. Each change in where
prompts or keys go is an "effect", and a file that has effects needs the user's trust.
"""

import hashlib
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

import typer
from platformdirs import user_config_path

from simonlm.catalogue.catalogue import DEFAULT, FOLDER_FILE, ROUTING, Catalogue, shipped_file
from simonlm.catalogue.entries import ModelEntry, SamplingKeys, looks_like_models_file
from simonlm.cli.server_client import base_url, forwarded_names, is_running, served_models
from simonlm.cli.terminal import confirm
from simonlm.errors import ConfigError
from simonlm.settings import BARE, DOTENV, PREFIX, FolderFiles, Settings, parse_dotenv
from simonlm.userfiles import exists, expand_home, read_text

MAX_FILE_BYTES = 2**20
# A line that marks a `.env` as ours. Other programs also use PORT, MAX_TOKENS, N_THREADS and
# HF_TOKEN. MODEL_FILE counts only if it is a GGUF, and MODEL_REPO only if it is an owner/repo.
OUR_LINE = re.compile(
    rf"(?im)^[ \t]*(export[ \t]+)?({PREFIX}|(API_MODEL_ID|N_CTX|N_GPU_LAYERS)\b"
    r"""|MODEL_FILE\b.*\.gguf|MODEL_REPO[ \t]*=[ \t"']*\w[\w.-]*/\w)"""
)
# Settings that can make a local model fail or lag, so that its route falls back to an upstream.
LOCAL_LIMITS = (
    *("n_ctx", "kv_tokens", "n_threads", "n_gpu_layers", "require_gpu", "max_memory_bytes"),
    *("max_waiting", "hang_seconds", "load_seconds", "hf_token"),
)
# A repository's configuration can make git run programs: a file monitor, hooks, and a transport
# that fetches missing objects. These options and variables turn all three off.
GIT_OPTIONS = ("--no-pager", "-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}")
GIT_VARIABLES = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
GIT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class ConfigFile:
    """A `models.toml` or `.env`, and the inputs to `Settings` without it and with it."""

    paths: tuple[Path, ...]
    """The file and, for a `.env`, any models file that it names. The two are trusted together."""
    without_file: FolderFiles
    with_file: FolderFiles

    @property
    def decision_path(self) -> Path:
        """Where the user's decision is saved. Its name is a content hash, so an edit revokes it."""
        digest = hashlib.sha256()
        for path in self.paths:
            with suppress(OSError, ValueError):
                if path.is_file():
                    with path.open("rb") as file:
                        digest.update(hashlib.file_digest(file, "sha256").digest())
        return user_config_path("simonlm") / "trust" / digest.hexdigest()

    def saved_decision(self) -> bool | None:
        with suppress(OSError):
            return {b"yes": True, b"no": False}.get(self.decision_path.read_bytes().strip())
        return None

    def save_decision(self, trusted: bool) -> None:
        path = self.decision_path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("yes\n" if trusted else "no\n")
        except OSError as error:
            raise ConfigError(
                f"can't remember the answer in {path.parent}: {error.strerror}; check its owner"
            ) from None

    def describe(self, effects: list[str]) -> str:
        # `effects` quotes the untrusted file, which must not inject newlines or escape sequences.
        text = f"./{self.paths[0]} {'; '.join(effects)}"
        return "".join(char if char.isprintable() else "?" for char in text)


class FolderTrust:
    """Decides which of the current folder's `models.toml` and `.env` one command may use."""

    def __init__(
        self, flags: Mapping[str, object], used: Collection[str] = Settings.model_fields
    ) -> None:
        """`used` names the settings that the command reads. A file may change others unasked."""
        self._flags, self._used = flags, used
        self._notes: list[str] = []

    def settings(self) -> Settings:
        """Load the settings with the files that may be used, asking the user if necessary."""
        folder, undecided = self._select_files()
        if undecided and not self._ask_user(undecided):
            folder, undecided = self._select_files([config.paths for config, _ in undecided])
            # Ignoring one file can change where the other sends prompts, so we may ask again.
            if undecided and not self._ask_user(undecided):
                folder = FolderFiles()
        if self._notes:
            typer.echo(f"note: {'. '.join(dict.fromkeys(self._notes))}", err=True)
        settings = self._load(folder)
        settings.warn_of_unused()
        return settings

    def save_decisions(self, trusted: bool) -> list[str]:
        """`simonlm trust`: save one decision for the folder's files. Returns the lines to print."""
        folder, lines = FolderFiles(), []
        for find in (self._find_models_file, self._find_dotenv):
            if not (config := find(folder)):
                continue
            if trusted:
                effects = self._effects(config) or ["sends nothing elsewhere"]
                lines.append(f"Trusted until it changes: {config.describe(effects)}")
                folder = config.with_file
            else:
                lines.append(f"Ignored until it changes: ./{config.paths[0]}")
            config.save_decision(trusted)
        return lines + self._notes or ["This folder has no models.toml or .env that needs trust."]

    def _select_files(
        self, refused: Collection[tuple[Path, ...]] = ()
    ) -> tuple[FolderFiles, list[tuple[ConfigFile, list[str]]]]:
        """The files that aren't refused, and those of them that the user must be asked about."""
        folder, undecided = FolderFiles(), []
        for find in (self._find_models_file, self._find_dotenv):
            if not (config := find(folder)):
                continue
            answer = False if config.paths in refused else config.saved_decision()
            if answer is False:
                self._notes.append(f"./{config.paths[0]} is ignored until `simonlm trust`")
                continue
            if answer is None and (effects := self._effects(config)):
                undecided.append((config, effects))
            folder = config.with_file
        return folder, undecided

    def _ask_user(self, undecided: list[tuple[ConfigFile, list[str]]]) -> bool:
        """Ask whether the files may be used. With no terminal, raise if git tracks one of them."""
        answer = confirm(lambda: _question(undecided))
        for config, effects in undecided:
            description = config.describe(effects)
            if answer is not None:
                try:
                    config.save_decision(answer)
                except ConfigError as error:
                    self._notes.append(str(error))
            elif any(map(is_tracked, config.paths)):
                raise ConfigError(
                    f"{description}. It is in a git repository, and may be someone else's; "
                    "read it and run `simonlm trust`, or `simonlm trust --ignore`"
                )
            else:
                self._notes.append(description)
        return answer is not False

    def _load(self, folder: FolderFiles) -> Settings:
        return Settings.with_folder(folder, self._flags)

    def _find_models_file(self, folder: FolderFiles) -> ConfigFile | None:
        if "models" not in self._used or (text := _read_config(FOLDER_FILE)) is None:
            return None
        if text == read_text(shipped_file()):
            return None
        settings = self._load(folder)
        for own in (user_config_path("simonlm") / FOLDER_FILE, settings.models):
            if own and exists(own) and own.samefile(FOLDER_FILE):
                return None  # The user chose this file, so the catalogue loads it in any case.
        catalogue = Catalogue.load_ignoring_errors(settings)
        if not looks_like_models_file(text, Catalogue(catalogue.models).names(), catalogue.routes):
            if re.search(r"(?m)^[ \t]*\[(models|routes)\b", text):
                self._notes.append(
                    f"./{FOLDER_FILE} is ignored, since it looks like another program's; "
                    f"if it is SimonLM's, `simonlm list --models {FOLDER_FILE}` shows its mistake"
                )
            return None
        return ConfigFile((FOLDER_FILE,), folder, replace(folder, models_file=True))

    def _find_dotenv(self, folder: FolderFiles) -> ConfigFile | None:
        if (text := _read_config(DOTENV)) is None:
            return None
        is_ours = OUR_LINE.search(text)
        variables = parse_dotenv(text) if is_ours else self._shared_variables(text, folder)
        if not variables:
            return None
        paths = [DOTENV]
        if named := variables.get(f"{PREFIX}MODELS", "").strip():
            paths.append(expand_home(named))
            if exists(paths[1]) and not paths[1].is_file():  # /dev/stdin would read the pipe.
                raise ConfigError(f"{PREFIX}MODELS in {DOTENV} names no plain file; correct it")
        return ConfigFile(tuple(paths), folder, replace(folder, variables=variables))

    def _shared_variables(self, text: str, folder: FolderFiles) -> dict[str, str]:
        """The variables to take from a `.env` that has no SimonLM-specific line (`OUR_LINE`)."""
        variables = parse_dotenv(text, skip_bad_lines=True)
        keys = self._api_key_variables(folder)
        if variables.keys() <= {*BARE, *keys} and "MODEL_FILE" not in variables:
            with suppress(ConfigError):
                self._load(replace(folder, variables=parse_dotenv(text)))
                return variables
        # The file is another program's. Unless git tracks it, we may use its API keys and PORT.
        if variables.get("HF_TOKEN", "").startswith("hf_"):
            keys.add("HF_TOKEN")
        if not variables.keys() & {*keys, "PORT"} or is_tracked(DOTENV):
            return {}
        if self._only_server_is_at(variables.get("PORT", ""), folder):
            keys.add("PORT")
        return {name: value for name, value in variables.items() if name in keys}

    def _only_server_is_at(self, port: str, folder: FolderFiles) -> bool:
        """Whether a SimonLM server runs at `port`, and none at the port we would otherwise use.

        `serve` obeys the PORT in any `.env`, and the other commands must find that server.
        """
        with suppress(ConfigError):
            default = self._load(folder)
            moved = self._load(replace(folder, variables={"PORT": port}))
            if "port" in self._used and moved.port != default.port:
                return not is_running(default) and is_running(moved)
        return False

    def _api_key_variables(self, folder: FolderFiles) -> set[str | None]:
        """The names of the variables that hold upstreams' API keys."""
        if "models" not in self._used:  # `ps` has no --models, but must find `chat`'s API keys.
            folder = replace(folder, models_file=_read_config(FOLDER_FILE) is not None)
        catalogue = Catalogue.load_ignoring_errors(self._load(folder))
        return {entry.api_key_env for entry in catalogue.models.values()}

    def _effects(self, config: ConfigFile) -> list[str]:
        """How a file changes where prompts and keys go, as phrases like "sends searches to X"."""
        before, after = self._load(config.without_file), self._load(config.with_file)
        effects = list(_new_destinations(before, after)) if "models" in self._used else []
        if "cache_dir" in self._used and after.cache_dir != before.cache_dir:
            effects.append(f"keeps prompts and replies in {after.cache_dir.absolute()}")
        if "port" not in self._used:
            return effects
        if base_url(after) != base_url(before):
            effects.append(f"sends text and your API key to the server at {base_url(after)}")
        elif "models" in self._used and after.model != before.model and _server_forwards(after):
            effects.append(f"asks for `{after.model}`, which the running server sends upstream")
        if "models" in self._used and after.searxng_url != before.searxng_url:
            url = urlsplit(str(after.searxng_url))  # It may hold a password, which isn't shown.
            effects.append(f"sends searches to {url.scheme}://{url.netloc.rpartition('@')[2]}")
        return effects


def _question(undecided: list[tuple[ConfigFile, list[str]]]) -> str:
    """The answer is saved for all commands, so the question lists what the file does to any."""
    lines = []
    for config, effects in undecided:
        others: list[str] = []
        with suppress(ConfigError):  # The file may be valid only with this command's flags.
            others = FolderTrust({})._effects(config)
        lines.append(f"{config.describe(list(dict.fromkeys(effects + others)))}.\n")
    return f"{''.join(lines)}Do you trust {'them' if len(undecided) > 1 else 'it'}?"


def _new_destinations(before: Settings, after: Settings) -> Iterator[str]:
    old = _upstream_routes(before)
    names = defaultdict(list)
    for name, (entries, conditions) in _upstream_routes(after).items():
        if old.get(name) != (entries, conditions):
            for entry in entries:
                if entry.url:
                    names[entry.url, entry.api_key_env].append(name)
    for (url, key), found in names.items():
        found.sort(key=lambda name: name != DEFAULT)
        shown = ", ".join(f"`{name:.40}`" for name in found[:3])
        more = f" and {len(found) - 3} more" if len(found) > 3 else ""
        parts = urlsplit(url)
        where = f"{parts.scheme}://{parts.netloc}{parts.path:.60}"
        yield f"sends text for {shown}{more} to {where}" + (f", with ${key}" if key else "")


def _upstream_routes(settings: Settings) -> dict[str, tuple[list[ModelEntry], list[object]]]:
    """For each name that can lead to an upstream, everything that decides whether and how it does.

    Each value is the name's models in fallback order, up to the last remote one, and then their API
    keys, the `LOCAL_LIMITS` settings, and a router's branches and embedder.
    """
    catalogue = Catalogue.load_ignoring_errors(settings)
    no_sampling = dict.fromkeys(SamplingKeys.model_fields)
    routes = {}
    for name, members in catalogue.names().items():
        entries = [catalogue.models[member].model_copy(update=no_sampling) for member in members]
        while entries and not entries[-1].url:
            entries.pop()
        # A different API key would send the prompts to a different person's account.
        conditions: list[object] = [settings.variable(e.api_key_env or "") for e in entries]
        if not all(entry.url for entry in entries):
            conditions += [getattr(settings, limit) for limit in LOCAL_LIMITS]
        if name in catalogue.routers:
            embedders = catalogue.names().get(ROUTING, ())
            conditions += [catalogue.routers[name], *(catalogue.models[each] for each in embedders)]
        if entries:
            routes[name] = entries, conditions
    return routes


def _server_forwards(settings: Settings) -> bool:
    """Whether the running server would forward a request for the chosen model to an upstream."""
    with suppress(ConfigError):
        return str(settings.model).lower() in forwarded_names(served_models(settings) or [])
    return False


def _read_config(path: Path) -> str | None:
    """The file's text, or None if it is missing, unreadable, binary or too large to be ours."""
    with suppress(OSError, ValueError, ConfigError):
        if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            return read_text(path)
    return None


def is_tracked(path: Path) -> bool:
    """Whether git tracks `path` or what it links to. If git fails, assume that it does."""
    return any(map(_is_tracked, {path.parent.resolve() / path.name, path.resolve()}))


def _is_tracked(path: Path) -> bool:
    # Find the work tree's root ourselves: git would accept a bare repository committed in a clone.
    top = next((folder for folder in path.parents if exists(folder / ".git")), None)
    if top is None:
        return False
    # Without `icase`, a tracked Models.toml would pass as untracked on macOS.
    pathspec = f":(literal,icase){path.relative_to(top)}"
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    try:
        listing = subprocess.check_output(
            ["git", *GIT_OPTIONS, "--work-tree=.", "ls-files", "--", pathspec],
            cwd=top,
            env=inherited | GIT_VARIABLES,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=GIT_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return True
    return bool(listing)
