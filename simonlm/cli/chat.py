"""`simonlm chat`: chat through the running server if there is one, or else load a model here."""

import asyncio
import base64
import re
import sys
import time
from collections.abc import Callable
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from rich.console import Console

from simonlm.attachments import attach, joined
from simonlm.capabilities import Capability
from simonlm.catalogue.catalogue import DEFAULT, Catalogue
from simonlm.catalogue.entries import ModelEntry
from simonlm.cli.line_editor import LineEditor
from simonlm.cli.server_client import auth_headers, base_url, forwarded_names, served_models
from simonlm.cli.terminal import printable
from simonlm.decoding import decode, detect, guess_warning
from simonlm.errors import BadRequest, SearchFailed, SimonError, Unavailable
from simonlm.events import Done, Events, Finished, Reasoning, Source, Text, ToolFinished
from simonlm.request import ChatRequest, Content, Document, Message, Part, Retention, Typed
from simonlm.service.routing import Route
from simonlm.service.search import TIMEOUT_SECONDS, Results, WebSearch, to_sources
from simonlm.service.service import Service, reply_log
from simonlm.service.stages import through
from simonlm.service.upstream import http_client
from simonlm.service.upstream.upstream import Upstream
from simonlm.settings import Settings
from simonlm.userfiles import expand_home

HINT = "/help lists the commands, and /bye leaves."
HELP = """\
/model [NAME]  Go on with another model, or list them
/clear         Forget the conversation
/bye           Leave, as Ctrl-D does
/help          Show this

Ctrl-C stops a reply. A paste stays one message until you press Enter.
For a new line press Alt-Enter, or put the message between \"\"\" and \"\"\"."""
COMMAND = re.compile(r"/([a-z]+|\?)(?:[ \t]+(.+))?")
"""A line such as `/usr/bin/env is missing` is a message."""

stderr = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


class ServerSearch(WebSearch):
    """Searches the web through the running server, which is sent only the query."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.model_copy(update={"web_search": True}))

    async def _find(self, query: str) -> Results:
        url, headers = f"{base_url(self._settings)}/web-search", auth_headers(self._settings)
        try:
            async with http_client.client(direct=True) as client:
                response = await client.get(
                    url, params={"q": query}, headers=headers, timeout=2 * TIMEOUT_SECONDS
                )
            if response.is_success:
                return to_sources(response.json()["results"], "url", "snippet")
            reason = str(response.json()["error"]["message"])
        except (httpx2.HTTPError, *http_client.MALFORMED):
            raise SearchFailed("the server didn't answer; check that it still runs") from None
        if response.status_code == 400:
            raise BadRequest(reason)
        raise SearchFailed(reason.removeprefix(SearchFailed.PREFIX))


class ChatClient:
    """Sends requests to the running server, or to an in-process `Service`, and prints replies."""

    def __init__(self, settings: Settings) -> None:
        self._loop = asyncio.Runner()
        self._backend: Service | Upstream
        self._chat: Callable[[ChatRequest], Events]
        self._settings = settings
        served = served_models(settings)
        # A running server's settings decide whether and where a search goes.
        search = WebSearch(settings) if served is None else ServerSearch(settings)
        if not (name := _name_on_server(settings, served or [])):
            self._backend = service = Service(settings, search=search)
            self._chat = service.chat
        else:
            entry = ModelEntry(url=base_url(settings), model=name)
            key = settings.api_key or ""
            self._backend = server = Upstream("the server", entry, settings, key, own_server=True)
            self._chat = partial(through, [search.stage], route=Route(name, [server]))

    def reply(self, request: ChatRequest) -> tuple[str, bool]:
        """Print one reply. Returns its text, and whether Ctrl-C cut it short."""
        answer: list[str] = []
        request = replace(request, received_at=time.monotonic(), retention=Retention())
        try:
            self._loop.run(self._print_events(request, answer))
        except KeyboardInterrupt:
            return "".join(answer), True
        finally:
            if answer and not answer[-1].endswith("\n"):
                print(flush=True)
        return "".join(answer), False

    def model_lines(self) -> list[str]:
        if isinstance(self._backend, Service):
            models = [
                (c.name, c.state)
                for c in self._backend.cards.all()
                if Capability.CHAT in c.capabilities
            ]
        else:
            served = served_models(self._settings, with_hidden=False) or []
            models = [(m["id"], m["state"]) for m in served if m.get("task", "chat") == "chat"]
        return [f"  {name} ({state.replace('_', ' ')})" for name, state in models]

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
                    case ToolFinished():
                        sources += event.sources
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
    # A local model's name that the server forwards to a remote API gives None, so that the prompt
    # stays local. A folder's `.env` may choose such a name without trust.
    forwarded = forwarded_names(served)
    if (requested := settings.model or DEFAULT).lower() in names:
        stays_local = requested.lower() in forwarded and requested.lower() in _local_names(settings)
        return None if stays_local else requested
    resolved, *_ = Catalogue.load(settings).resolve(DEFAULT)  # A path is served under its stem.
    return resolved if resolved.lower() in names - forwarded else None


def _local_names(settings: Settings) -> set[str]:
    models = Catalogue.load_ignoring_errors(settings.model_copy(update={"model": None})).models
    local = ((name, *entry.aliases) for name, entry in models.items() if not entry.url)
    return {name.lower() for names in local for name in names}


def run(settings: Settings, words: list[str], base_request: ChatRequest, paths: list[Path]) -> int:
    """Returns the exit status. `base_request` holds the system prompt and the command's flags.

    The files at `paths` begin the first question.
    """
    files = tuple(_attach(path, settings.max_body_bytes) for path in paths)
    piped = "" if sys.stdin.isatty() else _piped_text()
    typed = " ".join(words).encode(errors="replace").decode()
    question: Content = tuple(part for part in (Document(piped), Typed(typed)) if part.text.strip())
    if len(question) == 2:
        question = Document(f"{piped}\n\n"), Typed(typed)
    if not (question or sys.stdin.isatty()):
        raise BadRequest("there is nothing to ask; give a question as an argument or in the pipe")
    reply_log.disabled = True  # The log would repeat the warnings that are printed under a reply.
    if not question:
        base_request = replace(base_request, truncate=True)
        with closing(Conversation(settings, base_request, files)) as conversation:
            conversation.run()
        return 0
    with closing(ChatClient(settings)) as client:
        messages = (*base_request.messages, Message("user", joined([files, question])))
        request = replace(base_request, prompt=messages)
        if request.web_search and not typed.strip():
            warning = "piped text is never searched for; give the question as an argument"
            request = replace(request, web_search=False, warnings=(warning,))
        _, interrupted = client.reply(request)
        return 130 if interrupted else 0


def _attach(path: Path, max_bytes: int) -> Part:
    try:
        with expand_home(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise BadRequest(f"can't read {path}: {error.strerror}; check the path") from None
    if not data:
        raise BadRequest(f"{path} is empty; name another file")
    if len(data) > max_bytes:
        raise BadRequest(f"{path} is over {max_bytes:,} bytes; send less or raise max_body_bytes")
    return attach(base64.b64encode(data).decode(), name=path.name)


def _piped_text() -> str:
    data = sys.stdin.buffer.read()
    if (detected := detect(data)).is_guess:
        stderr.print(guess_warning("the piped text", detected), style="dim")
    return decode(data, detected.encoding)


class Conversation:
    """The interactive loop: its history and its slash commands."""

    def __init__(self, settings: Settings, base_request: ChatRequest, files: Content) -> None:
        self._settings, self._base_request = settings, base_request
        self._files = files
        self._history = base_request.messages
        self._client = ChatClient(settings)

    def run(self) -> None:
        editor = LineEditor()
        stderr.print(HINT, style="dim")
        while True:
            try:
                text = editor.read()
                command = COMMAND.fullmatch(text.strip())
                if command and command[1] in ("bye", "exit", "quit"):
                    return
                if command:
                    self._run_command(command[1], command[2])
                elif text:
                    self._send(text)
            except KeyboardInterrupt:
                stderr.print(HINT, style="dim")
            except EOFError:
                return
            except SimonError as error:
                stderr.print(printable(f"error: {error}"), style="red")

    def close(self) -> None:
        self._client.close()

    def _send(self, text: str) -> None:
        messages = (*self._history, Message("user", joined([self._files, [Typed(text)]])))
        request = replace(self._base_request, prompt=messages)
        try:
            answer, interrupted = self._client.reply(request)
        except BadRequest:
            if self._files:
                stderr.print("The files wait for another /model; /clear drops them.", style="dim")
            raise
        if answer:
            self._files = ()
            self._history = (*messages, Message("assistant", answer))
        stderr.print("(stopped)\n" if interrupted else "", style="dim")

    def _run_command(self, name: str, argument: str | None) -> None:
        if name in ("help", "?"):
            stderr.print(HELP)
        elif name == "clear":
            self._history, self._files = self._base_request.messages, ()
            stderr.print("The conversation is forgotten.", style="dim")
        elif name == "model" and argument:
            settings = self._settings.model_copy(update={"model": argument})
            previous, self._client = self._client, ChatClient(settings)
            self._settings = settings
            previous.close()
            stderr.print(printable(f"The conversation goes on with {argument}."), style="dim")
        elif name == "model":
            stderr.print(printable(f"Talking to {self._settings.model or DEFAULT}. The models:"))
            stderr.print(printable("\n".join(self._client.model_lines())))
        else:
            raise BadRequest(f"there is no command /{name}; /help lists them")
