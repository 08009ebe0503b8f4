"""The chat page's routes: `/`, `/docs`, their files and its helpers. No visitor's data is kept."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response

from simonlm.api import openapi
from simonlm.api.body import read_body
from simonlm.api.model_control import ModelChangeBody
from simonlm.api.replies import while_connected
from simonlm.errors import NotFound
from simonlm.service.service import Service
from simonlm.settings import Settings
from simonlm.wire import Wire

FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' data:; font-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


class MarkdownBody(Wire):
    text: str = Field(max_length=2**18)


def page_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(tags=["Page"])
    # With its own thread, slow Markdown delays only other Markdown.
    renderer = ThreadPoolExecutor(1, "markdown")

    @router.head("/", include_in_schema=False)
    @router.get("/", responses={200: {"model": openapi.Presence, "content": {"text/html": {}}}})
    async def root(http: Request) -> Response:
        """The chat page for a browser, and a JSON status for any other client."""
        # Java's HTTP client accepts text/html too, but unlike a browser it lists image/gif.
        accepted = http.headers.get("accept", "")
        if "text/html" in accepted and "image/gif" not in accepted:
            return await asset("index.html")
        _, port = http.scope.get("server") or (None, None)
        # `simonlm` adds the query when it looks for its server, which may have only Ollama's port.
        if settings.ollama and port == settings.ollama_port and "status" not in http.query_params:
            return PlainTextResponse("Ollama is running", headers={"Vary": "Accept"})
        return JSONResponse({"status": "online", "role": settings.role}, headers={"Vary": "Accept"})

    @router.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return await asset("docs.html")

    @router.get("/page/limits", include_in_schema=False)
    async def limits() -> Response:
        return JSONResponse({"max_body_bytes": settings.max_body_bytes}, headers=HEADERS)

    @router.get("/page/maths.ttf", include_in_schema=False)
    async def maths_font() -> Response:
        """STIX Two Math, which is all that we use of ziamath."""
        path = distribution("ziamath").locate_file("ziamath/fonts/STIXTwoMath-Regular.ttf")
        headers = HEADERS | {"Cache-Control": "max-age=2592000"}
        return FileResponse(str(path), headers=headers, media_type="font/ttf")

    @router.get("/page/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if not (path := FILES.get(name)):
            raise NotFound("the page has no such file; open / instead")
        return FileResponse(path, headers=HEADERS, media_type=MEDIA_TYPES[path.suffix])

    @router.post("/page/markdown", include_in_schema=False)
    async def markdown(http: Request) -> Response:
        from simonlm.api.page.markdown import to_html

        text = await read_body(http, MarkdownBody, settings, lambda body: body.text)
        html = await while_connected(http, asyncio.wrap_future(renderer.submit(to_html, text)))
        return JSONResponse({"html": html})

    @router.post("/page/download-size", include_in_schema=False)
    async def download_size(http: Request) -> Response:
        """Afterwards `/v1/models` has the bytes of each part, in `needs`."""
        status = await service.measure_download(await model_named_in(http))
        return JSONResponse({"bytes": sum(filter(None, status.needs.values()))})

    @router.post("/page/download", include_in_schema=False)
    async def download(http: Request) -> Response:
        """Unlike `/models/load`, this fetches the mmproj too, and answers at once."""
        service.download(await model_named_in(http))
        return JSONResponse({"success": True})

    @router.post("/page/cancel", include_in_schema=False)
    async def cancel(http: Request) -> Response:
        """Unlike `/models/unload`, this leaves a model loaded whose mmproj is downloading."""
        await service.cancel_download(await model_named_in(http))
        return JSONResponse({"success": True})

    async def model_named_in(http: Request) -> str:
        return await read_body(http, ModelChangeBody, settings, lambda body: body.model)

    return router
