"""The OpenAI routes."""

import time

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from simonlm.api import replies
from simonlm.api.body import read_body
from simonlm.api.openai.chat_reply import ChatReply
from simonlm.api.openai.chat_request import ChatBody
from simonlm.service.cards import ModelCard
from simonlm.service.service import Service
from simonlm.settings import Settings


def openai_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(prefix="/v1")
    created = int(time.time())

    @router.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        body = await read_body(http, ChatBody, settings)
        request = body.to_request()
        writer = ChatReply(request, body.stream_options.include_usage)
        return await replies.answer(http, request, writer, service, settings)

    @router.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [describe(c) for c in service.cards()]})

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> Response:
        return JSONResponse(describe(service.card(name)))

    def describe(card: ModelCard) -> dict[str, object]:
        return {
            "id": card.name,
            "object": "model",
            "created": created,
            "owned_by": "simonlm",
            "context_length": card.n_ctx,
            "max_input_tokens": card.n_ctx and card.n_ctx - 1,
            "max_output_tokens": card.max_output,
            "state": card.state,
            "progress": card.progress
            and {"done": card.progress.done, "total": card.progress.total},
            "problem": card.problem or None,
            "aliases": card.aliases,
            "route": card.route,
            "requests": card.jobs,
            "on_gpu": card.on_gpu,
        }

    return router
