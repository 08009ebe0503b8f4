"""`/`, its assets, and the rendering of its Markdown. The server keeps nothing of a visitor."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import FileResponse, JSONResponse, Response

from simonlm.api import shapes
from simonlm.api.body import read_body
from simonlm.api.replies import while_connected
from simonlm.errors import NotFound
from simonlm.settings import Settings
from simonlm.wire import Wire

FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


class MarkdownBody(Wire):
    text: str = Field(max_length=2**18)


def page_routes(settings: Settings) -> APIRouter:
    router = APIRouter(tags=["Page"])
    renderer = ThreadPoolExecutor(1, "markdown")  # A queue of slow texts holds up only other texts.

    @router.head("/", include_in_schema=False)
    @router.get("/", responses={200: {"model": shapes.Presence, "content": {"text/html": {}}}})
    async def root(http: Request) -> Response:
        """The chat page for a browser, and a sign of life for any other client."""
        # Java's own client lists text/html too, but no browser's second choice.
        accepted = http.headers.get("accept", "")
        if "text/html" in accepted and "image/gif" not in accepted:
            return await asset("index.html")
        return JSONResponse({"status": "online", "role": settings.role}, headers={"Vary": "Accept"})

    @router.get("/page/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if not (path := FILES.get(name)):
            raise NotFound("the page has no such file; open / instead")
        return FileResponse(path, headers=HEADERS, media_type=TYPES[path.suffix])

    @router.post("/page/markdown", include_in_schema=False)
    async def markdown(http: Request) -> Response:
        from simonlm.api.page.markdown import to_html

        text = await read_body(http, MarkdownBody, settings, lambda body: body.text)
        html = await while_connected(http, asyncio.wrap_future(renderer.submit(to_html, text)))
        return JSONResponse({"html": html})

    return router
