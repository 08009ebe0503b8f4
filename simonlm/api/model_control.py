"""`POST /models/load` and `/models/unload`, with llama-server's body and `success` field."""

from typing import Literal

from pydantic import Field
from typing_extensions import TypedDict

from simonlm.api.handlers import ApiRequest, Routes
from simonlm.service.model_status import ModelState, ModelStatus
from simonlm.wire import Wire

routes = Routes("Models")


class ModelChangeBody(Wire):
    model: str = Field(min_length=1)


class ModelChange(TypedDict):
    success: Literal[True]
    model: str
    state: ModelState
    requests: int


@routes.add("POST /models/load")
async def load(http: ApiRequest[ModelChangeBody]) -> ModelChange:
    """Answers when the model has loaded, or as soon as it has begun to download."""
    body = await http.parse()
    return _reply(await http.service.load(body.model))


@routes.add("POST /models/unload")
async def unload(http: ApiRequest[ModelChangeBody]) -> ModelChange:
    """Cancels a download or a load. A busy model unloads when its replies have ended."""
    body = await http.parse()
    return _reply(await http.service.unload(body.model))


def _reply(status: ModelStatus) -> ModelChange:
    return {"success": True, "model": status.name, "state": status.state, "requests": status.jobs}
