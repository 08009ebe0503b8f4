"""The FastAPI application: the list of dialects, the other routes, and the middleware."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, PlainTextResponse, Response

from simonlm.api import openapi, replies
from simonlm.api.access_control import MAX_ORIGIN_CHARACTERS, AccessControl, origin_pattern
from simonlm.api.anthropic.routes import ANTHROPIC
from simonlm.api.cache import cache_routes
from simonlm.api.dialect import error_response
from simonlm.api.llama_server.routes import LLAMA_SERVER
from simonlm.api.model_control import model_control_routes
from simonlm.api.ollama.routes import OLLAMA
from simonlm.api.openai.routes import OPENAI
from simonlm.api.page.routes import page_routes
from simonlm.api.request_log import REQUEST_ID_HEADER, RequestLog
from simonlm.api.rerank import rerank_routes
from simonlm.api.tasks import task_routes
from simonlm.api.tokens import token_routes
from simonlm.errors import NotFound, SimonError
from simonlm.service.service import Service
from simonlm.settings import Settings

DIALECTS = (OPENAI, ANTHROPIC, OLLAMA, LLAMA_SERVER)


class _Cors(CORSMiddleware):
    def is_allowed_origin(self, origin: str) -> bool:
        """Match as `AccessControl` does, in lower case: Safari capitalises extension ids."""
        return len(origin) <= MAX_ORIGIN_CHARACTERS and super().is_allowed_origin(origin.lower())


def create_app(service: Service, settings: Settings) -> FastAPI:
    # Serve Swagger UI ourselves: a CDN's script could read the chat page's history.
    app = FastAPIOffline(title="SimonLM", version=version("simonlm"), docs_url=None, redoc_url=None)
    for dialect in DIALECTS:
        app.include_router(dialect.routes(service, settings))
    app.include_router(task_routes(service, settings))
    app.include_router(token_routes(service, settings))
    app.include_router(rerank_routes(service, settings))
    app.include_router(model_control_routes(service, settings))
    app.include_router(cache_routes(settings))
    app.include_router(page_routes(service, settings))

    @app.get("/web-search", tags=["Search"], **openapi.describe(openapi.SearchResults))
    async def web_search(q: str = "") -> Response:
        """The top results for `q`, which has 1 to 500 characters."""
        results = await service.search.results(q)
        return JSONResponse({"query": q, "results": [vars(source) for source in results]})

    @app.get("/health", responses={code: {"model": openapi.Health} for code in (200, 503)})
    async def health() -> Response:
        """503 until the start-up model can answer."""
        if service.ready_with is None:
            return JSONResponse({"status": "loading"}, 503, {"Retry-After": "1"})
        return JSONResponse({"status": "ok", "model": service.ready_with})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Metrics in Prometheus's text format."""
        text = generate_latest(service.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    openapi.add_request_bodies(app)
    for kind in (SimonError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle_error)
    app.add_middleware(AccessControl, settings=settings, dialects=DIALECTS)
    if pattern := origin_pattern(settings):
        # CORS wraps access control: a preflight has no key, and a page must be able to read a 401.
        app.add_middleware(
            _Cors,
            allow_origins=["*"] if "*" in settings.allowed_origins else [],
            allow_origin_regex=pattern,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[*replies.HEADERS, REQUEST_ID_HEADER, "Retry-After"],
        )
    app.add_middleware(RequestLog)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, SimonError):
        return error_response(error, path, DIALECTS)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    if not isinstance(error, HTTPException):
        return error_response(SimonError(replies.INTERNAL_ERROR), path, DIALECTS)
    advice = "chat is POST /v1/chat/completions, so an OpenAI client's base URL ends in /v1"
    if path.startswith("/api/"):
        advice = "Ollama's chat is POST /api/chat"
    if "embed" in path:
        advice = "embeddings are POST /v1/embeddings"
    unknown = NotFound(
        f"there is no {request.method} {path:.200}; {advice}. /docs lists the routes"
    )
    unknown.status, unknown.code = error.status_code, "unknown_route"
    response = error_response(unknown, path, DIALECTS)
    response.headers.update(error.headers or {})
    return response
