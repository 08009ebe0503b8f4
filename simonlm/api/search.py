"""`GET /web-search`: the results that a chat request would be given."""

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from simonlm.service.service import Service


def search_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/web-search")
    async def web_search(q: str = "") -> Response:
        results = await service.search.results(q)
        return JSONResponse({"query": q, "results": [vars(source) for source in results]})

    return router
