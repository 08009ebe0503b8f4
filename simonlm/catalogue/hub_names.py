"""The ways to write a model on the Hub: `owner/repo[:QUANT]`, or the URL of one of its pages."""

import re
from urllib.parse import parse_qs, unquote, urlsplit

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.gguf_selection import quant_of
from simonlm.errors import ConfigError

REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w.-]+))?"
HUB_NAME = re.compile(rf"(?:hf\.co/)?{REPO}")
HUB_HOST = re.compile(r"(?i)(https?://)?(www\.)?(huggingface\.co|hf\.co)(?=/)")
PAGE = re.compile(rf"/{REPO}(?:/(?:tree|blob|resolve)/(?P<revision>[^/]+)(?:/(?P<file>.+))?)?")
NOT_MODELS = ("datasets", "spaces", "collections", "papers", "docs")


def parse(text: str) -> tuple[str, ModelEntry] | None:
    """The model's name and entry, or None if `text` doesn't name the Hub."""
    if hub := HUB_NAME.fullmatch(text):
        return text, ModelEntry(repo=hub["repo"], quant=hub["quant"])
    if not (host := HUB_HOST.match(text := text.strip())):
        return None
    url = urlsplit("//host" + text[host.end() :])
    page = PAGE.fullmatch(unquote(url.path).rstrip("/"))
    if not page or page["repo"].partition("/")[0] in NOT_MODELS:
        raise ConfigError(f"{text} is not the page of a model; paste that, or write owner/repo")
    if page["revision"] not in (None, "main"):
        raise ConfigError(f"{text} is not on the main branch; name a file there, or download it")
    # A model's page shows one of its files in a side panel, with the file's name in the query.
    file = page["file"] or parse_qs(url.query).get("show_file_info", [""])[0]
    if file.endswith(".gguf"):
        return name_of_file(page["repo"], file), ModelEntry(repo=page["repo"], file=file)
    quant = page["quant"] or quant_of(file)  # A large model has a folder for each quantisation.
    name = f"{page['repo']}:{quant}" if quant else page["repo"]
    return name, ModelEntry(repo=page["repo"], quant=quant)


def name_of_file(repo: str, file: str) -> str:
    return f"{repo}:{quant}" if (quant := quant_of(file)) else repo
