"""A new API with its own stream and error formats needs only to be listed in `app.py`."""

import asyncio
import json
from typing import ClassVar

import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from simonlm import events
from simonlm.api import app, replies
from simonlm.api.body import BodyFormat
from simonlm.api.dialect import Dialect
from simonlm.api.encoding import json_line
from simonlm.api.handlers import ApiRequest, Routes
from simonlm.errors import Unavailable
from simonlm.request import ChatRequest, Message
from simonlm.service.service import Service
from simonlm.settings import Settings
from simonlm.wire import Wire
from tests.support.events import REPLY_EVENTS

NDJSON = "application/x-ndjson"
HEARTBEAT = {"text": ""}


def line(value):
    return f"{json_line(value)}\n".encode()


def error_body(error) -> dict:
    return {"error": str(error)}


class NdjsonBody(Wire):
    prompt: str


class NdjsonWriter:
    media_type = NDJSON
    has_large_final_chunks = False

    def first_chunk(self, first):
        return line({"model": first.model})

    def chunk(self, event):
        if isinstance(event, events.Text):
            return line({"text": event.text})
        return line({"done": True}) if isinstance(event, events.Done) else b""

    def error_chunk(self, error):
        return line(error_body(error))

    def heartbeat(self):
        return line(HEARTBEAT)


routes = Routes("Lines")


@routes.add("POST /lines/chat", media_type=NDJSON)
async def chat(http: ApiRequest[NdjsonBody]) -> dict | Response:
    request = ChatRequest((Message("user", (await http.parse()).prompt),), streamed=True)
    return await replies.respond(http, request, NdjsonWriter())


class TextBody(Wire):
    body_format: ClassVar = BodyFormat(
        "text/plain", lambda data, content_type, _: {"number": data.decode(), "type": content_type}
    )
    number: int
    type: str


@routes.add("POST /lines/echo")
async def echo(http: ApiRequest[TextBody]) -> dict:
    return (await http.parse()).model_dump()


async def slow_reply(request):
    yield REPLY_EVENTS[0]
    await asyncio.sleep(0.3)
    if request.messages[0].text == "fail":
        raise Unavailable("the model stopped")
    for event in REPLY_EVENTS[1:]:
        yield event


@pytest.fixture
def http(monkeypatch):
    dialect = Dialect(error_body, path_prefixes=("/lines/",))
    monkeypatch.setattr(app, "DIALECTS", (*app.DIALECTS, dialect))
    monkeypatch.setattr(app, "ROUTES", (*app.ROUTES, routes))
    settings = Settings(cache_dir="cache", heartbeat_seconds=0.05)
    service = Service(settings)
    monkeypatch.setattr(service, "chat", slow_reply)
    return TestClient(app.create_app(service, settings), "http://localhost:8000")


@pytest.mark.parametrize(
    ("prompt", "last_lines"),
    [("Hi", [{"text": "Yes."}, {"done": True}]), ("fail", [{"error": "the model stopped"}])],
)
def test_a_reply_its_heartbeats_and_its_error_stream_as_ndjson(http, prompt, last_lines):
    response = http.post("/lines/chat", json={"prompt": prompt})
    assert response.headers["Content-Type"] == NDJSON
    lines = [json.loads(text) for text in response.text.splitlines()]
    assert HEARTBEAT in lines
    assert [each for each in lines if each != HEARTBEAT] == [{"model": "m"}, *last_lines]


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/lines/chat", {}, 400),
        ("/lines/chat", {"Origin": "https://other.example"}, 403),
        ("/lines/unknown", {}, 404),
    ],
)
def test_an_error_from_shared_code_has_the_format_of_the_paths_dialect(http, path, headers, status):
    response = http.post(path, json={}, headers=headers)
    assert response.status_code == status
    assert isinstance(response.json()["error"], str)
    assert "code" in http.post("/v1/chat/completions", json={}, headers=headers).json()["error"]


def test_the_openapi_description_gives_the_dialects_stream_type(http):
    operation = http.get("/openapi.json").json()["paths"]["/lines/chat"]["post"]
    assert set(operation["responses"]["200"]["content"]) == {"application/json", NDJSON}


def test_a_body_with_its_own_format_is_parsed_validated_and_described(http):
    headers = {"Content-Type": "text/plain; charset=ascii"}
    echoed = http.post("/lines/echo", content="7", headers=headers).json()
    assert echoed == {"number": 7, "type": headers["Content-Type"]}
    refused = http.post("/lines/echo", content="seven", headers=headers)
    assert refused.status_code == 400 and "number" in refused.json()["error"]
    operation = http.get("/openapi.json").json()["paths"]["/lines/echo"]["post"]
    assert set(operation["requestBody"]["content"]) == {"text/plain"}
