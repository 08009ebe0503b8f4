"""A file's content decides what it is, and text in any encoding reads as it was written."""

import asyncio
import base64

import pytest

from scripts.pictures import drawn, saved
from simonlm.errors import BadRequest
from simonlm.service import file_reading
from tests.api.test_compat_fields import chat
from tests.support.media import HEIC, file_part, image_part, pdf, text_part
from tests.support.office import docx, package
from tests.support.server import user

SVG = '<svg xmlns="http://www.w3.org/2000/svg"><text>hi</text></svg>'


def read(*parts, earlier=()):
    request = chat(messages=[*earlier, *user(list(parts))])
    return asyncio.run(file_reading.with_files_read(request))


def text_and_warnings(data, media_type="text/plain"):
    request = read(file_part(data, "a.csv", media_type))
    return request.messages[0].text.removeprefix("a.csv\n"), request.warnings


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"a;b\r\n1;2\r\n", "a;b\n1;2\n"),
        ("Größe".encode("utf-8-sig"), "Größe"),
        ("Größe".encode("utf-16"), "Größe"),
        ("Cafe costs 12".encode("utf-16-le"), "Cafe costs 12"),
        ("Größe: 12 €, Привет ".encode() + b"\xe6\x97", "Größe: 12 €, Привет \ufffd"),
        (b"ok\n" * 100_000 + "Größe".encode(), "ok\n" * 100_000 + "Größe"),
        ("\x1b[31mÉchec\x1b[0m".encode(), "\x1b[31mÉchec\x1b[0m"),
        (b"BMW and MZ make motorcycles", "BMW and MZ make motorcycles"),
        (b"A PDF is %PDF-1.7 to %%EOF", "A PDF is %PDF-1.7 to %%EOF"),
        (b"up\n" + bytes(99) + b"up again", "up\n" + "\0" * 99 + "up again"),
        (b"x ~{<:Ky2;S{#,~} +AGEAYg-", "x ~{<:Ky2;S{#,~} +AGEAYg-"),
    ],
    ids=lambda value: ascii(value[-12:]),
)
def test_unicode_is_read_without_a_warning(data, text):
    assert text_and_warnings(data) == (text, ())


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        ("品名,数量\nりんご,3\n", "cp932", "CP932"),
        ("miasto;cena\nŁódź;12 zł\n", "cp1250", "Windows-1250"),
        ("Привет, мир", "cp1251", "Windows-1251"),
        ("It’s “fine”, for €5\n", "cp1252", "Windows-1252"),
    ],
)
def test_another_encoding_is_detected_and_named(text, encoding, named):
    found, (warning,) = text_and_warnings(text.encode(encoding))
    assert found == text and f"`a.csv` isn't Unicode, and was read as {named}" in warning


@pytest.mark.parametrize(
    ("text", "encoding", "charset"),
    [
        ("Café – 12 €", "cp1252", "ISO-8859-1"),
        ("①\\2", "cp932", '"Shift_JIS"'),
        ("一二三", "utf-16-le", "utf-16le"),
        ("é", "utf-8-sig", "utf-8"),
        ("é", "utf-8", "unknown-8bit"),
    ],
)
def test_a_declared_charset_wins(text, encoding, charset):
    assert text_and_warnings(text.encode(encoding), f"text/csv; charset={charset}") == (text, ())


def test_a_charset_that_doesnt_fit_is_warned_of():
    _, (warning,) = text_and_warnings("りんご".encode("cp932"), "text/csv;charset=utf-8")
    assert "`a.csv` has bytes that aren't utf-8" in warning


@pytest.mark.parametrize(
    "label", ["video/mp2t", "application/vnd.ms-excel", "application/x-sh", "image/svg+xml", ""]
)
def test_text_is_text_under_any_label(label):
    assert text_and_warnings(SVG.encode(), label) == (SVG, ())


def test_text_in_place_of_a_picture_is_warned_of():
    request = read(image_part(b"404 Not Found"))
    assert request.messages[0].text == "404 Not Found"
    assert "is no picture or PDF" in request.warnings[0]


@pytest.mark.parametrize(
    ("data", "kind", "media_type"),
    [
        (saved(drawn("A"), "JPEG"), "image", "image/jpeg"),
        (saved(drawn("A"), "TIFF"), "image", "image/tiff"),
        (HEIC, "image", "image/heic"),
        (pdf("Hi"), "pdf", "application/pdf"),
        (b"\r\n" + pdf("Hi"), "pdf", "application/pdf"),
    ],
    ids=["JPEG", "TIFF", "HEIC", "PDF", "PDF after a blank line"],
)
def test_a_picture_or_a_pdf_is_known_under_any_label(data, kind, media_type):
    for part in (file_part(data, "a.txt", "text/plain;charset=utf-8"), image_part(data)):
        (attachment,) = read(part).messages[0].content
        assert attachment.kind == kind and attachment.url.startswith(f"data:{media_type};base64,")


def test_a_files_text_stands_where_the_file_did_and_is_kept_from_search():
    (message,) = read(text_part("See"), file_part(b"1,2", "a.csv"), text_part("Sum?")).messages
    assert message.text == "See\na.csv\n1,2\nSum?" and message.has_documents


def test_an_error_names_the_file_and_an_earlier_bad_file_blocks_nothing():
    broken = file_part(docx()[:300], "May report.docx")
    with pytest.raises(BadRequest, match=r"^`May report\.docx`: it is damaged"):
        read(broken)
    (warning,) = read(text_part(), earlier=user([broken])).warnings
    assert warning.startswith("`May report.docx` was left out")


def test_a_path_in_place_of_content_is_refused():
    with pytest.raises(BadRequest, match="not its path"):
        read({"type": "image", "image": "/home/me/cats.png"})


def test_the_limit_on_characters_is_spent_on_the_newest_files(monkeypatch):
    monkeypatch.setattr(file_reading, "MAX_CHARACTERS", 5)
    request = read(file_part(b"new", "b"), earlier=user([file_part(b"old", "a")]))
    assert request.messages[1].text == "b\nnew"
    assert request.warnings[0].startswith("`a` was left out: the files have over 5 characters")


@pytest.mark.parametrize(
    ("data", "label"),
    [(docx(), "application/pdf"), ("Rent りんご 500".encode("cp932"), "text/csv")],
)
def test_every_dialect_gives_the_model_the_same_file(server, data, label):
    encoded = base64.b64encode(data).decode()
    file = {"file_data": f"data:{label};base64,{encoded}"}
    source = {"type": "base64", "media_type": label, "data": encoded}

    def post(route, **body):
        return server.http.post(route, json={"model": "tiny", **body}).json()

    ollama = {"messages": [user("")[0] | {"images": [encoded]}], "options": {"num_predict": 1}}
    chatted = server.chat(messages=user([{"type": "file", "file": file}]), max_tokens=1)
    counts = {
        chatted["usage"]["prompt_tokens"],
        post("/v1/responses/input_tokens", input=user([{"type": "input_file", **file}]))[
            "input_tokens"
        ],
        post("/v1/messages/count_tokens", messages=user([{"type": "document", "source": source}]))[
            "input_tokens"
        ],
        post("/api/chat", stream=False, **ollama)["prompt_eval_count"],
    }
    (count,) = counts
    assert count > server.chat("Rent", max_tokens=1)["usage"]["prompt_tokens"]


def test_a_file_of_no_known_kind_is_refused_by_its_name(server):
    response = server.post(messages=user([file_part(package({"a": "b"}), "all.zip", "text/plain")]))
    assert response.status_code == 400
    assert "`all.zip`: it is no type of file that we read" in response.json()["error"]["message"]
