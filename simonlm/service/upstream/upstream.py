"""Calling an upstream, and remembering that it is down."""

import asyncio
import math
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import httpx2

from simonlm.catalogue.entries import ModelEntry
from simonlm.errors import (
    BadRequest,
    ConfigError,
    Overloaded,
    PromptTooLong,
    RoutingLoop,
    SimonError,
    Unavailable,
    UpstreamError,
)
from simonlm.events import Events, Started
from simonlm.queries import Answer, Count, Embed, Query
from simonlm.request import VIA, ChatRequest, Json
from simonlm.service.backoff import Backoff
from simonlm.service.defaults import for_model, token_cap
from simonlm.service.model_status import ModelState, ModelStatus
from simonlm.service.pool import Hold
from simonlm.service.search import RequestSearch
from simonlm.service.upstream import receiving
from simonlm.service.upstream.asking import EXTENSIONS, body_of, encode, refuses_field
from simonlm.service.upstream.questions import MAX_REPLY_BYTES, WrongAnswer, joined, questions
from simonlm.service.upstream.reading import MAX_WARNINGS, Aborted, Chunk, Reading
from simonlm.service.upstream.receiving import MALFORMED, TooMuch
from simonlm.settings import Settings
from simonlm.wire import parse_json
from simonlm.worker.sandbox import ProcessSandbox

OUR_ID = secrets.token_hex(8)
FIRST_TOKEN_FACTOR = 5
"""A prefill or a hidden thought may take this many times `upstream_silence_seconds`."""
USAGE_SECONDS = 2.0
"""The wait for the usage and `[DONE]`, once every choice has finished."""
CLOSE_SECONDS = 0.1
"""The wait for the body's end after `[DONE]`, which lets the connection be used again."""
SHORT_SECONDS = 5.0
"""The wait for an error's body, or for the list of models."""
MAX_STREAM_BYTES = 256 * 2**20
SEND_BYTES = 2**20
LOOP = "{} leads round a circle of servers; check the `url`s in the models.toml of each"
LONGEST_ERROR = 2**16
TOO_LONG = re.compile(r"context.(length|size|window)|prompt is too long", re.IGNORECASE)

Result = TypeVar("Result")
# asyncio's own threads may all be waiting for the checks of finished replies.
_encoders = ThreadPoolExecutor(3, "upstream-encoder")


class Silent(Exception):
    """The upstream sent no output for as many seconds as the message gives."""


FAILURES = (
    *(Unavailable, Silent, TooMuch, WrongAnswer),
    *(httpx2.HTTPError, OSError, RuntimeError, *MALFORMED),
)


class Upstream:
    ready = True

    def __init__(
        self,
        name: str,
        entry: ModelEntry,
        settings: Settings,
        key: str = "",
        own_server: bool = False,
    ) -> None:
        """The user's `own_server` is reached with no proxy, and may take as long as it needs."""
        self.name, self.entry = name, entry
        self._settings, self._own_server = settings, own_server
        self._key = settings.variable(entry.api_key_env) if entry.api_key_env else key
        try:
            url = httpx2.URL(str(entry.url).removesuffix("/chat/completions"))
        except httpx2.InvalidURL as error:
            raise ConfigError(f"the `url` of {name} is wrong ({error}); correct it") from None
        base = url.copy_with(path="/v1") if url.path == "/" else url
        self._client = receiving.client(base, direct=own_server)
        self._silence = math.inf if own_server else settings.upstream_silence_seconds
        self._patience = max(FIRST_TOKEN_FACTOR * self._silence, entry.first_token_seconds or 0)
        self._backoff = Backoff()
        self._sandbox = ProcessSandbox()
        self._open: set[httpx2.Response] = set()
        self._closed: SimonError | None = None

    @property
    def skip_reason(self) -> SimonError | None:
        if not (seconds := self._backoff.seconds_left):
            return None
        return UpstreamError(f"{self._backoff.reason} (it gets another try in {seconds:.0f} s)")

    @property
    def card(self) -> ModelStatus:
        entry, problem = self.entry, self._backoff.reason
        state: ModelState = "unreachable" if problem else "remote"
        cap = token_cap(entry, self._settings)
        return ModelStatus(
            self.name, state, entry.n_ctx, cap, entry.aliases, problem=problem, jobs=len(self._open)
        )

    async def load(self) -> None:
        """Nothing is sent to it until a request asks."""

    async def close(self, reason: SimonError) -> None:
        self._closed = reason
        await self._client.aclose()

    def too_slow(self, reason: str) -> SimonError:
        self._backoff.failed(reason)
        return UpstreamError(reason)

    async def chat(self, request: ChatRequest, findings: RequestSearch, hold: Hold) -> Events:
        request = await findings.added_to(for_model(request, self.entry, self._settings))
        body = await _encoding(body_of, request, self.entry.model or self.name)
        path = "completions" if request.raw else "chat/completions"
        notes: list[str] = []
        async with self._post(path, body, request.via, notes) as response:
            reading = Reading(request)
            yield Started(self.name, 0, sources=await findings.sources())
            async with aclosing(self._events(response, reading)) as events:
                async for event in events:
                    yield event
        # Ollama and others ignore `n`, so each choice that is missing takes a request of its own.
        body.pop("n", None)
        while (index := reading.next_missing()) is not None:
            if request.sampling.seed is not None:
                body["seed"] = request.sampling.seed + index
            async with (
                self._post(path, body, request.via, notes) as response,
                aclosing(self._events(response, reading)) as events,
            ):
                async for event in events:
                    yield event
        done = await asyncio.to_thread(reading.done, self._sandbox)
        yield replace(done, warnings=(*notes, *done.warnings))

    async def ask(self, query: Query, via: tuple[str, ...]) -> Answer:
        if isinstance(query, Count):
            counted = replace(query.request, max_tokens=1, streamed=False, via=via)
            query = Count(for_model(counted, self.entry, self._settings))
        parts: list[Any] = []
        notes: list[str] = []
        for question in await _encoding(questions, query, self.entry.model or self.name):
            url = str(self._client.base_url.join(question.path))
            async with self._post(url, question.body, via, notes) as response:
                async with _within(self._patience):
                    part = await receiving.read_json(response, MAX_REPLY_BYTES, question.read)
                parts = [joined([*parts, part]) if isinstance(query, Embed) else part]
        self._backoff.succeeded()
        return Answer(self.name, parts[0], tuple(notes))

    async def model_names(self) -> list[str]:
        """What the upstream lists at `/models`."""
        async with (
            self._explained(),
            _within(SHORT_SECONDS),
            self._send("GET", "models", None, self._headers(())) as response,
        ):
            return await receiving.read_json(
                response, MAX_REPLY_BYTES, lambda got: [str(card["id"]) for card in got["data"]]
            )

    async def _events(self, response: httpx2.Response, reading: Reading) -> Events:
        """One response's events. Only output restarts the clock: keep-alive chunks don't."""
        allowed, waited = self._patience, 0.0
        async with aclosing(receiving.event_data(response, MAX_STREAM_BYTES)) as stream:
            while True:
                began = time.monotonic()  # The time that our own client takes is not counted.
                try:
                    async with _within(allowed, waited):
                        data = await anext(stream, None)
                except (Silent, httpx2.TransportError):
                    if not reading.finished:
                        raise
                    return
                if data is None:
                    break
                if data.strip() == "[DONE]":
                    with suppress(Silent, httpx2.TransportError):
                        async with _within(CLOSE_SECONDS):
                            await anext(stream, None)
                    break
                chunk = await receiving.parse(data, Chunk.model_validate) if data else Chunk()
                if chunk.error:
                    raise self._refusal(500, {"error": chunk.error})
                said = chunk.warnings[:MAX_WARNINGS]
                chunk.warnings = [self._without_key(w) for w in said if isinstance(w, str)]
                await asyncio.sleep(0)  # One read can bring hundreds of chunks.
                waited += time.monotonic() - began
                for event in reading.read(chunk):
                    self._backoff.succeeded()
                    allowed, waited = USAGE_SECONDS if reading.finished else self._silence, 0.0
                    yield event
        if reading.halfway:
            raise UpstreamError(f"{self.name} ended its reply halfway; try again")

    @asynccontextmanager
    async def _post(
        self, path: str, body: Json, via: tuple[str, ...], notes: list[str]
    ) -> AsyncIterator[httpx2.Response]:
        """A successful response. Whatever goes wrong inside the block becomes one of our errors.

        If the upstream refuses an extension, they all leave `body`, and `notes` says so.
        """
        headers = self._headers(via) | {"Content-Type": "application/json"}
        self._backoff.trying()
        async with self._explained(), AsyncExitStack() as stack:
            async with _within(self._patience):
                try:
                    response = await stack.enter_async_context(
                        self._send("POST", path, body, headers)
                    )
                except BadRequest as error:
                    sent = [name for name in EXTENSIONS if name in body]
                    if not any(refuses_field(str(error), name) for name in sent):
                        raise
                    for name in sent:
                        del body[name]
                    names = ", ".join(f"`{name}`" for name in sent)
                    notes.append(f"{self.name} refused a field, so it was asked without {names}")
                    response = await stack.enter_async_context(
                        self._send("POST", path, body, headers)
                    )
            yield response

    @asynccontextmanager
    async def _send(
        self, method: str, path: str, body: Json | None, headers: dict[str, str]
    ) -> AsyncIterator[httpx2.Response]:
        content = None
        if body is not None:
            data = await _encoding(encode, body)
            content, headers = _in_pieces(data), headers | {"Content-Length": str(len(data))}
        async with self._client.stream(method, path, content=content, headers=headers) as response:
            self._open.add(response)
            try:
                if response.status_code in (404, 405, 501) and not path.endswith("completions"):
                    what = path.rpartition("/")[2]
                    raise BadRequest(
                        f"{self.name} doesn't offer {what}; name another model", "model"
                    )
                if response.status_code != 200:
                    raise self._refusal(response.status_code, await _error_body(response))
                yield response
            finally:
                self._open.discard(response)

    @asynccontextmanager
    async def _explained(self) -> AsyncIterator[None]:
        """Turn a failure into one of our errors, and note whether the upstream is down."""
        try:
            yield
        except (BadRequest, Overloaded, RoutingLoop):
            self._backoff.succeeded()  # It is there, and the next request may well suit it.
            raise
        except Aborted as reason:
            self._backoff.succeeded()
            raise UpstreamError(f"{self.name} stopped with `{reason}`; try again") from None
        except FAILURES as error:
            failure = self._closed or self._explain(error)
            self._backoff.failed(str(failure))
            raise failure from None

    def _headers(self, via: tuple[str, ...]) -> dict[str, str]:
        if OUR_ID in via:
            raise RoutingLoop(LOOP.format(self.name))
        if (name := self.entry.api_key_env) and not re.fullmatch(r"[!-~]+", self._key):
            raise UpstreamError(f"{self.name} needs its key; set {name} to it, and restart")
        key = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        return {VIA: ",".join([*via, OUR_ID]), **key}

    def _refusal(self, status: int, body: object) -> SimonError:
        if status in (401, 403):  # Their message may quote part of the key.
            return UpstreamError(f"{self.name} refused our key ({status}); check its api_key_env")
        error = body.get("error", body) if isinstance(body, dict) else body
        said = str(error.get("message", error) if isinstance(error, dict) else error)
        said = " ".join(self._without_key(said)[:LONGEST_ERROR].split())
        message = f"{self.name} answered {status}: {said:.300}"
        if status == 413 or (status in (400, 422, 500) and TOO_LONG.search(str(error))):
            too_long = PromptTooLong(message, "messages")
            sizes = [int(n.replace(",", "")) for n in re.findall(r"\d[\d,]{2,12}(?![\w-])", said)]
            too_long.numbers = (max(sizes[:2]), min(sizes[:2])) if len(sizes) > 1 else None
            return too_long
        if status in (400, 422):
            return BadRequest(message)
        if status == 508:
            return RoutingLoop(LOOP.format(self.name))
        if self._own_server:
            return UpstreamError(message)
        # These are logged and shown to other clients, and their text might quote a prompt.
        code = re.fullmatch(
            r"[a-z_]{1,40}", str(error.get("code")) if isinstance(error, dict) else ""
        )
        told = f"{self.name} answered {status}{f' ({code[0]})' if code else ''}; see its log"
        return Overloaded(told) if status == 429 else UpstreamError(told)

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) > 3 else text

    def _explain(self, error: Exception) -> SimonError:
        if isinstance(error, SimonError):
            return error
        if isinstance(error, Silent):
            return UpstreamError(
                f"{self.name} gave no output for {error} s; "
                "try again, or raise upstream_silence_seconds"
            )
        if isinstance(error, TooMuch | WrongAnswer):
            return UpstreamError(f"{self.name} failed: {error}; check that server")
        if isinstance(error, httpx2.ProxyError):
            return UpstreamError(f"{self.name} can't be reached: {error}")
        if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
            return UpstreamError(
                f"{self.name} can't be reached; check that it is up, and its `url`"
            )
        if isinstance(error, (httpx2.DecodingError, *MALFORMED)):
            return UpstreamError(f"{self.name} doesn't speak OpenAI's API; check its `url`")
        return UpstreamError(f"the connection to {self.name} broke; try again")


async def _encoding(work: Callable[..., Result], *arguments: object) -> Result:
    """Run work whose cost grows with the request off the event loop."""
    return await asyncio.get_running_loop().run_in_executor(_encoders, work, *arguments)


async def _in_pieces(data: bytes) -> AsyncIterator[bytes]:
    """HTTP and TLS copy what they are given on the event loop, so they get little at a time."""
    for start in range(0, len(data), SEND_BYTES):
        yield data[start : start + SEND_BYTES]


@asynccontextmanager
async def _within(seconds: float, spent: float = 0) -> AsyncIterator[None]:
    """A deadline that raises `Silent`. A route would take a TimeoutError for its own."""
    if spent >= seconds:  # asyncio's timeout can't end a block that never has to wait.
        raise Silent(f"{seconds:g}")
    try:
        async with asyncio.timeout(None if seconds == math.inf else seconds - spent):
            yield
    except TimeoutError:
        raise Silent(f"{seconds:g}") from None


async def _error_body(response: httpx2.Response) -> object:
    """As much as comes soon, since the status already says what matters most."""
    data = bytearray()
    with suppress(Silent, TooMuch, httpx2.HTTPError, ValueError):
        async with _within(SHORT_SECONDS):
            async for piece in receiving.slices(response, LONGEST_ERROR):
                data += piece
    text = data.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        return parse_json(text, 32)
    return response.reason_phrase if text.lstrip().startswith("<") else text
