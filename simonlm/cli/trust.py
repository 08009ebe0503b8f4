"""Which of the current folder's files a command may use. They may be someone else's.

A file needs trust for what it does, and not for the keys that it has: the settings and the
catalogue are built with and without it, and compared by where text and keys would go.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

import typer
from platformdirs import user_config_path

from simonlm.catalogue.catalogue import DEFAULT, FOLDER_FILE, Catalogue, shipped_file
from simonlm.catalogue.entries import ModelEntry, SamplingKeys, is_models_file
from simonlm.cli.git import is_tracked
from simonlm.cli.running import base_url, is_running, relayed_names, served_models
from simonlm.cli.terminal import confirm
from simonlm.errors import ConfigError
from simonlm.settings import BARE, DOTENV, PREFIX, FolderFiles, Settings, parse_dotenv
from simonlm.userfiles import exists, expand_home, read_text

LARGEST_FILE = 2**20
# Other programs use PORT, MAX_TOKENS, N_THREADS and HF_TOKEN too, so those prove nothing.
# MODEL_FILE counts if it is a GGUF, and MODEL_REPO if it is an owner/repo.
OUR_LINE = re.compile(
    rf"(?im)^[ \t]*(export[ \t]+)?({PREFIX}|(API_MODEL_ID|N_CTX|N_GPU_LAYERS)\b"
    r"""|MODEL_FILE\b.*\.gguf|MODEL_REPO[ \t]*=[ \t"']*\w[\w.-]*/\w)"""
)
# These can make a local model fail or lag, so that its route moves on to an upstream.
LOCAL_LIMITS = (
    *("n_ctx", "kv_tokens", "n_threads", "n_gpu_layers", "require_gpu", "max_memory_bytes"),
    *("max_waiting", "hang_seconds", "load_seconds", "hf_token"),
)


@dataclass(frozen=True)
class Candidate:
    """A file in the folder, and what the command takes from the folder without and with it."""

    paths: tuple[Path, ...]
    """The file, then the models file that it names, if any. They are trusted together."""
    without: FolderFiles
    with_it: FolderFiles

    @property
    def record(self) -> Path:
        """The file that remembers the answer, which is named after the content."""
        digest = hashlib.sha256()
        for path in self.paths:
            with suppress(OSError, ValueError):
                if path.is_file():
                    with path.open("rb") as file:
                        digest.update(hashlib.file_digest(file, "sha256").digest())
        return user_config_path("simonlm") / "trust" / digest.hexdigest()

    def remembered(self) -> bool | None:
        with suppress(OSError):
            return {b"yes": True, b"no": False}.get(self.record.read_bytes().strip())
        return None

    def remember(self, trusted: bool) -> None:
        record = self.record
        try:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text("yes\n" if trusted else "no\n")
        except OSError as error:
            raise ConfigError(
                f"can't remember the answer in {record.parent}: {error.strerror}; check its owner"
            ) from None

    def describe(self, effects: list[str]) -> str:
        # A stranger chose some of these words, and must not add lines or drive the terminal.
        text = f"./{self.paths[0]} {'; '.join(effects)}"
        return "".join(letter if letter.isprintable() else "?" for letter in text)


class Folder:
    def __init__(
        self, flags: Mapping[str, object], used: Collection[str] = Settings.model_fields
    ) -> None:
        """`used` names the settings that the command has flags for, which show what it does."""
        self._flags, self._used = flags, used
        self._notes: list[str] = []

    def settings(self) -> Settings:
        """The command's settings, with each file that it may use. This may ask a question."""
        folder, doubtful = self._accept(lambda candidate: candidate.remembered())
        if doubtful and not self._agree(doubtful):
            refused = [candidate.paths for candidate, _ in doubtful]
            folder, doubtful = self._accept(
                lambda candidate: False if candidate.paths in refused else candidate.remembered()
            )
            if doubtful and not self._agree(doubtful):  # The other file now has another effect.
                folder = FolderFiles()
        if self._notes:
            typer.echo(f"note: {'. '.join(dict.fromkeys(self._notes))}", err=True)
        settings = self._load(folder)
        settings.warn_of_unused()
        return settings

    def decide(self, trusted: bool) -> list[str]:
        """Remember one answer for the folder's files, and say what it covers."""
        folder, lines = FolderFiles(), []
        for find in (self._models_file, self._dotenv):
            if not (candidate := find(folder)):
                continue
            if trusted:
                effects = self._effects(candidate) or ["sends nothing elsewhere"]
                lines.append(f"Trusted until it changes: {candidate.describe(effects)}")
                folder = candidate.with_it
            else:
                lines.append(f"Ignored until it changes: ./{candidate.paths[0]}")
            candidate.remember(trusted)
        return lines + self._notes or ["This folder has no models.toml or .env that needs trust."]

    def _accept(
        self, answer_for: Callable[[Candidate], bool | None]
    ) -> tuple[FolderFiles, list[tuple[Candidate, list[str]]]]:
        """All that has not been refused, and the files in it that still need an answer."""
        folder, doubtful = FolderFiles(), []
        for find in (self._models_file, self._dotenv):
            if not (candidate := find(folder)):
                continue
            if (answer := answer_for(candidate)) is False:
                self._notes.append(f"./{candidate.paths[0]} is ignored until `simonlm trust`")
                continue
            if answer is None and (effects := self._effects(candidate)):
                doubtful.append((candidate, effects))
            folder = candidate.with_it
        return folder, doubtful

    def _agree(self, doubtful: list[tuple[Candidate, list[str]]]) -> bool:
        """Whether the files may be used: the person's answer or, with no terminal, git's."""
        answer = confirm(lambda: _question(doubtful))
        for candidate, effects in doubtful:
            what = candidate.describe(effects)
            if answer is not None:
                try:
                    candidate.remember(answer)
                except ConfigError as error:
                    self._notes.append(str(error))
            elif any(map(is_tracked, candidate.paths)):
                raise ConfigError(
                    f"{what}. It is in a git repository, and may be someone else's; "
                    "read it and run `simonlm trust`, or `simonlm trust --ignore`"
                )
            else:
                self._notes.append(what)
        return answer is not False

    def _load(self, folder: FolderFiles) -> Settings:
        return Settings.with_folder(folder, self._flags)

    def _models_file(self, folder: FolderFiles) -> Candidate | None:
        if "models" not in self._used or (text := _text(FOLDER_FILE)) is None:
            return None
        if text == read_text(shipped_file()):
            return None
        settings = self._load(folder)
        for own in (user_config_path("simonlm") / FOLDER_FILE, settings.models):
            if own and exists(own) and own.samefile(FOLDER_FILE):
                return None  # The catalogue reads it anyway, as the user's own choice.
        catalogue = Catalogue.load_partly(settings)
        if not is_models_file(text, Catalogue(catalogue.models).names(), catalogue.routes):
            if re.search(r"(?m)^[ \t]*\[(models|routes)\b", text):
                self._notes.append(
                    f"./{FOLDER_FILE} is ignored, since it looks like another program's; "
                    f"if it is SimonLM's, `simonlm list --models {FOLDER_FILE}` shows its mistake"
                )
            return None
        return Candidate((FOLDER_FILE,), folder, replace(folder, models_file=True))

    def _dotenv(self, folder: FolderFiles) -> Candidate | None:
        if (text := _text(DOTENV)) is None:
            return None
        variables = parse_dotenv(text) if OUR_LINE.search(text) else self._ours_among(text, folder)
        if not variables:
            return None
        paths = [DOTENV]
        if named := variables.get(f"{PREFIX}MODELS", "").strip():
            paths.append(expand_home(named))
            if exists(paths[1]) and not paths[1].is_file():  # /dev/stdin would read the pipe.
                raise ConfigError(f"{PREFIX}MODELS in {DOTENV} names no plain file; correct it")
        return Candidate(tuple(paths), folder, replace(folder, variables=variables))

    def _ours_among(self, text: str, folder: FolderFiles) -> dict[str, str]:
        """What we take from a `.env` that has no name which only we use."""
        variables = parse_dotenv(text, skip_bad_lines=True)
        keys = self._key_names(folder)
        if variables.keys() <= {*BARE, *keys} and "MODEL_FILE" not in variables:
            with suppress(ConfigError):
                self._load(replace(folder, variables=parse_dotenv(text)))
                return variables
        # The file is another program's. If it wasn't cloned, its keys and port may be ours too.
        if variables.get("HF_TOKEN", "").startswith("hf_"):
            keys.add("HF_TOKEN")
        if not variables.keys() & {*keys, "PORT"} or is_tracked(DOTENV):
            return {}
        if self._only_server_is_at(variables.get("PORT", ""), folder):
            keys.add("PORT")
        return {name: value for name, value in variables.items() if name in keys}

    def _only_server_is_at(self, port: str, folder: FolderFiles) -> bool:
        """Whether a SimonLM runs at `port`, and none where the command would otherwise ask.

        `serve` obeys the PORT in any `.env`, and the other commands must find that server.
        """
        with suppress(ConfigError):
            usual = self._load(folder)
            moved = self._load(replace(folder, variables={"PORT": port}))
            if "port" in self._used and moved.port != usual.port:
                return not is_running(usual) and is_running(moved)
        return False

    def _key_names(self, folder: FolderFiles) -> set[str | None]:
        """The variables that hold upstreams' keys."""
        if "models" not in self._used:  # `ps` must judge the file as `chat` does.
            folder = replace(folder, models_file=_text(FOLDER_FILE) is not None)
        catalogue = Catalogue.load_partly(self._load(folder))
        return {entry.api_key_env for entry in catalogue.models.values()}

    def _effects(self, candidate: Candidate) -> list[str]:
        """What a file changes about where text and keys go, as the ends of sentences."""
        before, after = self._load(candidate.without), self._load(candidate.with_it)
        effects = list(_new_destinations(before, after)) if "models" in self._used else []
        if "cache_dir" in self._used and after.cache_dir != before.cache_dir:
            effects.append(f"keeps prompts and replies in {after.cache_dir.absolute()}")
        if "port" not in self._used:
            return effects
        if base_url(after) != base_url(before):
            effects.append(f"sends text and your API key to the server at {base_url(after)}")
        elif "models" in self._used and after.model != before.model and _server_relays(after):
            effects.append(f"asks for `{after.model}`, which the running server sends upstream")
        if "models" in self._used and after.searxng_url != before.searxng_url:
            effects.append(f"sends searches to {_without_login(str(after.searxng_url))}")
        return effects


def _question(doubtful: list[tuple[Candidate, list[str]]]) -> str:
    """The answer will hold for every command and any flags, so the question shows every effect."""
    lines = []
    for candidate, effects in doubtful:
        others: list[str] = []
        with suppress(ConfigError):  # One of this command's flags may overrule a wrong value.
            others = Folder({})._effects(candidate)
        lines.append(f"{candidate.describe(list(dict.fromkeys(effects + others)))}.\n")
    return f"{''.join(lines)}Do you trust {'them' if len(doubtful) > 1 else 'it'}?"


def _new_destinations(before: Settings, after: Settings) -> Iterator[str]:
    old = _ways_out(before)
    names = defaultdict(list)
    for name, (entries, circumstances) in _ways_out(after).items():
        if old.get(name) != (entries, circumstances):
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


def _ways_out(settings: Settings) -> dict[str, tuple[list[ModelEntry], list[object]]]:
    """For each name that can lead to an upstream, all that decides whether and how it does.

    That is its entries up to the last upstream, their keys, and the limits on the local ones.
    """
    catalogue = Catalogue.load_partly(settings)
    no_sampling = dict.fromkeys(SamplingKeys.model_fields)
    ways = {}
    for name, members in catalogue.names().items():
        entries = [catalogue.models[member].model_copy(update=no_sampling) for member in members]
        while entries and not entries[-1].url:
            entries.pop()
        # Another key would put the text into another person's account.
        circumstances: list[object] = [settings.variable(e.api_key_env or "") for e in entries]
        if not all(entry.url for entry in entries):
            circumstances += [getattr(settings, limit) for limit in LOCAL_LIMITS]
        if entries:
            ways[name] = entries, circumstances
    return ways


def _server_relays(settings: Settings) -> bool:
    """Whether the running server would pass a request for the chosen model to an upstream."""
    with suppress(ConfigError):
        return str(settings.model).lower() in relayed_names(served_models(settings) or [])
    return False


def _without_login(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _text(path: Path) -> str | None:
    """None for what can't be a file of ours: one that is missing, unreadable, binary or huge."""
    with suppress(OSError, ValueError, ConfigError):
        if path.is_file() and path.stat().st_size <= LARGEST_FILE:
            return read_text(path)
    return None
