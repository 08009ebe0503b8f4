"""`POST /tokenize` and `/detokenize`, under the field names of both llama-server and vLLM."""

from fastapi import APIRouter, Request
from pydantic import AliasChoices, Field, StrictInt
from starlette.responses import Response

from simonlm.api import replies, shapes
from simonlm.api.body import read_body
from simonlm.api.description import described
from simonlm.api.encoding import json_response
from simonlm.api.fields import refuse_unsupported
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

    @router.post("/tokenize", **described(shapes.Tokens, TokenizeBody, streams=False))
    async def tokenize(http: Request) -> Response:
        """A text's token ids. Control tokens in it are read as such."""
        body = await read_body(http, TokenizeBody, settings, lambda body: body)
        refuse_unsupported(body, {"with_pieces": (False,), "parse_special": (True,)})
        answer = await replies.ask(
            http, Tokenize(body.content, body.add_special), body.model, service
        )
        assert isinstance(answer.value, list)
        return json_response(
            {"model": answer.model, "tokens": answer.value, "count": len(answer.value)}
            | replies.warnings_of(answer)
        )

    @router.post("/detokenize", **described(shapes.Detokenized, DetokenizeBody, streams=False))
    async def detokenize(http: Request) -> Response:
        """The text of token ids."""
        body = await read_body(http, DetokenizeBody, settings, lambda body: body)
        answer = await replies.ask(http, Detokenize(tuple(body.tokens)), body.model, service)
        return json_response(
            {"model": answer.model, "content": answer.value, "prompt": answer.value}
            | replies.warnings_of(answer)
        )

    return router
