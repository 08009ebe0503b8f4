"""Office files become the text that their reader sees."""

import pytest

from simonlm.chat.media import office
from simonlm.errors import BadRequest
from tests.support.office import docx, epub, odt, package, pptx, rtf, xlsx

TICK_BOX = (
    '<w:fldChar w:fldCharType="begin"><w:ffData><w:checkBox>{}</w:checkBox></w:ffData></w:fldChar>'
    '<w:instrText>FORMCHECKBOX</w:instrText><w:fldChar w:fldCharType="end"/>'
)


@pytest.mark.parametrize("make", [docx, xlsx, pptx, odt, epub, rtf])
def test_a_cell_stays_in_its_column_and_a_power_stays_a_power(make):
    text, warnings = office.read_document(make())
    assert "| Rent | 500 |  |\n| Pay |  | 500 |" in text
    assert "10⁶" in text and not warnings


@pytest.mark.parametrize("make", [docx, odt, rtf])
def test_a_footer_is_read(make):
    text, _ = office.read_document(make())
    assert "IBAN 12" in text and "PAGE" not in text


@pytest.mark.parametrize(
    ("run", "seen"),
    [
        ('<w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>2</w:t>', "²"),
        ('<w:t>5</w:t><w:sym w:font="Symbol" w:char="F06D"/><w:t>g</w:t>', "5μg"),
        ('<w:rPr><w:rStyle w:val="up"/></w:rPr><w:t>3</w:t>', "³"),
        ('<w:sym w:font="Wingdings" w:char="F0FE"/>', "☑"),
        ("<w:t>1</w:t><w:noBreakHyphen/><w:t>2</w:t>", "1-2"),
        ("<w:rPr><w:vanish/></w:rPr><w:t>hidden</w:t>", ""),
        ('<w:rPr><w:vanish w:val="0"/></w:rPr><w:t>shown</w:t>', "shown"),
        (TICK_BOX.format('<w:default w:val="0"/><w:checked/>'), "☒"),
        (TICK_BOX.format('<w:default w:val="0"/>'), "☐"),
    ],
)
def test_words_own_characters_are_read_as_they_are_shown(run, seen):
    text, warnings = office.read_document(docx(runs=f"<w:r>{run}</w:r>"))
    assert text.startswith(f"10⁶{seen}\n") and not warnings


def test_an_unknown_symbol_is_warned_of():
    unknown = docx(runs='<w:r><w:sym w:font="Webdings" w:char="F061"/></w:r>')
    assert office.read_document(unknown)[1] == [office.SYMBOLS]


def test_rtf_has_several_ways_to_write_an_exponent():
    source = rb"{\rtf1\ansi 10{\super\f1\'96 6}, 10{\up6\fs12 6}, x{\super \u8722?3}, {\up0 7}}"
    assert office.read_document(source.replace(b"96 ", b"96"))[0] == "10⁻⁶, 10⁶, x⁻³, 7"


def test_a_formula_gives_its_saved_result_and_one_with_none_is_warned_of():
    text, warnings = office.read_document(xlsx("<c><f>6*7</f><v>42</v></c>"))
    assert "| 42 |" in text and not warnings
    assert office.read_document(xlsx("<c><f>6*7</f><v></v></c>"))[1] == [office.FORMULAS]


def test_a_sheets_text_box_is_read():
    drawing = "<wsDr><sp><txBody><p><r><t>Not audited</t></r></p></txBody></sp></wsDr>"
    text, _ = office.read_document(xlsx(more_parts={"xl/drawings/drawing1.xml": drawing}))
    assert text.endswith("Text box: Not audited")


def test_a_picture_that_is_left_out_is_warned_of():
    assert office.read_document(rb"{\rtf1 Look{\pict\pngblip 89504e47}}")[1] == [office.PICTURES]


def test_a_file_that_unpacks_to_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(office, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(BadRequest, match="unpacks to over 10,000 bytes"):
        office.read_document(docx({"word/padding.xml": " " * 10_000}))


def test_a_cut_file_is_damaged_and_an_archive_of_another_kind_is_no_document():
    with pytest.raises(BadRequest, match="damaged"):
        office.read_document(docx()[:300])
    assert office.read_document(package({"a.txt": "Hi"})) is None
