"""Every real template shows the whole of each tool, as the rendered prompt tells."""

import json
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from scripts import upstream
from simonlm.chat.template import Template, TemplateRejected
from simonlm.chat.tools.definitions import shown_definition, tool_definition
from simonlm.request import Schema, Tool
from tests.support.conversation import called, chat_for, prepare, prompt_text, result, tool
from tests.support.scripted import ByteVocabulary
from tests.support.vocabularies import template

BYTES = ByteVocabulary()
GEMMA, GPT_OSS = "google-gemma-4-31B-it", "openai-gpt-oss-120b"


class Speed(StrEnum):
    SLOW = "snail"
    FAST = "hare"


class Address(BaseModel):
    """Where parcels go."""

    street: str = Field(description="With its number")
    postcode: Annotated[str, Field(pattern="^ZIP[0-9]+$")]
    type: Literal["cottage", "warehouse"]


class Box(BaseModel):
    grams: int = Field(ge=8881, description="Gross weight")
    contents: list["Box"]


class Crate(BaseModel):
    boxes: list[Box]


class Item(BaseModel):
    sender_reference: str
    customs_code: str
    count: int


class Parcel(BaseModel):
    """A shipment."""

    to: Address = Field(description="The recipient")
    speed: Speed | None
    description: str = Field(description="The note's body")
    goods: list[Item]
    floor: Literal[7771, 7772]
    attempts: int = 6661
    insurer: Literal["lloyds"]
    labels: dict[str, Literal["fragile", "upright"]]
    route: list[list[Literal["ferry", "lorry"]]]
    when: Annotated[int, Field(description="Unix seconds")] | Literal["asap"]
    corner: tuple[Literal["left", "right"], Annotated[int, Field(le=9991)]]
    required: bool | None = Field(None, description="Needs a signature")


FACTS = [
    *("street", "With its number", "postcode", "ZIP[0-9]", "cottage", "warehouse", "The recipient"),
    *("Where parcels go", "snail", "hare", "s body", "grams", "8881", "Gross weight", "contents"),
    *(
        "7771",
        "6661",
        "sender_reference",
        "customs_code",
        "lloyds",
        "fragile",
        "ferry",
        "Unix seconds",
        "asap",
        "right",
        "9991",
        "A shipment",
    ),
    *("Needs a signature", "Ships it", "Tells the time"),
]
SHIP = {"name": "ship", "description": "Ships it.", "parameters": Parcel.model_json_schema()}
PACK = {"name": "pack", "description": "Packs.", "parameters": Crate.model_json_schema()}
TOOLS = [{"type": "function", "function": each} for each in (SHIP, PACK)]
TOOLS += [tool("clock", description="Tells the time.")]
QUESTION = {"role": "user", "content": "Send it."}
HISTORIES = [
    [QUESTION],
    [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        called(("a", "clock", "{}")),
        result("a", "9"),
    ],
]


def prompt(name, tools, messages=(QUESTION,)):
    chat = chat_for(template(name), BYTES, 2**20)
    return prompt_text(prepare(chat, list(messages), tools=tools, tool_choice="auto"), BYTES)


def is_for_chat(name):
    """A few templates are for speech or translation, and refuse even a plain message."""
    try:
        return bool(prompt(name, []))
    except TemplateRejected:
        return False


@pytest.mark.heavy
def test_every_template_shows_all_of_a_pydantic_tool():
    names = [path.stem for path in (upstream.source() / "models/templates").glob("*.jinja")]
    names = list(filter(is_for_chat, names))
    missing = {
        (name, fact)
        for name in names
        for text in [prompt(name, TOOLS, history) for history in HISTORIES]
        for fact in FACTS
        if fact not in text
    }
    assert len(names) > 70 and not missing


def test_a_reference_and_an_optional_type_take_the_templates_own_form():
    gemma, gpt_oss = prompt(GEMMA, TOOLS).replace('<|"|>', "'"), prompt(GPT_OSS, TOOLS)
    assert "speed:{enum:['snail','hare'],nullable:true,type:'STRING'}" in gemma
    assert "street:{description:'With its number',type:'STRING'}" in gemma
    assert 'speed: "snail" | "hare"' in gpt_oss and "to: {" in gpt_oss


@pytest.mark.parametrize("name", [GEMMA, GPT_OSS, "Qwen3-Coder", "Qwen-Qwen3-0.6B"])
def test_a_tool_that_the_template_shows_whole_is_left_as_it_is(name):
    fields = {"unit": {"type": "string", "enum": ["C", "F"], "description": "The unit."}}
    fields["days"] = {"type": "array", "items": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": ["unit"]}
    plain = Tool("weather", "Forecasts.", Schema(schema | {"additionalProperties": False}))
    assert shown_definition(plain, Template(template(name), "", "")) == tool_definition(plain)


def test_references_that_double_at_each_level_do_not_blow_up_the_prompt():
    def pair(level):
        return {"type": "object", "properties": {k: {"$ref": f"#/$defs/{level}"} for k in "ab"}}

    definitions = {str(n): pair(n + 1) for n in range(30)} | {"30": {"enum": ["bottom"]}}
    doubling = Tool("f", "", Schema(pair(0) | {"$defs": definitions}))
    shown = json.dumps(shown_definition(doubling, Template(template(GEMMA), "", "")))
    assert "bottom" in shown and len(shown) < 3 * len(json.dumps(doubling.parameters.body))


def test_a_new_day_hides_no_keyword(monkeypatch):
    def shown(minimum):
        schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": minimum}}}
        bounded = Tool("f", "", Schema(schema))
        return shown_definition(bounded, Template(template(GPT_OSS), "", ""))

    class Later(datetime):
        @classmethod
        def now(cls):
            return datetime(2040, 1, 1)

    assert 'Schema: {\\"minimum\\":1}' in json.dumps(shown(1))
    monkeypatch.setattr("simonlm.chat.template.datetime", Later)
    assert 'Schema: {\\"minimum\\":2}' in json.dumps(shown(2))
