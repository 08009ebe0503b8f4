"""Fuzzing: any input gives a result or a `SimonError`, never another exception."""

import json
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from scripts import models
from simonlm.api.anthropic.request import MessagesBody
from simonlm.api.body import parse_body
from simonlm.api.openai.chat_request import ChatBody
from simonlm.api.openai.responses_request import ResponsesBody
from simonlm.catalogue.entries import ModelEntry, TaskEntry
from simonlm.errors import SimonError
from simonlm.service.service import Service
from simonlm.settings import Settings
from tests.support.conversation import answer, chat_for, prepare, saying, tool
from tests.support.scripted import ByteVocabulary

BYTES = ByteVocabulary("<|im_start|>", "<|im_end|>")
MARKERS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|im_end|>",
    '{"name": "f"',
    "\n",
    "é",
    "}",
]
TEXT = st.lists(st.sampled_from(MARKERS) | st.text(max_size=3), max_size=6).map("".join)
IDS = st.sampled_from(["", "a", "b"])
KINDS = [
    "text",
    "tool_use",
    "tool_result",
    "thinking",
    "tool_reference",
    "function_call",
    "reasoning",
]
BLOCK = st.fixed_dictionaries(
    {"type": st.sampled_from([*KINDS, "function_call_output"])},
    optional=dict.fromkeys(["text", "content", "input", "arguments", "output"], TEXT)
    | dict.fromkeys(["id", "name", "call_id"], IDS),
)
CALL = st.fixed_dictionaries(
    {"id": IDS, "function": st.fixed_dictionaries({"name": IDS, "arguments": TEXT})}
)
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant", "assistant", "tool"])},
    optional={
        "content": st.none() | TEXT | st.lists(BLOCK, max_size=3),
        "tool_calls": st.lists(CALL, max_size=2),
        "tool_call_id": IDS,
    },
)
ODD_VALUES = [
    "",
    "a",
    "~nobody/x",
    "a\0b",
    "http://a",
    "http://[",
    "http://a:b",
    "http://é é/",
    "a/b",
    "{inputs}",
    -1,
    0,
    1e308,
    2**70,
    True,
    [],
    ["default"],
    [1],
]


@pytest.fixture(scope="module")
def chat(archive):
    return chat_for((archive / "models/templates/Qwen-Qwen3-0.6B.jinja").read_text(), BYTES)


@pytest.mark.heavy
@given(
    history=st.lists(MESSAGE | BLOCK, min_size=1, max_size=5),
    kind=st.sampled_from([ChatBody, MessagesBody, ResponsesBody]),
    truncation=st.sampled_from(["auto", None]),
)
def test_any_history_gives_a_prompt_or_a_clear_error(chat, history, kind, truncation):
    messages = [message for message in history if "role" in message]
    sent = json.dumps({"messages": messages, "input": history, "truncation": truncation})
    with suppress(SimonError):
        body = parse_body(sent.encode(), kind, 200)
        request = body.to_request(body.input) if kind is ResponsesBody else body.to_request()
        assert chat.prepare(0, request).job.prompt


@given(text=TEXT)
def test_no_output_of_a_model_leaks_a_marker_or_gives_an_invalid_call(chat, text):
    outcome = answer(prepare(chat, tools=[tool("f")], max_tokens=120), BYTES, saying(text, BYTES))
    assert not re.search("</?think>|<tool_call>", outcome.text)
    assert outcome.reason == "length" or all(call == ("f", "{}") for call in outcome.calls)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    table=st.sampled_from(["models", "tasks"]),
    name=st.sampled_from(["a", "default", "embeddings", "smollm2-135m", ""]),
    keys=st.dictionaries(
        st.sampled_from(
            [*ModelEntry.model_fields, *TaskEntry.model_fields, "schema", "url", "path"]
        ),
        st.sampled_from(ODD_VALUES),
        max_size=2,
    ),
)
def test_any_models_file_loads_or_gives_a_clear_error(table, name, keys):
    lines = [
        f'[{table}."{name}"]',
        *(f"{key} = {json.dumps(value)}" for key, value in keys.items()),
    ]
    Path("models.toml").write_text("\n".join(lines))
    with suppress(SimonError):
        assert Service(Settings(cache_dir=Path("cache"))).cards.all()


@pytest.mark.heavy
def test_schemathesis_gets_no_server_error(serve, smollm2, tmp_path):
    flags = ["--max-tokens=2", "--n-ctx=512", "--unknown-model=default", "--no-web-search"]
    (tmp_path / "models.toml").write_text(
        f"[models.all-minilm-l6-v2]\npath = '{models.gguf(models.MINILM)}'\n"
        f"[models.ms-marco-minilm-l6-v2]\npath = '{models.gguf(models.MS_MARCO)}'"
    )
    server = serve(smollm2, *flags).ready()
    kinds = ("status_code", "content_type", "response_schema")
    checks = ",".join(["not_a_server_error", *(f"{kind}_conformance" for kind in kinds)])
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--checks", checks, "--phases=fuzzing", "--max-examples=25", "--seed=1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in server.log, done.stdout + server.log[-3000:]
