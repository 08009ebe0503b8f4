"""The routes of Ollama's API."""

import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from simonlm.api import openapi, replies
from simonlm.api.body import read_body
from simonlm.api.dialect import Dialect
from simonlm.api.encoding import json_response
from simonlm.api.ollama import models
from simonlm.api.ollama.reply import NDJSON, OllamaWriter, error_body, line, nanoseconds
from simonlm.api.ollama.request import (
    EmbedBody,
    GenerateBody,
    ModelBody,
    OllamaChatBody,
    OneEmbeddingBody,
    PullBody,
    RunBody,
)
from simonlm.capabilities import Capability
from simonlm.catalogue.catalogue import DEFAULT
from simonlm.catalogue.progress import Progress
from simonlm.errors import NotOffered, SimonError, UnknownModel
from simonlm.queries import Embed
from simonlm.request import Json
from simonlm.service.service import Service
from simonlm.settings import Settings

OLLAMA_VERSION = "0.12.11"
"""Clients choose their features by this. It is the first version with log-probabilities."""
NOT_OFFERED = {
    "/create": "add an entry to models.toml on the server",
    "/copy": "run `simonlm pull MODEL --as NAME` on the server",
    "/delete": "run `simonlm rm MODEL` on the server",
    "/push": "upload the GGUF to Hugging Face",
    "/blobs/{digest}": "run `simonlm pull FILE.gguf --as NAME` on the server",
}
describe = partial(openapi.describe, Json, error=openapi.OllamaError)


def ollama_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["Ollama"])

    async def load_or_unload(
        http: Request, body: RunBody | EmbedBody, name: str
    ) -> tuple[str, str]:
        """Returns the model's name, and what was done."""
        if body.keep_alive == 0:
            return (await service.unload(name)).name, "unload"
        status = await replies.while_connected(http, service.load(name, body.keep_alive))
        return status.name, "load"

    async def generate(http: Request, kind: type[OllamaChatBody] | type[GenerateBody]) -> Response:
        body, request = await read_body(http, kind, settings, lambda b: (b, b.to_request()))
        is_chat = kind is OllamaChatBody
        if request:
            return await replies.respond(http, request, OllamaWriter(is_chat), service, settings)
        name, reason = await load_or_unload(http, body, body.model or DEFAULT)
        reply = OllamaWriter(is_chat, name).body() | {"done": True, "done_reason": reason}
        return Response(line(reply), media_type="application/json")

    async def embed_texts(http: Request, kind: type[EmbedBody]) -> Json:
        began = time.monotonic()
        body, query = await read_body(http, kind, settings, lambda b: (b, b.to_query_or_load()))
        if not query:
            name, _ = await load_or_unload(http, body, service.name_for(body.model, Embed.needs))
            return {"model": name, "embeddings": []}
        answer = await replies.ask(http, query, body.model, service)
        return {
            "model": answer.model,
            "embeddings": body.vectors(answer),
            "total_duration": nanoseconds(1000 * (time.monotonic() - began)),
            "prompt_eval_count": answer.value.tokens,
            **replies.warnings_field(answer),
        }

    @router.post("/chat", **describe(OllamaChatBody, NDJSON))
    async def chat(http: Request) -> Response:
        """A chat's next message. With no messages, the model is loaded or unloaded."""
        return await generate(http, OllamaChatBody)

    @router.post("/generate", **describe(GenerateBody, NDJSON))
    async def complete(http: Request) -> Response:
        """The answer to one prompt. With no prompt, the model is loaded or unloaded."""
        return await generate(http, GenerateBody)

    @router.post("/embed", **describe(EmbedBody))
    async def embed(http: Request) -> Response:
        """A vector of unit length for each text."""
        return json_response(await embed_texts(http, EmbedBody))

    @router.post("/embeddings", **describe(OneEmbeddingBody))
    async def embed_one(http: Request) -> Response:
        """The older form of `/api/embed`, for one `prompt`."""
        reply = await embed_texts(http, OneEmbeddingBody)
        return json_response({"embedding": next(iter(reply.pop("embeddings")), []), **reply})

    @router.head("/tags", include_in_schema=False)
    @router.get("/tags", **describe())
    async def tags() -> Response:
        """The models and routes that can answer with no download."""
        await service.read_headers()
        statuses = (service.status_when_ready(card.name) for card in service.cards())
        usable = [s for s in statuses if s.ready and Capability.RERANKING not in s.capabilities]
        return JSONResponse({"models": [models.tag(status) for status in usable]})

    @router.get("/ps", **describe())
    async def ps() -> Response:
        """The loaded models."""
        loaded = [s for s in service.cards(True) if s.state == "loaded" and not s.route]
        return JSONResponse({"models": [models.running(status) for status in loaded]})

    @router.post("/show", **describe(ModelBody))
    async def show(http: Request) -> Response:
        """A model's capabilities and context length. Nothing is loaded or downloaded."""
        name = await read_body(http, ModelBody, settings, lambda body: body.model or DEFAULT)
        status, entry, description = await replies.while_connected(http, service.describe(name))
        if not status.ready:  # Ollama's clients pull a model when they get a 404.
            raise UnknownModel(f"{status.name} is not downloaded; pull it first", "model")
        return JSONResponse(models.show(status, entry, description))

    @router.head("/version", include_in_schema=False)
    @router.get("/version", **describe())
    async def version() -> Response:
        """The version of Ollama whose API this is."""
        return JSONResponse({"version": OLLAMA_VERSION})

    @router.post("/pull", **describe(PullBody, NDJSON))
    async def pull(http: Request) -> Response:
        """Download a listed model or, with `pull_any_model`, one from Hugging Face."""
        body = await read_body(http, PullBody, settings, lambda body: body)
        reports = service.pull(body.model)

        async def wait() -> None:
            async for _ in reports:
                pass

        if not body.stream:
            await replies.while_connected(http, wait())
            return JSONResponse({"status": "success"})
        # An unknown name fails before the first report, and so with an HTTP status.
        first = await replies.while_connected(http, anext(reports, None))

        async def lines() -> AsyncIterator[bytes]:
            async with aclosing(reports):
                try:
                    if first:
                        yield _progress_line(body.model, first)
                    async for progress in reports:
                        yield _progress_line(body.model, progress)
                    yield line({"status": "success"})
                except SimonError as error:
                    yield line(error_body(error))

        return StreamingResponse(lines(), media_type=NDJSON)

    for path, advice in NOT_OFFERED.items():
        methods = ["POST", "DELETE", "HEAD"]
        router.add_api_route(path, _refusal(path, advice), methods=methods, include_in_schema=False)
    return router


def _refusal(path: str, advice: str) -> Callable[[], Awaitable[Response]]:
    async def refuse() -> Response:
        raise NotOffered(f"SimonLM doesn't offer /api/{path.split('/')[1]}; {advice}")

    return refuse


def _progress_line(name: str, progress: Progress) -> bytes:
    if not progress.total:
        return line({"status": progress.stage})
    digest = f"sha256:{hashlib.sha256(name.encode()).hexdigest()}"  # Clients key their bars by it.
    counts = {"total": progress.total, "completed": progress.done}
    return line({"status": f"pulling {name}", "digest": digest, **counts})


OLLAMA = Dialect(ollama_routes, error_body, path_prefixes=("/api/",))
