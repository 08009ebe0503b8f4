"""`POST /cache/erase`, which takes requests' text out of the prefix cache by their `cache_tag`."""

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import JSONResponse, Response

from simonlm.api import openapi
from simonlm.api.body import read_body
from simonlm.api.fields import CacheTag
from simonlm.service.cache_erasure import erase_tags
from simonlm.settings import Settings
from simonlm.wire import Many, Wire


class EraseBody(Wire):
    tags: Many[CacheTag] = Field(min_length=1, max_length=1000)


def cache_routes(settings: Settings) -> APIRouter:
    router = APIRouter(prefix="/cache", tags=["Cache"])

    @router.post("/erase", **openapi.describe(openapi.Erased, EraseBody))
    async def erase(http: Request) -> Response:
        """Erase from memory and disk what was sent with any of these values of `cache_tag`."""
        tags = await read_body(http, EraseBody, settings, lambda body: body.tags)
        return JSONResponse({"files": await erase_tags(tags, settings)})

    return router
