"""`GET /v1/models`."""

import time

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from simonlm.api import shapes
from simonlm.api.description import described
from simonlm.service.cards import ModelCard
from simonlm.service.service import Service

STARTED = int(time.time())


def model_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/models", tags=["OpenAI"])

    @router.get("", **described(shapes.Models))
    async def list_models() -> Response:
        """Every model and route, with its state."""
        return JSONResponse({"object": "list", "data": [describe(c) for c in service.cards()]})

    @router.get("/{name:path}", **described(shapes.Model))
    async def get_model(name: str) -> Response:
        """One model or route."""
        return JSONResponse(describe(service.card(name)))

    return router


def describe(card: ModelCard) -> shapes.Model:
    progress = card.progress
    return {
        "id": card.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "simonlm",
        "context_length": card.n_ctx,
        "max_input_tokens": card.n_ctx and card.n_ctx - 1,
        "max_output_tokens": card.max_output,
        "state": card.state,
        "progress": {"done": progress.done, "total": progress.total} if progress else None,
        "problem": card.problem or None,
        "aliases": list(card.aliases),
        "route": list(card.route),
        "requests": card.jobs,
        "on_gpu": card.on_gpu,
        "embeddings": card.embeds,
    }
