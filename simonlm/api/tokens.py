"""`POST /tokenize` and `/detokenize`, under the field names of both llama-server and vLLM."""

from fastapi import APIRouter, Request
from pydantic import AliasChoices, Field, StrictInt
from starlette.responses import Response

from simonlm.api import openapi, replies
from simonlm.api.body import read_body
from simonlm.api.encoding import json_response
from simonlm.api.field_table import TOKENIZING
from simonlm.queries import Detokenize, Tokenize
from simonlm.service.service import Service
from simonlm.settings import Settings
from simonlm.wire import Many, Wire


class TokenizeBody(Wire, extra="allow"):
    content: str = Field(validation_alias=AliasChoices("content", "prompt", "text"))
    model: str | None = None
    add_special: bool = Field(
        False, validation_alias=AliasChoices("add_special", "add_special_tokens")
    )


class DetokenizeBody(Wire):
    tokens: Many[StrictInt]
    model: str | None = None


def token_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(tags=["Tokens"])

    @router.post("/tokenize", **openapi.describe(openapi.Tokens, TokenizeBody))
    async def tokenize(http: Request) -> Response:
        """A text's token ids. Control tokens in the text are parsed as control tokens."""
        body = await read_body(http, TokenizeBody, settings, lambda body: body)
        ignored = TOKENIZING.check(body.model_extra)
        query = Tokenize(body.content, body.add_special, warnings=ignored)
        answer = await replies.ask(http, query, body.model, service)
        reply = {"model": answer.model, "tokens": answer.value, "count": len(answer.value)}
        return json_response(reply | replies.warnings_field(answer))

    @router.post("/detokenize", **openapi.describe(openapi.Detokenized, DetokenizeBody))
    async def detokenize(http: Request) -> Response:
        """The text of token ids."""
        body = await read_body(http, DetokenizeBody, settings, lambda body: body)
        answer = await replies.ask(http, Detokenize(tuple(body.tokens)), body.model, service)
        reply = {"model": answer.model, "content": answer.value, "prompt": answer.value}
        return json_response(reply | replies.warnings_field(answer))

    return router
