"""`POST /models/load` and `/models/unload`, with llama-server's body and `success` field."""

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import JSONResponse, Response

from simonlm.api import openapi
from simonlm.api.body import read_body
from simonlm.service.model_status import ModelStatus
from simonlm.service.service import Service
from simonlm.settings import Settings
from simonlm.wire import Wire


class ModelChangeBody(Wire):
    model: str = Field(min_length=1)


def model_control_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(prefix="/models", tags=["Models"])

    @router.post("/load", **openapi.describe(openapi.ModelChange, ModelChangeBody))
    async def load(http: Request) -> Response:
        """Answers when the model has loaded, or as soon as it has begun to download."""
        body = await read_body(http, ModelChangeBody, settings, lambda body: body)
        return _reply(await service.load(body.model))

    @router.post("/unload", **openapi.describe(openapi.ModelChange, ModelChangeBody))
    async def unload(http: Request) -> Response:
        """Cancels a download or a load. A busy model unloads when its replies have ended."""
        body = await read_body(http, ModelChangeBody, settings, lambda body: body)
        return _reply(await service.unload(body.model))

    return router


def _reply(status: ModelStatus) -> Response:
    reply: openapi.ModelChange = {
        "success": True,
        "model": status.name,
        "state": status.state,
        "requests": status.jobs,
    }
    return JSONResponse(reply)
