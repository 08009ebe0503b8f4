"""The HTTP application: routes, guards, and the shape of every failure."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, PlainTextResponse, Response

from simonlm.api import shapes
from simonlm.api.access_control import LONGEST_ORIGIN, AccessControl, origin_pattern
from simonlm.api.anthropic.routes import anthropic_routes
from simonlm.api.description import add_bodies
from simonlm.api.failures import error_response
from simonlm.api.openai.models import model_routes
from simonlm.api.openai.routes import openai_routes
from simonlm.api.page.routes import page_routes
from simonlm.api.replies import MODEL, SKIPPED, TRUNCATED, UNFORESEEN
from simonlm.api.request_log import REQUEST_ID, RequestLog
from simonlm.api.search import search_routes
from simonlm.api.tasks import task_routes
from simonlm.api.tokens import token_routes
from simonlm.errors import NotFound, SimonError
from simonlm.service.service import Service
from simonlm.settings import Settings


class _Cors(CORSMiddleware):
    def is_allowed_origin(self, origin: str) -> bool:
        """As the guards judge it: Safari writes an extension's id in upper case."""
        return len(origin) <= LONGEST_ORIGIN and super().is_allowed_origin(origin.lower())


def create_app(service: Service, settings: Settings) -> FastAPI:
    # From a CDN, the script of /docs would run beside the chat page's history.
    app = FastAPIOffline(title="SimonLM", version=version("simonlm"), redoc_url=None)
    for routes in (openai_routes, anthropic_routes, task_routes, token_routes):
        app.include_router(routes(service, settings))
    for router in (model_routes(service), search_routes(service), page_routes(settings)):
        app.include_router(router)

    @app.get("/health", responses={200: {"model": shapes.Health}, 503: {"model": shapes.Health}})
    async def health() -> Response:
        """503 until the start-up model can answer."""
        if service.ready_with is None:
            return JSONResponse({"status": "loading"}, 503, {"Retry-After": "1"})
        return JSONResponse({"status": "ok", "model": service.ready_with})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(
            generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    add_bodies(app)
    for kind in (SimonError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(AccessControl, settings=settings)
    if pattern := origin_pattern(settings):
        # Outside the guards: a preflight carries no key, and a page must be able to read a 401.
        app.add_middleware(
            _Cors,
            allow_origins=["*"] if "*" in settings.allowed_origins else [],
            allow_origin_regex=pattern,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[MODEL, SKIPPED, TRUNCATED, REQUEST_ID, "Retry-After"],
        )
    app.add_middleware(RequestLog)
    return app


async def _explain(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, SimonError):
        return error_response(error, path)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    if not isinstance(error, HTTPException):
        return error_response(SimonError(UNFORESEEN), path)
    unknown = NotFound(
        f"there is no {request.method} {path:.200}; chat is POST /v1/chat/completions, so an "
        "OpenAI client's base URL ends in /v1. /docs lists the routes"
    )
    unknown.status, unknown.code = error.status_code, "unknown_route"
    response = error_response(unknown, path)
    response.headers.update(error.headers or {})
    return response
