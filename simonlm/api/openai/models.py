"""`GET /v1/models`."""

from datetime import UTC, datetime

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from simonlm.api import shapes
from simonlm.api.description import described
from simonlm.service.model_status import ModelStatus
from simonlm.service.service import Service

STARTED = datetime.now(UTC).replace(microsecond=0)


def model_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/models", tags=["OpenAI"])

    @router.get("", **described(shapes.Models))
    async def list_models() -> Response:
        """Every model and route, with its state."""
        models = [describe(card) for card in service.cards()]
        one_page = {"has_more": False, "first_id": models[0]["id"], "last_id": models[-1]["id"]}
        return JSONResponse({"object": "list", "data": models, **one_page})

    @router.get("/{name:path}", **described(shapes.Model))
    async def get_model(name: str) -> Response:
        """One model or route."""
        return JSONResponse(describe(service.card(name)))

    return router


def describe(card: ModelStatus) -> shapes.Model:
    progress = card.progress
    return {
        "id": card.name,
        "object": "model",
        "created": int(STARTED.timestamp()),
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
        # Anthropic's SDK reads the same route, and expects these.
        "type": "model",
        "display_name": card.name,
        "created_at": STARTED.isoformat(),
        "lifecycle": "active",
        "max_tokens": card.max_output,
    }
