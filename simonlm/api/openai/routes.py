"""The routes of OpenAI's API, `/v1/models` included. Responses has its own module."""

from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from simonlm.api import openapi, replies
from simonlm.api.body import read_body
from simonlm.api.dialect import Dialect
from simonlm.api.encoding import SSE, json_response
from simonlm.api.openai.chat_reply import ChatWriter, error_body
from simonlm.api.openai.chat_request import ChatBody
from simonlm.api.openai.completions import CompletionBody, CompletionWriter
from simonlm.api.openai.embeddings import EmbeddingsBody
from simonlm.api.openai.prompt_batch import MAX_RUNNING, batched
from simonlm.api.openai.responses_routes import responses_routes
from simonlm.capabilities import Capability
from simonlm.request import ChatRequest, Raw
from simonlm.service.model_status import ModelStatus
from simonlm.service.service import Service
from simonlm.settings import Settings

STARTED_AT = datetime.now(UTC).replace(microsecond=0)


def openai_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])

    def prepare_chat(body: ChatBody) -> tuple[ChatRequest, ChatWriter]:
        request, usage = body.to_request(settings.web_search), body.stream_options.include_usage
        return request, ChatWriter(request, usage, body.custom_tools, body.wants_function_call)

    def prepare_completion(body: CompletionBody) -> tuple[ChatRequest, list[Raw], CompletionWriter]:
        request, prompts = body.to_request(), body.prompts
        whole = replace(request, n=request.n * len(prompts))
        return request, prompts, CompletionWriter(whole, body.stream_options.include_usage)

    @router.post("/chat/completions", **openapi.describe(openapi.ChatCompletion, ChatBody, SSE))
    async def chat_completions(http: Request) -> Response:
        """A chat completion, whole or streamed."""
        request, writer = await read_body(http, ChatBody, settings, prepare_chat)
        return await replies.respond(http, request, writer, service, settings)

    @router.post("/completions", **openapi.describe(openapi.Completion, CompletionBody, SSE))
    async def completions(http: Request) -> Response:
        """The continuation of each prompt, or what goes between it and `suffix`."""
        request, prompts, writer = await read_body(
            http, CompletionBody, settings, prepare_completion
        )
        at_once = min(MAX_RUNNING, settings.max_waiting + 1)
        chat = partial(batched, service.chat, prompts, at_once) if len(prompts) > 1 else None
        return await replies.respond(http, request, writer, service, settings, chat)

    @router.post("/embeddings", **openapi.describe(openapi.Embeddings, EmbeddingsBody))
    async def embeddings(http: Request) -> Response:
        """A vector of unit length for each text."""
        body, query = await read_body(http, EmbeddingsBody, settings, lambda b: (b, b.to_query()))
        answer = await replies.ask(http, query, body.model, service)
        reply = body.reply(answer) | replies.warnings_field(answer)
        return json_response(reply, replies.answer_headers(answer))

    @router.get("/models", **openapi.describe(openapi.Models))
    async def list_models(hidden: str = "") -> Response:
        """Every model and fallback route, with its state. `hidden=true` adds the hidden models."""
        await service.read_headers()
        models = [_model_object(status) for status in service.cards(hidden == "true")]
        one_page = {"has_more": False, "first_id": models[0]["id"], "last_id": models[-1]["id"]}
        return JSONResponse({"object": "list", "data": models, **one_page})

    @router.get("/models/{name:path}", **openapi.describe(openapi.Model))
    async def get_model(name: str) -> Response:
        """One model or fallback route."""
        await service.read_headers()
        return JSONResponse(_model_object(service.card(name)))

    router.include_router(responses_routes(service, settings))
    return router


def _model_object(status: ModelStatus) -> openapi.Model:
    progress: openapi.DownloadProgress | None = None
    if report := status.progress:
        progress = {"done": report.done, "total": report.total, "part": status.progress_of}
    return {
        "id": status.name,
        "object": "model",
        "created": int(STARTED_AT.timestamp()),
        "owned_by": "simonlm",
        "context_length": status.n_ctx,
        "max_input_tokens": status.n_ctx and status.n_ctx - 1,
        "max_output_tokens": status.max_output,
        "state": status.state,
        "needs": status.needs,
        "progress": progress,
        "problem": status.problem or None,
        "aliases": list(status.aliases),
        "route": list(status.route),
        "answering": status.answering or None,
        "requests": status.jobs,
        "on_gpu": status.on_gpu,
        "embeddings": Capability.EMBEDDINGS in status.capabilities,
        "reranks": Capability.RERANKING in status.capabilities,
        "vision": Capability.VISION in status.capabilities,
        "branches": list(status.branches),
        "meta": _meta(status),
        "memory_bytes": status.memory_bytes,
        "seconds_to_unload": status.seconds_to_unload,
        # Anthropic's SDK calls the same route, and expects the fields below.
        "type": "model",
        "display_name": status.name,
        "created_at": STARTED_AT.isoformat(),
        "lifecycle": "active",
        "max_tokens": status.max_output,
    }


def _meta(status: ModelStatus) -> dict[str, int]:
    """llama-server's description of a model, as far as it is known."""
    meta = {"n_ctx": status.expected_n_ctx} if status.expected_n_ctx else {}
    if info := status.info:
        meta |= {"n_ctx_train": info.n_ctx_train, "n_embd": info.width}
        meta |= {"n_params": info.parameters, "size": info.weight_bytes}
    return meta


# The empty prefix makes this the error format of every path that no other dialect has.
OPENAI = Dialect(openai_routes, error_body, path_prefixes=("",))
