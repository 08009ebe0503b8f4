"""The routes of OpenAI's Responses API."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from simonlm.api import openapi, replies
from simonlm.api.body import parse_body, read_body, run_in_parser_thread
from simonlm.api.encoding import SSE, json_response
from simonlm.api.openai.responses_reply import ResponseWriter
from simonlm.api.openai.responses_request import History, Item, ResponsesBody
from simonlm.api.openai.responses_store import (
    ResponseStore,
    StoredItem,
    StoredRecord,
    expand_item,
    new_response_id,
    tag_of,
    with_response_tags,
)
from simonlm.api.tools import reported_search_query
from simonlm.errors import BadRequest, BodyTooLarge, HistoryNotHeld, NotFound
from simonlm.queries import Count
from simonlm.request import ChatRequest
from simonlm.service.cache_erasure import erase_tags
from simonlm.service.service import Service
from simonlm.settings import Settings
from simonlm.wire import budgeted

MAX_PAGE_ITEMS = 100

Result = TypeVar("Result")
Prepare = Callable[[ResponsesBody, list[StoredItem], list[Item]], Result]


def responses_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(prefix="/responses")
    store = ResponseStore(settings.response_store_bytes)

    @router.post("", **openapi.describe(openapi.Response, ResponsesBody, SSE))
    async def responses(http: Request) -> Response:
        """A response, whole or streamed."""
        request, writer = await read_with_history(http, prepare_reply)
        return await replies.respond(http, request, writer, service, settings)

    @router.post("/input_tokens", **openapi.describe(openapi.InputTokens, ResponsesBody))
    async def count_input_tokens(http: Request) -> Response:
        """The length of the prompt that the input and tools make."""
        request = await read_with_history(http, lambda body, _, items: body.to_request(items))
        answer = await replies.ask(http, Count(request), request.model, service)
        count = {"object": "response.input_tokens", "input_tokens": answer.value}
        return JSONResponse(count | replies.warnings_field(answer))

    @router.get("/{response_id}", **openapi.describe(openapi.Response))
    async def get_response(response_id: str, stream: str = "") -> Response:
        """A stored response. Only the latest are kept."""
        if stream.lower() == "true":
            raise BadRequest("a stored response can't be streamed; leave `stream` out", "stream")
        return Response(stored_response(response_id).response, media_type="application/json")

    @router.get("/{response_id}/input_items", **openapi.describe(openapi.InputItems))
    async def list_input_items(
        response_id: str, after: str = "", limit: str = "20", order: str = "desc"
    ) -> Response:
        """A page of the items that a response was made from."""
        items = _in_order(stored_response(response_id).inputs, order, after)
        page = items[: _page_size(limit)]
        body = {
            "object": "list",
            "data": [partial(expand_item, item) for item in page],
            "first_id": page[0].id if page else None,
            "last_id": page[-1].id if page else None,
            "has_more": len(items) > len(page),
        }
        return json_response(body)

    @router.delete("/{response_id}", **openapi.describe(openapi.Deleted))
    async def delete_response(response_id: str) -> Response:
        """Delete a stored response, and erase its text from the prefix cache."""
        if not (tag := tag_of(response_id)):
            raise _not_held(response_id)
        was_held = store.remove(response_id)
        if not (await erase_tags([tag], settings) or was_held):
            raise _not_held(response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    async def read_with_history(http: Request, prepare: Prepare[Result]) -> Result:
        """Parse the body, then the stored history that it refers to, which may be far larger."""
        body, history = await read_body(http, ResponsesBody, settings, with_history)
        size = sum(len(item.json) for item in history)
        if size > settings.max_body_bytes:
            raise BodyTooLarge(
                f"`input` makes a conversation of over {settings.max_body_bytes:,} bytes; "
                "begin a new one or raise max_body_bytes"
            )

        def parse() -> Result:
            if not (body.previous_response_id or any(item.is_reference for item in body.input)):
                return prepare(body, history, body.input)
            joined = b'{"input":[%s]}' % b",".join(item.json for item in history)
            with budgeted(settings.max_json_values):
                items = parse_body(joined, History, settings.max_json_depth).input
            return prepare(body, history, items)

        return await run_in_parser_thread(http, size + http.state.body_bytes, parse)

    def with_history(body: ResponsesBody) -> tuple[ResponsesBody, list[StoredItem]]:
        return body, store.history(body.previous_response_id, body.input, settings.max_messages)

    def prepare_reply(
        body: ResponsesBody, history: list[StoredItem], items: list[Item]
    ) -> tuple[ChatRequest, ResponseWriter]:
        request = body.to_request(items, settings.web_search)
        response_id = new_response_id(body, history)
        retention = with_response_tags(request.retention, response_id, history)
        on_done = partial(store.put, history) if body.store else lambda _: None
        query = reported_search_query(request, body.tools)
        writer = ResponseWriter(body, on_done, items, query, response_id)
        return replace(request, retention=retention), writer

    def stored_response(response_id: str) -> StoredRecord:
        with suppress(HistoryNotHeld):
            if (stored := store.get(response_id, "response_id")).response:
                return stored
        raise _not_held(response_id)

    return router


def _not_held(response_id: str) -> NotFound:
    return NotFound(f"{response_id!r:.100} is not among the latest responses; check the id")


def _in_order(items: tuple[StoredItem, ...], order: str, after: str) -> tuple[StoredItem, ...]:
    if order not in ("asc", "desc"):
        raise BadRequest("`order` must be asc or desc", "order")
    items = items if order == "asc" else items[::-1]
    if not after:
        return items
    positions = {item.id: index for index, item in enumerate(items)}
    if after not in positions:
        raise BadRequest("`after` is no item of this response; use a page's `last_id`", "after")
    return items[positions[after] + 1 :]


def _page_size(limit: str) -> int:
    if limit not in map(str, range(1, MAX_PAGE_ITEMS + 1)):
        raise BadRequest(f"`limit` must be from 1 to {MAX_PAGE_ITEMS}", "limit")
    return int(limit)
