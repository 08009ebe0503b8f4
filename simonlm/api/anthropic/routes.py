"""The routes of Anthropic's Messages API."""

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from simonlm.api import openapi, replies
from simonlm.api.anthropic.reply import MessageWriter, error_body
from simonlm.api.anthropic.request import MessagesBody
from simonlm.api.body import read_body
from simonlm.api.dialect import Dialect
from simonlm.api.encoding import SSE
from simonlm.api.openapi import AnthropicError
from simonlm.api.tools import reported_search_query
from simonlm.queries import Count
from simonlm.request import ChatRequest
from simonlm.service.service import Service
from simonlm.settings import Settings

PREFIX = "/v1/messages"


def anthropic_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(prefix=PREFIX, tags=["Anthropic"])

    def prepare(body: MessagesBody) -> tuple[ChatRequest, MessageWriter]:
        request = body.to_request(settings.web_search)
        query = reported_search_query(request, body.tools)
        return request, MessageWriter(request, body.thinking.display != "omitted", query)

    @router.post("", **openapi.describe(openapi.Message, MessagesBody, SSE, AnthropicError))
    async def messages(http: Request) -> Response:
        """A message, whole or streamed."""
        request, writer = await read_body(http, MessagesBody, settings, prepare)
        return await replies.respond(http, request, writer, service, settings)

    @router.post(
        "/count_tokens", **openapi.describe(openapi.TokenCount, MessagesBody, error=AnthropicError)
    )
    async def count_tokens(http: Request) -> Response:
        """The length of the prompt that the messages and tools make."""
        request = await read_body(http, MessagesBody, settings, MessagesBody.to_request)
        answer = await replies.ask(http, Count(request), request.model, service)
        return JSONResponse({"input_tokens": answer.value} | replies.warnings_field(answer))

    return router


ANTHROPIC = Dialect(anthropic_routes, error_body, path_prefixes=(PREFIX,))
