"""The Anthropic routes."""

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from simonlm.api import replies, shapes
from simonlm.api.anthropic.reply import MessageReply
from simonlm.api.anthropic.request import MessagesBody
from simonlm.api.body import read_body
from simonlm.api.description import described
from simonlm.queries import Count
from simonlm.service.service import Service
from simonlm.settings import Settings

PREFIX = "/v1/messages"


def anthropic_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(prefix=PREFIX, tags=["Anthropic"])

    @router.post("", **described(shapes.Message, MessagesBody, error=shapes.AnthropicError))
    async def messages(http: Request) -> Response:
        """A message, whole or streamed."""
        body = await read_body(http, MessagesBody, settings)
        request = body.to_request()
        writer = MessageReply(request, shows_thoughts=body.thinking.display != "omitted")
        return await replies.answer(http, request, writer, service, settings)

    @router.post(
        "/count_tokens",
        **described(shapes.TokenCount, MessagesBody, shapes.AnthropicError, streams=False),
    )
    async def count_tokens(http: Request) -> Response:
        """The length of the prompt that the messages and tools make."""
        body = await read_body(http, MessagesBody, settings)
        answer = await replies.ask(http, Count(body.to_request()), body.model, service)
        return JSONResponse({"input_tokens": answer.value})

    return router
