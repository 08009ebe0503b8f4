"""`simonlm chat`: chat through the running server if there is one, or else load a model here."""

import asyncio
import sys
import time
from collections.abc import Callable
from contextlib import aclosing, closing, suppress
from dataclasses import replace
from typing import Any

import httpx2
from rich.console import Console

from simonlm.catalogue.catalogue import DEFAULT, Catalogue
from simonlm.catalogue.entries import ModelEntry
from simonlm.cli.server_client import auth_headers, base_url, forwarded_names, served_models
from simonlm.cli.terminal import printable
from simonlm.errors import BadRequest, SearchFailed, SimonError, Unavailable
from simonlm.events import Done, Events, Finished, Reasoning, Source, Started, Text
from simonlm.request import ChatRequest, Message
from simonlm.service.search import (
    ERROR_PREFIX,
    TIMEOUT_SECONDS,
    RequestSearch,
    Results,
    WebSearch,
    to_sources,
)
from simonlm.service.service import Service, reply_log
from simonlm.service.upstream import http_client
from simonlm.service.upstream.upstream import Upstream
from simonlm.settings import Settings
from simonlm.userfiles import decode

HELP = "Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D or /exit leaves."

stderr = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


class ServerSearch(WebSearch):
    """Searches the web through the running server, which is sent only the query."""

    timeout_seconds = TIMEOUT_SECONDS + 5

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.model_copy(update={"web_search": True}))

    async def ask(self, query: str) -> Results:
        url, headers = f"{base_url(self._settings)}/web-search", auth_headers(self._settings)
        try:
            async with http_client.client(direct=True) as client:
                response = await client.get(url, params={"q": query}, headers=headers)
            if response.is_success:
                return to_sources(response.json()["results"], "url", "snippet")
            reason = str(response.json()["error"]["message"])
        except (httpx2.HTTPError, *http_client.MALFORMED):
            raise SearchFailed("the server didn't answer; check that it still runs") from None
        if response.status_code == 400:
            raise BadRequest(reason)
        raise SearchFailed(reason.removeprefix(ERROR_PREFIX))


class ChatClient:
    """Sends requests to the running server, or to an in-process `Service`, and prints replies."""

    def __init__(self, settings: Settings) -> None:
        self._loop = asyncio.Runner()
        self._backend: Service | Upstream
        self._chat: Callable[[ChatRequest], Events]
        served = served_models(settings)
        # A running server's settings decide whether and where a search goes.
        search = WebSearch(settings) if served is None else ServerSearch(settings)
        if not (name := _name_on_server(settings, served or [])):
            self._backend = service = Service(settings)
            service.search = search
            self._chat = service.chat
        else:
            entry = ModelEntry(url=base_url(settings), model=name)
            key = settings.api_key or ""
            self._backend = server = Upstream("the server", entry, settings, key, own_server=True)
            self._chat = lambda request: server.chat(request, RequestSearch(search, request), None)

    def reply(self, request: ChatRequest) -> tuple[str, bool]:
        """Print one reply. Returns its text, and whether Ctrl-C cut it short."""
        answer: list[str] = []
        request = replace(request, received_at=time.monotonic())
        try:
            self._loop.run(self._print_events(request, answer))
        except KeyboardInterrupt:
            return "".join(answer), True
        finally:
            if answer and not answer[-1].endswith("\n"):
                print(flush=True)
        return "".join(answer), False

    def close(self) -> None:
        with self._loop:
            self._loop.run(self._backend.close(Unavailable("the chat has ended")))

    async def _print_events(self, request: ChatRequest, answer: list[str]) -> None:
        sources: tuple[Source, ...] = ()
        notes, in_reasoning = [], False
        async with aclosing(self._chat(request)) as events:
            async for event in events:
                if in_reasoning and not isinstance(event, Reasoning):
                    in_reasoning = False
                    stderr.print("\n")
                match event:
                    case Started():
                        sources = event.sources
                    case Reasoning() if sys.stdout.isatty():
                        in_reasoning = True
                        stderr.print(printable(event.text), style="dim", end="")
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
            stderr.print(printable("\n".join(["", *notes])), style="dim")


def _name_on_server(settings: Settings, served: list[dict[str, Any]]) -> str | None:
    """The server's name for the chosen model. None if no server runs, or if it lacks the model."""
    names = {name.lower() for model in served for name in (model["id"], *model["aliases"])}
    if not names:
        return None
    if (requested := settings.model or DEFAULT).lower() in names:
        return requested
    resolved, *_ = Catalogue.load(settings).resolve(DEFAULT)  # A path is served under its stem.
    # If the server forwards this name to a remote API, return None to keep the prompt local.
    return resolved if resolved.lower() in names - forwarded_names(served) else None


def run(settings: Settings, words: list[str], base_request: ChatRequest) -> int:
    """Returns the exit status. `base_request` holds the system prompt and the command's flags."""
    piped = "" if sys.stdin.isatty() else decode(sys.stdin.buffer.read())
    typed = " ".join(words).encode(errors="replace").decode()
    question = "\n\n".join(filter(str.strip, [piped, typed]))
    if not (question or sys.stdin.isatty()):
        raise BadRequest("there is nothing to ask; give a question as an argument or in the pipe")
    reply_log.disabled = True  # The log would repeat the warnings that are printed under a reply.
    with closing(ChatClient(settings)) as client:
        if not question:
            _run_interactive(client, replace(base_request, truncate=True))
            return 0
        messages = (*base_request.messages, Message("user", question))
        request = replace(base_request, messages=messages, search_query=typed)
        if request.web_search and not typed.strip():
            warning = "piped text is never searched for; give the question as an argument"
            request = replace(request, web_search=False, warnings=(warning,))
        _, interrupted = client.reply(request)
        return 130 if interrupted else 0


def _run_interactive(client: ChatClient, base_request: ChatRequest) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 - The import gives `input` line editing and history.
    stderr.print(HELP, style="dim")
    history = base_request.messages
    while (line := _read_line()) not in ("/exit", "/quit"):
        if line == "/clear":
            history = base_request.messages
        elif line:
            messages = (*history, Message("user", line))
            try:
                answer, interrupted = client.reply(replace(base_request, messages=messages))
            except SimonError as error:
                stderr.print(printable(f"error: {error}"), style="red")
                continue
            if answer:
                history = (*messages, Message("assistant", answer))
            stderr.print("(stopped)\n" if interrupted else "", style="dim")


def _read_line() -> str:
    try:
        return input("> ").encode(errors="replace").decode().strip()
    except KeyboardInterrupt:
        stderr.print(f"\n{HELP}", style="dim")
        return ""
    except EOFError:
        stderr.print()
        return "/exit"
