"""What an upstream is sent of a request's images, audio and files."""

import base64
import io
from pathlib import Path

import pytest
from PIL import Image

from scripts.pictures import drawn, saved
from simonlm.api.replies import gather
from simonlm.errors import BadRequest, NoVision
from tests.api.test_compat_fields import chat, message
from tests.service.upstream.test_upstream import with_service
from tests.support.conversation import called, result
from tests.support.media import HEIC, file_part, image_part, pdf, pdf_part, text_part
from tests.support.office import docx
from tests.support.server import user
from tests.support.upstream import UpstreamStandIn, as_json, saying

IMAGE = image_part("HI", detail="low")
LLAMA_SERVERS_REFUSAL = as_json({"error": {"message": "image input is not supported"}}, 500)


@pytest.fixture
def far():
    with UpstreamStandIn() as stand_in:
        Path("models.toml").write_text(
            "".join(f'[models.{name}]\nurl = "{stand_in.url}"\n' for name in ("far", "other"))
            + f'[models.blind]\nurl = "{stand_in.url}"\nvision = false\n'
            '[routes]\ndefault = "far"\nall = ["blind", "far", "other"]'
        )
        yield stand_in


def send(request):
    return with_service(lambda service: gather(service.chat(request)))


def text_only(body):
    has_parts = any(isinstance(turn["content"], list) for turn in body["messages"])
    return LLAMA_SERVERS_REFUSAL if has_parts else saying()


def test_images_audio_and_files_are_sent_as_they_came(far):
    parts = [
        text_part("One"),
        IMAGE,
        image_part("https://example.org/a.png"),
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "mp3"}},
        pdf_part(pdf("Hi")),
        {"type": "file", "file": {"file_id": "file-1"}},
        text_part("two"),
    ]
    send(chat(messages=[*user(parts), called(("", "look", "{}")), result("", [IMAGE])]))
    asked, _, answered, shown = far.bodies[0]["messages"]
    assert asked["content"] == parts and answered["content"] == "(attached below)"
    assert shown == {"role": "user", "content": [IMAGE]}


def test_another_dialects_image_is_sent_in_openais_form(far):
    url = IMAGE["image_url"]["url"]
    source = {"type": "base64", "media_type": "image/jpeg", "data": url.partition(",")[2]}
    send(message(messages=user([{"type": "image", "source": source}])))
    assert far.bodies[0]["messages"][0]["content"] == [image_part(url)]


def test_an_office_file_is_sent_as_text_and_heic_and_tiff_as_jpegs(far):
    tiff = saved(drawn("A", (40, 20)), "TIFF", save_all=True, append_images=[drawn("B", (30, 20))])
    send(chat(messages=user([file_part(docx()), file_part(HEIC), file_part(tiff)])))
    text, *images = far.bodies[0]["messages"][0]["content"]
    assert "| Rent | 500 |  |" in text["text"]
    encoded = (each["image_url"]["url"].removeprefix("data:image/jpeg;base64,") for each in images)
    sizes = [Image.open(io.BytesIO(base64.b64decode(e)), formats=["JPEG"]).size for e in encoded]
    assert sizes == [(160, 90), (40, 20), (30, 20)]


def test_a_file_url_is_not_passed_on(far):
    with pytest.raises(BadRequest, match="only `data:` and `http`"):
        send(chat(messages=user([image_part("file:///picture.png")])))
    assert not far.bodies


def test_a_route_passes_over_upstreams_that_cant_see(far):
    far.reply = lambda body: LLAMA_SERVERS_REFUSAL if body["model"] == "far" else saying()
    send(chat(model="all", messages=user([IMAGE])))
    assert [body["model"] for body in far.bodies] == ["far", "other"]
    with pytest.raises(NoVision, match="name smolvlm-256m"):
        send(chat(model="far", messages=user([IMAGE])))


def test_a_model_that_has_refused_an_image_is_not_the_one_suggested(far):
    Path("models.toml").write_text(f'[models.far]\nurl = "{far.url}"\nvision = true')
    far.reply = LLAMA_SERVERS_REFUSAL
    with pytest.raises(NoVision, match="name smolvlm-256m"):
        send(chat(model="far", messages=user([IMAGE])))


def test_an_upstream_that_refuses_media_gets_a_pdfs_text_and_placeholders(far):
    far.reply = text_only
    asked = [*user([pdf_part(pdf("The code is 5521."))]), called(("c", "look", "{}"))]
    reply = send(chat(messages=[*asked, result("c", [IMAGE])]))
    question, _, answered = far.bodies[1]["messages"]
    assert '<page number="1">\nThe code is 5521.\n</page>' in question["content"]
    assert "can't read" in answered["content"] and "was left out" in reply.done.warnings[0]


def test_a_tools_screenshot_alone_sends_no_chat_to_an_upstream_that_is_only_taken_to_see(far):
    screenshot = [*user("Look."), called(("c", "look", "{}")), result("c", [IMAGE])]
    follow_up = [*user([IMAGE]), {"role": "assistant", "content": "Hi."}, *user("And?")]
    for messages in (screenshot, follow_up):
        send(chat(model="all", messages=messages))
    assert [body["model"] for body in far.bodies] == ["blind", "far"]
