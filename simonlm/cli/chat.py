"""`simonlm chat`: through the running server if there is one, and else with a model of its own."""

import asyncio
import sys
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

import httpx2
from rich.console import Console

from simonlm.catalogue.catalogue import DEFAULT, Catalogue
from simonlm.catalogue.entries import ModelEntry
from simonlm.cli.running import base_url, relayed_names, served_models
from simonlm.cli.terminal import printable
from simonlm.errors import BadRequest, SearchFailed, SimonError, Unavailable
from simonlm.events import Done, Events, Finished, Reasoning, Source, Started, Text
from simonlm.request import ChatRequest, Message
from simonlm.service.search import DEADLINE, FAILED, RequestSearch, Results, WebSearch, to_sources
from simonlm.service.service import Service, reply_log
from simonlm.service.upstream import receiving
from simonlm.service.upstream.upstream import Upstream
from simonlm.settings import Settings
from simonlm.userfiles import decode

HELP = "Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D or /exit leaves."

aside = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


class ServerSearch(WebSearch):
    """The running server's search. It is sent the query alone."""

    deadline = DEADLINE + 5

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.model_copy(update={"web_search": True}))

    async def ask(self, query: str) -> Results:
        key = self._settings.api_key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        url = f"{base_url(self._settings)}/web-search"
        try:
            async with receiving.client(direct=True) as client:
                response = await client.get(url, params={"q": query}, headers=headers)
            if response.is_success:
                return to_sources(response.json()["results"], "url", "snippet")
            reason = str(response.json()["error"]["message"])
        except (httpx2.HTTPError, *receiving.MALFORMED):
            raise SearchFailed("the server didn't answer; check that it still runs") from None
        if response.status_code == 400:
            raise BadRequest(reason)
        raise SearchFailed(reason.removeprefix(FAILED))


class Talk:
    def __init__(self, settings: Settings) -> None:
        self._loop = asyncio.Runner()
        self._source: Service | Upstream
        self._chat: Callable[[ChatRequest], Events]
        cards = served_models(settings)
        # A running server's settings decide whether and where a search goes.
        search = WebSearch(settings) if cards is None else ServerSearch(settings)
        if not (name := _name_on_the_server(settings, cards or [])):
            self._source = service = Service(settings)
            service.search = search
            self._chat = service.chat
        else:
            entry = ModelEntry(url=base_url(settings), model=name)
            key = settings.api_key or ""
            self._source = server = Upstream("the server", entry, settings, key, own_server=True)
            self._chat = lambda request: server.chat(request, RequestSearch(search, request), None)

    def reply(self, request: ChatRequest) -> tuple[str, bool]:
        """The answer so far, and whether Ctrl-C stopped it."""
        answer: list[str] = []
        try:
            self._loop.run(self._show(replace(request, received_at=time.monotonic()), answer))
        except KeyboardInterrupt:
            return "".join(answer), True
        finally:
            if answer and not answer[-1].endswith("\n"):
                print(flush=True)
        return "".join(answer), False

    def close(self) -> None:
        with self._loop:
            self._loop.run(self._source.close(Unavailable("the chat has ended")))

    async def _show(self, request: ChatRequest, answer: list[str]) -> None:
        sources: tuple[Source, ...] = ()
        notes, thinking = [], False
        async with aclosing(self._chat(request)) as events:
            async for event in events:
                if thinking and not isinstance(event, Reasoning):
                    thinking = False
                    aside.print("\n")
                match event:
                    case Started():
                        sources = event.sources
                    case Reasoning() if sys.stdout.isatty():
                        thinking = True
                        aside.print(printable(event.text), style="dim", end="")
                    case Text():
                        answer.append(event.text)
                        shown = printable(event.text) if sys.stdout.isatty() else event.text
                        print(shown, end="", flush=True)
                    case Finished(reason="length"):
                        notes.append("the reply reached its token limit")
                    case Finished(reason="content_filter"):
                        notes.append("the upstream's content filter ended the reply")
                    case Done():
                        notes += [*event.warnings, *(f"{s.title}: {s.url}" for s in sources)]
        if notes:
            aside.print(printable("\n".join(["", *notes])), style="dim")


def _name_on_the_server(settings: Settings, cards: list[dict[str, Any]]) -> str | None:
    """None if no server runs, or if it doesn't have the model."""
    names = {name.lower() for card in cards for name in (card["id"], *card["aliases"])}
    if not names or (wanted := settings.model or DEFAULT).lower() in names:
        return wanted if names else None
    own, *_ = Catalogue.load(settings).resolve(DEFAULT)  # A path is served under its stem.
    # A likeness of names is no reason to send text that was meant for a local model upstream.
    return own if own.lower() in names - relayed_names(cards) else None


def run(settings: Settings, words: list[str], blank: ChatRequest) -> int:
    """`blank` holds the system prompt and the switches. Returns the exit status."""
    piped = "" if sys.stdin.isatty() else decode(sys.stdin.buffer.read())
    typed = " ".join(words).encode(errors="replace").decode()
    question = "\n\n".join(filter(str.strip, [piped, typed]))
    if not (question or sys.stdin.isatty()):
        raise BadRequest("there is nothing to ask; give a question as an argument or in the pipe")
    reply_log.disabled = True  # Its warnings are shown under each reply.
    talk = Talk(settings)
    try:
        if not question:
            _converse(talk, replace(blank, truncate=True))
            return 0
        messages = (*blank.messages, Message("user", question))
        request = replace(blank, messages=messages, search_query=typed)
        if request.web_search and not typed.strip():
            unsearched = "piped text is never searched for; give the question as an argument"
            request = replace(request, web_search=False, warnings=(unsearched,))
        return 130 if talk.reply(request)[1] else 0
    finally:
        talk.close()


def _converse(talk: Talk, blank: ChatRequest) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 - importing it gives `input` editing and history
    aside.print(HELP, style="dim")
    history = blank.messages
    while (line := _read_line()) not in ("/exit", "/quit"):
        if line == "/clear":
            history = blank.messages
        elif line:
            asked = (*history, Message("user", line))
            try:
                answer, stopped = talk.reply(replace(blank, messages=asked))
            except SimonError as error:
                aside.print(printable(f"error: {error}"), style="red")
                continue
            history = (*asked, Message("assistant", answer)) if answer else history
            aside.print("(stopped)\n" if stopped else "", style="dim")


def _read_line() -> str:
    try:
        return input("> ").encode(errors="replace").decode().strip()
    except KeyboardInterrupt:
        aside.print(f"\n{HELP}", style="dim")
        return ""
    except EOFError:
        aside.print()
        return "/exit"
