"""The OpenAI routes that reach a model."""

import asyncio
from contextlib import suppress
from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from simonlm.api import replies, shapes
from simonlm.api.body import read_body
from simonlm.api.description import described
from simonlm.api.openai.chat_reply import ChatReply
from simonlm.api.openai.chat_request import ChatBody
from simonlm.api.openai.completions import CompletionBody, CompletionReply
from simonlm.api.openai.embeddings import EmbeddingsBody
from simonlm.api.openai.responses_reply import ResponseReply
from simonlm.api.openai.responses_request import ResponsesBody
from simonlm.api.openai.responses_store import ResponseStore
from simonlm.errors import HistoryNotHeld, NotFound
from simonlm.request import Json
from simonlm.service.service import Service
from simonlm.settings import Settings


def openai_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    store = ResponseStore(settings.response_store_bytes)

    @router.post("/chat/completions", **described(shapes.ChatCompletion, ChatBody))
    async def chat_completions(http: Request) -> Response:
        """A chat completion, whole or streamed."""
        body = await read_body(http, ChatBody, settings)
        request = body.to_request()
        writer = ChatReply(request, body.stream_options.include_usage)
        return await replies.answer(http, request, writer, service, settings)

    @router.post("/completions", **described(shapes.Completion, CompletionBody))
    async def completions(http: Request) -> Response:
        """The continuation of a prompt, or what goes between it and `suffix`."""
        body = await read_body(http, CompletionBody, settings)
        request = body.to_request()
        writer = CompletionReply(request, body.stream_options.include_usage)
        return await replies.answer(http, request, writer, service, settings)

    @router.post("/embeddings", **described(shapes.Embeddings, EmbeddingsBody, streams=False))
    async def embeddings(http: Request) -> Response:
        """A vector of unit length for each text."""
        body = await read_body(http, EmbeddingsBody, settings)
        answer = await replies.ask(http, body.to_query(), body.model, service)
        return await asyncio.to_thread(lambda: JSONResponse(body.reply(answer)))

    @router.post("/responses", **described(shapes.Response, ResponsesBody))
    async def responses(http: Request) -> Response:
        """A response, whole or streamed."""
        body = await read_body(http, ResponsesBody, settings)
        history = store.history(body.previous_response_id, body.input)
        keep = partial(store.put, history) if body.store else lambda _: None
        writer = ResponseReply(body, keep, history)
        return await replies.answer(http, body.to_request(history), writer, service, settings)

    @router.get("/responses/{response_id}", **described(shapes.Response))
    async def get_response(response_id: str) -> Response:
        """One of the latest responses."""
        return JSONResponse(stored(response_id))

    @router.delete("/responses/{response_id}", **described(shapes.Deleted))
    async def delete_response(response_id: str) -> Response:
        """Forget a response."""
        store.remove(stored(response_id)["id"])
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    def stored(response_id: str) -> Json:
        with suppress(HistoryNotHeld):
            if response := store.get(response_id, "response_id").response:
                return response
        raise NotFound(f"{response_id!r:.100} is not among the latest responses; check the id")

    return router
