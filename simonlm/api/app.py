"""The HTTP application: routes, guards, and the shape of every failure."""

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from simonlm.api.guards import Guards, allowed_origins
from simonlm.api.openai.errors import error_response
from simonlm.api.openai.routes import openai_routes
from simonlm.api.replies import MODEL, SKIPPED, TRUNCATED
from simonlm.api.search import search_routes
from simonlm.api.tasks import task_routes
from simonlm.errors import SimonError
from simonlm.service.service import Service
from simonlm.settings import Settings


def create_app(service: Service, settings: Settings) -> FastAPI:
    app = FastAPI(title="SimonLM", openapi_url=None)
    app.include_router(openai_routes(service, settings))
    app.include_router(task_routes(service, settings))
    app.include_router(search_routes(service))

    @app.get("/health")
    async def health() -> Response:
        if service.ready_with is None:
            return JSONResponse({"status": "loading"}, 503, {"Retry-After": "1"})
        return JSONResponse({"status": "ok", "model": service.ready_with})

    @app.get("/")
    async def root() -> Response:
        return JSONResponse({"status": "online"})

    for kind in (SimonError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(Guards, settings=settings)
    if origins := allowed_origins(settings):
        # Outside the guards: a preflight carries no key, and a page must be able to read a 401.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[MODEL, SKIPPED, TRUNCATED, "Retry-After"],
        )
    return app


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, SimonError):
        return error_response(error)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    if not isinstance(error, HTTPException):
        return error_response(SimonError("something went wrong; the server's log has the details"))
    unknown = SimonError(
        f"there is no {request.method} {request.scope['path']:.200}; "
        "chat is POST /v1/chat/completions, so a client's base URL ends in /v1"
    )
    unknown.status, unknown.code = error.status_code, "unknown_route"
    return error_response(unknown)
