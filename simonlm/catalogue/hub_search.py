"""Searching the Hub for GGUF repositories, with the size of the file that `pull` would choose."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import httpx2

from simonlm.catalogue.gguf_selection import choose_gguf, quant_of
from simonlm.catalogue.hub_client import HubClient, HubFailure
from simonlm.engine.llama.header import split_files
from simonlm.errors import ModelError

PARALLEL_LISTINGS = 8


@dataclass(frozen=True)
class SearchResult:
    name: str
    downloads: int
    quant: str | None = None
    bytes: int | None = None
    """None if the repository's files can't be listed, or if none of them is a model."""


def search(words: str, limit: int, token: str | None) -> list[SearchResult]:
    """The most downloaded repositories first."""

    def with_size(repo: str, downloads: int) -> SearchResult:
        try:
            with closing(HubClient(repo, token, lambda: None)) as client:
                sizes = client.list_files()
        except HubFailure:
            sizes = {}
        if not (file := choose_gguf(sizes, None)):
            return SearchResult(repo, downloads)
        size = sum(sizes.get(part, 0) for part in split_files(file))
        return SearchResult(repo, downloads, quant_of(file), size)

    try:
        with closing(HubClient("search results", token, lambda: None)) as client:
            found = client.search(words, limit)
    except (HubFailure, httpx2.InvalidURL, UnicodeError) as error:
        raise ModelError(f"can't search the Hub: {error}") from None
    with ThreadPoolExecutor(PARALLEL_LISTINGS) as threads:
        return list(threads.map(with_size, found, found.values()))
