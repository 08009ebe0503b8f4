"""The Anthropic routes."""

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from simonlm.api import replies, shapes
from simonlm.api.anthropic.reply import MessageReply
from simonlm.api.anthropic.request import MessagesBody
from simonlm.api.body import read_body
from simonlm.api.description import described
from simonlm.queries import Count
from simonlm.request import ChatRequest
from simonlm.service.service import Service
from simonlm.settings import Settings

PREFIX = "/v1/messages"


def anthropic_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(prefix=PREFIX, tags=["Anthropic"])

    def prepare(body: MessagesBody) -> tuple[ChatRequest, MessageReply]:
        request = body.to_request(settings.web_search)
        shows_search = request.web_search and any(tool.is_search for tool in body.tools)
        return request, MessageReply(request, body.thinking.display != "omitted", shows_search)

    @router.post("", **described(shapes.Message, MessagesBody, error=shapes.AnthropicError))
    async def messages(http: Request) -> Response:
        """A message, whole or streamed."""
        request, writer = await read_body(http, MessagesBody, settings, prepare)
        return await replies.answer(http, request, writer, service, settings)

    @router.post(
        "/count_tokens",
        **described(shapes.TokenCount, MessagesBody, shapes.AnthropicError, streams=False),
    )
    async def count_tokens(http: Request) -> Response:
        """The length of the prompt that the messages and tools make."""
        request = await read_body(http, MessagesBody, settings, MessagesBody.to_request)
        answer = await replies.ask(http, Count(request), request.model, service)
        return JSONResponse({"input_tokens": answer.value} | replies.warnings_of(answer))

    return router
