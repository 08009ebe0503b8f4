"""Calling an upstream, and remembering that it is down."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import httpx2

from simonlm.catalogue.entries import ModelEntry
from simonlm.errors import (
    BadRequest,
    Overloaded,
    PromptTooLong,
    RoutingLoop,
    SimonError,
    Unavailable,
    UpstreamError,
)
from simonlm.events import Events, Started
from simonlm.queries import Answer, Count, Query
from simonlm.request import VIA, ChatRequest, Json
from simonlm.service.backoff import Backoff
from simonlm.service.cards import ModelCard, State
from simonlm.service.defaults import for_model, token_cap
from simonlm.service.pool import Hold
from simonlm.service.search import Findings
from simonlm.service.upstream.asking import body_of
from simonlm.service.upstream.questions import question
from simonlm.service.upstream.reading import Chunk, Reading
from simonlm.settings import Settings, variable
from simonlm.wire import parse_json
from simonlm.worker.sandbox import Sandbox

OUR_ID = secrets.token_hex(8)
TIMEOUT = httpx2.Timeout(600, connect=3)
MALFORMED = ValueError, LookupError, TypeError
LOOP = "{} leads round a circle of servers; check the `url`s in the models.toml of each"
LONGEST_ERROR = 2**16
TOO_LONG = re.compile(r"context.(length|size|window)|prompt is too long", re.IGNORECASE)


class Upstream:
    ready = True

    def __init__(self, name: str, entry: ModelEntry, settings: Settings, key: str = "") -> None:
        self.name, self.entry = name, entry
        self._settings = settings
        self._key = variable(entry.api_key_env) if entry.api_key_env else key
        url = httpx2.URL(str(entry.url).removesuffix("/chat/completions"))
        base = url.copy_with(path="/v1") if url.path == "/" else url
        nearby = url.host in ("localhost", "127.0.0.1", "::1")  # A proxy couldn't reach it.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=32)
        self._client = httpx2.AsyncClient(
            base_url=base, timeout=TIMEOUT, limits=limits, trust_env=not nearby
        )
        self._backoff = Backoff()
        self._sandbox = Sandbox()
        self._open: set[httpx2.Response] = set()
        self._closed: SimonError | None = None

    @property
    def excuse(self) -> SimonError | None:
        if not (seconds := self._backoff.seconds_left):
            return None
        return UpstreamError(f"{self._backoff.reason} (it gets another try in {seconds:.0f} s)")

    @property
    def card(self) -> ModelCard:
        entry, problem = self.entry, self._backoff.reason
        state: State = "unreachable" if problem else "remote"
        cap = token_cap(entry, self._settings)
        return ModelCard(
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

    async def chat(self, request: ChatRequest, findings: Findings, hold: Hold) -> Events:
        request = await findings.added_to(for_model(request, self.entry, self._settings))
        body = body_of(request, self.entry.model or self.name)
        async with self.post(
            "completions" if request.raw else "chat/completions", body, request.via
        ) as response:
            reading = Reading(request)
            yield Started(self.name, 0, sources=await findings.sources())
            async for message in httpx2.EventSource(response):
                if message.data not in ("", "[DONE]"):
                    chunk = Chunk.model_validate(parse_json(message.data, 32))
                    if chunk.error:
                        raise self._refusal(500, {"error": chunk.error})
                    for event in reading.read(chunk):
                        self._backoff.succeeded()
                        yield event
            if not reading.finished:
                raise UpstreamError(f"{self.name} ended its reply halfway; try again")
        yield await asyncio.to_thread(reading.done, self._sandbox)

    async def ask(self, query: Query, via: tuple[str, ...]) -> Answer:
        if isinstance(query, Count):
            counted = replace(query.request, max_tokens=1, streamed=False, via=via)
            query = Count(for_model(counted, self.entry, self._settings))
        path, body, read = question(query, self.entry.model or self.name)
        async with self.post(str(self._client.base_url.join(path)), body, via) as response:
            answer = Answer(self.name, read(parse_json((await response.aread()).decode(), 32)))
        self._backoff.succeeded()
        return answer

    @asynccontextmanager
    async def post(
        self, path: str, body: Json, via: tuple[str, ...]
    ) -> AsyncIterator[httpx2.Response]:
        """A successful response. Whatever goes wrong inside the block becomes one of our errors."""
        headers = self._headers(via)
        self._backoff.trying()
        response = None
        try:
            async with self._client.stream("POST", path, json=body, headers=headers) as response:
                self._open.add(response)
                if response.status_code in (404, 405, 501) and not path.endswith("completions"):
                    what = path.rpartition("/")[2]
                    raise BadRequest(
                        f"{self.name} doesn't offer {what}; name another model", "model"
                    )
                if response.status_code != 200:
                    raise self._refusal(response.status_code, await _error_body(response))
                yield response
        except (BadRequest, Overloaded, RoutingLoop):
            self._backoff.succeeded()  # It is there, and the next request may well suit it.
            raise
        except (Unavailable, httpx2.HTTPError, RuntimeError, *MALFORMED) as error:
            failure = self._closed or self._explain(error)
            self._backoff.failed(str(failure))
            raise failure from None
        finally:
            self._open.discard(response)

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
        said = " ".join((said.replace(self._key, "[key]") if self._key else said).split())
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
        # These are logged and shown to other clients, and their text might quote a prompt.
        code = re.fullmatch(
            r"[a-z_]{1,40}", str(error.get("code")) if isinstance(error, dict) else ""
        )
        told = f"{self.name} answered {status}{f' ({code[0]})' if code else ''}; see its log"
        return Overloaded(told) if status == 429 else UpstreamError(told)

    def _explain(self, error: Exception) -> SimonError:
        if isinstance(error, SimonError):
            return error
        if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
            return UpstreamError(
                f"{self.name} can't be reached; check that it is up, and its `url`"
            )
        if isinstance(error, (httpx2.SSEError, *MALFORMED)):
            return UpstreamError(f"{self.name} doesn't speak OpenAI's API; check its `url`")
        return UpstreamError(f"the connection to {self.name} broke; try again")


async def _error_body(response: httpx2.Response) -> object:
    text = ""
    async for piece in response.aiter_text():
        if len(text := text + piece) > LONGEST_ERROR:
            break
    with suppress(ValueError, RecursionError):
        return parse_json(text, 32)
    return response.reason_phrase if text.lstrip().startswith("<") else text
