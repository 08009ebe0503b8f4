"""An id for each request, and one line in the log. Neither a query nor a body is ever in it."""

import logging
import re
import secrets
import time
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from simonlm.service.metrics import log_fields

log = logging.getLogger(__name__)

REQUEST_ID = "X-Request-Id"
POLLED = re.compile(r"/(health|metrics|page/.*)?")


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get(REQUEST_ID, "")
        request_id = (
            given if re.fullmatch(r"[\w.-]{1,64}", given, re.ASCII) else secrets.token_hex(8)
        )
        path, began = quote(scope["path"][:200]), time.monotonic()
        noted = {"id": request_id, "method": scope["method"], "path": path, "status": 500}
        log_fields.set(noted)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                noted["status"] = message["status"]
                # The second is the name that Anthropic's SDK reads.
                MutableHeaders(scope=message).update(
                    {REQUEST_ID: request_id, "Request-Id": request_id}
                )
            await send(message)

        try:
            return await self._app(scope, receive, send_with_id)
        finally:
            noted["ms"] = round(1000 * (time.monotonic() - began))
            polled = POLLED.fullmatch(path) or scope["query_string"] == b"poll"
            line = " ".join(f"{key}={value}" for key, value in noted.items() if value != "")
            log.log(logging.DEBUG if polled else logging.INFO, "%s", line, extra={"facts": noted})
