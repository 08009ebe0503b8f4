"""The OpenAI routes that reach a model."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from simonlm.api import replies, shapes
from simonlm.api.body import read_body
from simonlm.api.description import described
from simonlm.api.encoding import json_response
from simonlm.api.openai.chat_reply import ChatReply
from simonlm.api.openai.chat_request import ChatBody
from simonlm.api.openai.completions import CompletionBody, CompletionReply
from simonlm.api.openai.embeddings import EmbeddingsBody
from simonlm.api.openai.responses_routes import responses_routes
from simonlm.request import ChatRequest
from simonlm.service.service import Service
from simonlm.settings import Settings


def openai_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])

    def prepare_chat(body: ChatBody) -> tuple[ChatRequest, ChatReply]:
        request, usage = body.to_request(settings.web_search), body.stream_options.include_usage
        return request, ChatReply(request, usage, body.custom_tools, body.wants_function_call)

    def prepare_completion(body: CompletionBody) -> tuple[ChatRequest, CompletionReply]:
        request = body.to_request()
        return request, CompletionReply(request, body.stream_options.include_usage)

    @router.post("/chat/completions", **described(shapes.ChatCompletion, ChatBody))
    async def chat_completions(http: Request) -> Response:
        """A chat completion, whole or streamed."""
        request, writer = await read_body(http, ChatBody, settings, prepare_chat)
        return await replies.answer(http, request, writer, service, settings)

    @router.post("/completions", **described(shapes.Completion, CompletionBody))
    async def completions(http: Request) -> Response:
        """The continuation of a prompt, or what goes between it and `suffix`."""
        request, writer = await read_body(http, CompletionBody, settings, prepare_completion)
        return await replies.answer(http, request, writer, service, settings)

    @router.post("/embeddings", **described(shapes.Embeddings, EmbeddingsBody, streams=False))
    async def embeddings(http: Request) -> Response:
        """A vector of unit length for each text."""
        body, query = await read_body(http, EmbeddingsBody, settings, lambda b: (b, b.to_query()))
        answer = await replies.ask(http, query, body.model, service)
        return json_response(body.reply(answer) | replies.warnings_of(answer))

    router.include_router(responses_routes(service, settings))
    return router
