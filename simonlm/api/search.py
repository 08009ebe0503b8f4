"""`GET /web-search`: the results that a chat request would be given."""

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from simonlm.api import shapes
from simonlm.api.description import described
from simonlm.service.service import Service


def search_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Search"])

    @router.get("/web-search", **described(shapes.SearchResults))
    async def web_search(q: str = "") -> Response:
        """The top results for `q`, which has 1 to 500 characters."""
        results = await service.search.results(q)
        return JSONResponse({"query": q, "results": [vars(source) for source in results]})

    return router
