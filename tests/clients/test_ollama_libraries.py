"""Ollama's Python library and LangChain's, against a real server on Ollama's port."""

from typing import Literal

import pytest
from pydantic import BaseModel

from tests.support.server import Server, user

pytestmark = pytest.mark.heavy

QUESTION = "What colour is the lamp in the hall? Use the tool."


class Lamp(BaseModel):
    room: Literal["hall", "attic"]
    lit: bool


def lamp_colour(room: str) -> str:
    """Tell the colour of a room's lamp."""
    return f"The lamp in the {room} is purple."


@pytest.fixture(scope="module")
def smollm3_url(smollm3, tmp_path_factory):
    """Ollama's API can't force a call, so a round trip needs a model that was trained on tools."""
    with Server(tmp_path_factory.mktemp("tools"), smollm3, "--n-ctx=2048").ready() as running:
        yield running.url


def test_ollama_lists_streams_parses_and_embeds(apps_server):
    import ollama

    client, greedy = ollama.Client(apps_server.ollama_url), {"temperature": 0, "num_predict": 40}
    assert "tiny:latest" in [model.model for model in client.list().models]
    assert client.show("tiny").modelinfo["llama.context_length"] == 8192
    assert client.pull("tiny").status == "success"
    parts = client.chat("tiny", user("What is the capital of France?"), stream=True, options=greedy)
    assert "Paris" in "".join(part.message.content for part in parts)
    assert any(model.expires_at and model.size for model in client.ps().models)
    reply = client.generate("tiny", QUESTION, format=Lamp.model_json_schema(), options=greedy)
    assert Lamp.model_validate_json(reply.response)
    assert [len(v) for v in client.embed("minilm", ["a", "b"], dimensions=8).embeddings] == [8, 8]
    with pytest.raises(ollama.ResponseError, match="there is no model") as error:
        client.chat("nope", user("Hi"))
    assert error.value.status_code == 404


def test_ollama_finishes_a_tool_round_trip_and_thinks(smollm3_url):
    import ollama

    client, messages = ollama.Client(smollm3_url), user(QUESTION)
    asked = {
        "tools": [lamp_colour],
        "think": False,
        "options": {"temperature": 0, "num_predict": 60},
    }
    calling = client.chat("default", messages, **asked).message
    result = lamp_colour(**calling.tool_calls[0].function.arguments)
    messages += [calling, {"role": "tool", "content": result, "tool_name": "lamp_colour"}]
    assert "purple" in client.chat("default", messages, **asked).message.content
    options = {"temperature": 0, "num_predict": 24}
    assert client.chat(
        "default", user("Is 91 prime?"), think=True, options=options
    ).message.thinking


def test_langchain_streams_parses_and_embeds(apps_server):
    from langchain_ollama import ChatOllama, OllamaEmbeddings

    at = {"base_url": apps_server.ollama_url, "validate_model_on_init": True}
    chat = ChatOllama(model="tiny", temperature=0, num_predict=40, num_ctx=2048, **at)
    assert "Paris" in "".join(
        part.content for part in chat.stream("What is the capital of France?")
    )
    assert isinstance(chat.with_structured_output(Lamp).invoke(QUESTION), Lamp)
    assert len(OllamaEmbeddings(model="minilm", **at).embed_documents(["a", "b"])[1]) == 384


def test_langchain_finishes_a_tool_round_trip(smollm3_url):
    from langchain_core.tools import tool
    from langchain_ollama import ChatOllama

    chat = ChatOllama(
        model="default", base_url=smollm3_url, temperature=0, reasoning=False, num_predict=60
    )
    chat = chat.bind_tools([lamp := tool(lamp_colour)])
    calling = chat.invoke(QUESTION)
    assert "purple" in chat.invoke([QUESTION, calling, lamp.invoke(calling.tool_calls[0])]).content
