"""The routes that llama-server has beside OpenAI's, except tokens.py's and rerank.py's."""

from dataclasses import replace
from functools import partial
from importlib.metadata import version

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import JSONResponse, Response

from simonlm.api import openapi, replies
from simonlm.api.body import read_body
from simonlm.api.compat_fields import with_compat_fields
from simonlm.api.dialect import Dialect
from simonlm.api.encoding import SSE, json_response
from simonlm.api.llama_server.completion import (
    InfillBody,
    LlamaCompletionBody,
    LlamaServerWriter,
    error_body,
)
from simonlm.api.messages import WireMessage, to_messages
from simonlm.api.tools import WireTool, to_tools, with_search_tool
from simonlm.api.vectors import EmbeddingFields
from simonlm.capabilities import Capability
from simonlm.catalogue.catalogue import DEFAULT
from simonlm.queries import Render
from simonlm.request import ChatRequest, Json
from simonlm.service.service import Service
from simonlm.settings import Settings
from simonlm.wire import Many, Wire

PATHS = ("/completion", "/infill", "/embedding", "/apply-template", "/props")
describe = partial(openapi.describe, Json | list[Json], error=Json)


class TemplateBody(Wire, extra="allow"):
    messages: Many[WireMessage] = Field(min_length=1)
    tools: Many[WireTool] = Field([])
    model: str | None = None

    def to_query(self) -> Render:
        tools, warnings = to_tools(self.tools)
        request = ChatRequest(to_messages(self.messages), tools=tools, warnings=warnings)
        request = with_search_tool(request, self.tools, may_search=False)
        return Render(with_compat_fields(request, self.model_extra))


def llama_server_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(tags=["llama-server"])

    async def complete(
        http: Request, kind: type[LlamaCompletionBody] | type[InfillBody]
    ) -> Response:
        body, request = await read_body(http, kind, settings, lambda b: (b, b.to_request()))
        writer = LlamaServerWriter(request, body.response_fields)
        return await replies.respond(http, request, writer, service, settings)

    @router.post("/completion", **describe(LlamaCompletionBody, SSE))
    async def completion(http: Request) -> Response:
        """The continuation of a prompt, with no template."""
        return await complete(http, LlamaCompletionBody)

    @router.post("/infill", **describe(InfillBody, SSE))
    async def infill(http: Request) -> Response:
        """The code that goes between a prefix and a suffix."""
        return await complete(http, InfillBody)

    @router.post("/embeddings", include_in_schema=False)
    @router.post("/embedding", **describe(EmbeddingFields))
    async def embedding(http: Request) -> Response:
        """A list that holds one vector, for each text in `content`."""
        body, query = await read_body(http, EmbeddingFields, settings, lambda b: (b, b.to_query()))
        answer = await replies.ask(http, query, body.model, service)
        rows = [{"index": n, "embedding": [each]} for n, each in enumerate(body.vectors(answer))]
        return json_response(rows, replies.answer_headers(answer))

    @router.post("/apply-template", **describe(TemplateBody))
    async def apply_template(http: Request) -> Response:
        """The prompt that a chat would be given as."""
        body, query = await read_body(http, TemplateBody, settings, lambda b: (b, b.to_query()))
        answer = await replies.ask(http, query, body.model, service)
        answer = replace(answer, warnings=answer.warnings + query.request.warnings)
        return json_response({"prompt": answer.value} | replies.warnings_field(answer))

    @router.get("/props", **describe())
    async def props(model: str = DEFAULT) -> Response:
        """A model's context length, template and defaults. Nothing is loaded or downloaded."""
        status, entry, description = await service.describe(model)
        sampling = {k: v for k, v in vars(entry.sampling).items() if v is not None}
        parameters = {"n_predict": entry.max_tokens or -1, **sampling}
        return JSONResponse(
            {
                "default_generation_settings": {
                    "n_ctx": status.expected_n_ctx,
                    "params": parameters,
                },
                "total_slots": status.parallel or settings.parallel or 1,
                "model_alias": status.name,
                "model_path": status.name,  # The server's own paths are no client's business.
                "chat_template": (description and description.template) or "",
                "chat_template_caps": dict.fromkeys(
                    ["supports_tools", "supports_tool_calls"], True
                ),
                "modalities": {"vision": Capability.VISION in status.capabilities, "audio": False},
                "build_info": f"SimonLM {version('simonlm')}",
                "is_sleeping": status.state != "loaded",
            }
        )

    return router


LLAMA_SERVER = Dialect(llama_server_routes, error_body, path_prefixes=PATHS)
