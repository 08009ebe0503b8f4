"""A Hugging Face Space: a Gradio chat at `/`, and our whole API on the same port."""

import asyncio
import html
import re
import secrets
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

import gradio
from gradio.context import LocalContext
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from simonlm import logs
from simonlm.api.app import create_app
from simonlm.errors import SimonError
from simonlm.events import Done, Reasoning, Text
from simonlm.hosts.zero_gpu import GpuEntry
from simonlm.request import ChatRequest, Message
from simonlm.service.service import Service
from simonlm.settings import Settings

History = list[dict[str, Any]]
OURS = re.compile(
    r"/+(v1/.*|health|metrics|web-search|(de)?tokenize|docs|openapi\.json|static-offline-docs/.*)/*"
)


class _Api:
    """ZeroGPU starts only through Gradio's `launch`, so we sit inside Gradio's app."""

    def __init__(self, app: ASGIApp, api: ASGIApp) -> None:
        self._gradio, self._api = app, api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not OURS.fullmatch(scope["path"]):
            return await self._gradio(scope, receive, send)
        LocalContext.request.set(gradio.Request(Request(scope)))  # ZeroGPU reads its caller here.
        return await self._api(scope, receive, send)


def launch() -> None:
    given = Settings.load()
    logs.configure(given.log_level, given.log_json)
    # The Space's proxy decides who reaches us, and gives its own Host.
    settings = given.model_copy(update={"allowed_hosts": ("*",)})
    service = Service(settings, partial(GpuEntry, settings=settings, turn=threading.Lock()))
    try:
        model = asyncio.run(service.start())
    except SimonError as error:
        raise SystemExit(f"error: {error}") from None
    key = (settings.api_key or "").encode()

    async def reply(message: str, history: History) -> AsyncIterator[list[gradio.ChatMessage]]:
        async with aclosing(_reply(service, message, history)) as states:
            async for state in states:
                yield state

    chat = gradio.ChatInterface(
        reply,
        title=model,
        chatbot=gradio.Chatbot(allow_tags=False, scale=1),
        concurrency_limit=None,
        analytics_enabled=False,
        api_visibility="private",
    )
    chat.launch(
        server_name=settings.host if "host" in given.model_fields_set else None,
        server_port=settings.port if "port" in given.model_fields_set else None,
        auth=(lambda _, password: secrets.compare_digest(password.encode(), key)) if key else None,
        auth_message="Any name will do. The password is the API key.",
        ssr_mode=False,  # Its Node server would stand between clients and our streams.
        app_kwargs={"middleware": [Middleware(_Api, api=create_app(service, settings))]},
    )


async def _reply(
    service: Service, message: str, history: History
) -> AsyncGenerator[list[gradio.ChatMessage], None]:
    """Gradio keeps each visitor's history, and hands it back."""
    said = [turn for turn in history if not (turn.get("metadata") or {}).get("title")]
    earlier = [Message(turn["role"], _text(turn["content"])) for turn in said]
    request = ChatRequest((*earlier, Message("user", message)), truncate=True)
    thoughts = answer = ""
    try:
        async with aclosing(service.chat(request)) as events:
            async for event in events:
                thoughts += event.text if isinstance(event, Reasoning) else ""
                answer += event.text if isinstance(event, Text) else ""
                for warning in event.warnings if isinstance(event, Done) else ():
                    gradio.Warning(html.escape(warning))
                folded = gradio.ChatMessage(
                    thoughts, metadata={"title": "Thoughts", "status": "done"}
                )
                yield [folded] * bool(thoughts) + [gradio.ChatMessage(answer)]
    except SimonError as error:
        raise gradio.Error(html.escape(str(error)), print_exception=False) from None


def _text(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)
