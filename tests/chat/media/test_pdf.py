"""What a model is told of a PDF's pages. Each file is drawn here, so its right text is known."""

import io
import re
from collections import Counter

import pypdfium2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageChops
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

from simonlm.chat.media.pdf import page_pixels, read_pages

A4 = 595, 842
SENTENCE = "The tide came in and the boats rose with it"
STATEMENT = [
    ["Date", "Item", "Debit", "Credit"],
    ["1 Mar", "Rent", "500.00", ""],
    ["2 Mar", "Pay from work", "", "500.00"],
    ["3 Mar", "Tea", "2.50", ""],
]


def drawn(*pages):
    file = io.BytesIO()
    canvas = Canvas(file, pagesize=A4)
    for draw in pages:
        draw(canvas)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def built(*flowables):
    file = io.BytesIO()
    SimpleDocTemplate(file).build(list(flowables))
    return file.getvalue()


def written(content, *annotations, page="", catalog="", objects=(), characters=None):
    """One page from its operators. In the font /Mapped, code 65 + n is `characters[n]`."""

    def stream(text):
        return f"<</Length {len(text)}>>stream\n{text}\nendstream"

    pairs = [
        f"<{65 + n:02x}><{text.encode('utf-16-be').hex()}>"
        for n, text in enumerate(characters or ())
    ]
    cmap = f"begincmap {len(pairs)} beginbfchar {' '.join(pairs)} endbfchar endcmap"
    font = "/Type/Font/Subtype/Type1/BaseFont"
    unmapped = " ".join(f"/g{n}" for n in range(60))
    fonts = (
        f"/Font<</F<<{font}/Helvetica>>/Mapped<<{font}/Courier/ToUnicode 5 0 R>>"
        f"/Unmapped<<{font}/Custom/FirstChar 65/LastChar 124/Widths[{'600 ' * 60}]"
        f"/Encoding<</Differences[65 {unmapped}]>>>>>>"
    )
    references = " ".join(f"{6 + n} 0 R" for n in range(len(annotations)))
    bodies = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Contents 4 0 R/Resources<<{fonts}>>"
        f"/Annots[{references}]{page}>>",
        stream(content),
        stream(cmap),
        *(f"<</Type/Annot{each}>>" for each in annotations),
        *objects,
    ]
    body = "".join(f"{n} 0 obj\n{each}\nendobj\n" for n, each in enumerate(bodies, 1))
    return f"%PDF-1.7\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode("latin-1")


def shown(text, x, y, font="F"):
    return f"BT /{font} 12 Tf {x} {y} Td ({text}) Tj ET "


def glyphs(*lines):
    """Each line is its glyphs from left to right, as the text that the font maps each to."""
    characters = sorted({glyph for line in lines for glyph in line})
    codes = ["".join(f"\\{65 + characters.index(glyph):03o}" for glyph in line) for line in lines]
    content = "".join(shown(line, 50, 700 - 20 * n, "Mapped") for n, line in enumerate(codes))
    return written(content, characters=characters)


def text_of(data):
    [page] = read_pages(data, 1)
    assert page.size is None
    return page.text


def pictured(data):
    return [bool(page.size) for page in read_pages(data, 10)]


def cells(text):
    rows = [line for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row[1:-1].split("|")] for row in rows]


def picture(seed=0):
    return ImageReader(Image.linear_gradient("L").rotate(seed))


def prose(canvas, lines=30):
    for line in range(lines):
        canvas.drawString(60, 700 - 15 * line, f"{SENTENCE}, and {SENTENCE}.")


@pytest.mark.parametrize(
    ("on_page", "read"),
    [
        ("المكتبة مغلقة يوم الجمعة"[::-1], "المكتبة مغلقة يوم الجمعة"),
        ("دينارا"[::-1] + " 1,250.50 " + "السعر هو"[::-1], "السعر هو 1,250.50 دينارا"),
        ("היום"[::-1] + " Windows 11 " + "קניתי את"[::-1], "קניתי את Windows 11 היום"),
        ("Say " + "שלום עולם"[::-1] + " to them all", "Say שלום עולם to them all"),
        ("." + "עולם"[::-1] + " (" + "טוב"[::-1] + ") " + "שלום"[::-1], "שלום (טוב) עולם."),
        ("\ufee1\ufefc\ufeb3", "سلام"),
        (["م", "لا", "س"], "سلام"),
        ("किताब की कीमत 250", "किताब की कीमत 250"),
        ("a 😀 and 𠮷", "a 😀 and 𠮷"),
    ],
    ids=[
        "arabic",
        "number",
        "latin",
        "in latin",
        "brackets",
        "forms",
        "ligature",
        "hindi",
        "astral",
    ],
)
def test_any_script_is_read_in_its_own_order(on_page, read):
    assert text_of(glyphs(on_page)) == read


def test_a_right_to_left_table_starts_with_its_right_column():
    rows = ["זכות", "חובה", "שם"], ["", "500", "דנה"], ["700", "", "רון"]
    lines = ["".join(f"{c if c.isdigit() else c[::-1]:>10}" for c in row) for row in rows]
    assert cells(text_of(glyphs(*lines))) == [row[::-1] for row in rows]


def test_vertical_japanese_is_read_down_and_from_the_right():
    registerFont(UnicodeCIDFont("HeiseiMin-W3"))
    lines = ["図書館は金曜日", "に休みです"]

    def draw(canvas):
        canvas.setFont("HeiseiMin-W3", 12)
        for column, line in enumerate(lines):
            for row, character in enumerate(line):
                canvas.drawString(300 - 20 * column, 700 - 12 * row, character)

    assert text_of(drawn(draw)).splitlines() == lines


@pytest.mark.parametrize("page_angle", [0, 90, 180, 270])
@pytest.mark.parametrize("text_angle", [0, 90, 180, 270, 2, 40])
def test_lines_keep_their_order_however_the_page_and_the_text_are_turned(page_angle, text_angle):
    steps = [f"Step {n} of the procedure" for n in range(1, 5)]

    def draw(canvas):
        canvas.translate(300, 300)
        canvas.rotate(text_angle)
        for n, step in enumerate(steps):
            canvas.drawString(0, -20 * n, step)

    data = drawn(draw).replace(b"/Rotate 0 /Trans", b"/Rotate %3d/Tran" % page_angle)
    assert b"/Rotate %3d" % page_angle in data
    assert text_of(data).splitlines() == steps


@pytest.mark.parametrize("count", [2, 3])
def test_columns_of_text_are_read_in_turn_under_a_heading_that_was_drawn_last(count):
    lines = [f"This is line {n} of the text" for n in range(10 * count)]

    def draw(canvas):
        for n, line in enumerate(lines):
            canvas.drawString(40 + 180 * (n // 10), 700 - 15 * (n % 10), line)
        canvas.drawString(450, 780, "Heading")

    assert text_of(drawn(draw)).splitlines() == ["Heading", *lines]


def test_justified_text_is_not_a_table():
    style = getSampleStyleSheet()["BodyText"].clone("narrow", alignment=4, rightIndent=300)
    words = " ".join(f"Sentence {n} is extraordinarily long." for n in range(12))
    assert text_of(built(Paragraph(words, style))).split() == words.split()


@pytest.mark.parametrize(
    "style",
    [
        [],
        [("GRID", (0, 0), (-1, -1), 1, "black"), ("BACKGROUND", (0, 0), (-1, 1), "yellow")],
        [("ALIGN", (2, 1), (-1, -1), "RIGHT")],
        [("ALIGN", (0, 0), (-1, 0), "CENTER")],
        [("LEFTPADDING", (0, 0), (-1, -1), 3), ("RIGHTPADDING", (0, 0), (-1, -1), 2)],
    ],
    ids=["plain", "ruled", "amounts to the right", "centred headings", "tight"],
)
@pytest.mark.parametrize("width", [None, 110])
def test_an_empty_cell_tells_a_debit_from_a_credit(style, width):
    assert cells(text_of(built(Table(STATEMENT, width, style=style)))) == STATEMENT


def test_a_table_that_is_drawn_column_by_column_or_typed_with_spaces_has_the_same_cells():
    def by_column(canvas):
        for x, column in enumerate(zip(*STATEMENT, strict=True)):
            for y, cell in enumerate(column):
                canvas.drawString(50 + 120 * x, 700 - 15 * y, cell)

    def typed(canvas):
        canvas.setFont("Courier", 10)
        for y, row in enumerate(STATEMENT):
            canvas.drawString(50, 700 - 12 * y, "{:7}{:15}{:>8}{:>8}".format(*row))

    assert cells(text_of(drawn(by_column))) == cells(text_of(drawn(typed))) == STATEMENT


@pytest.mark.parametrize("place", ["TOP", "MIDDLE", "BOTTOM"])
def test_a_cell_that_wraps_stays_one_cell(place):
    rows = [*STATEMENT[:2], ["2 Mar", "Pay for\nthe month\nof May", "", "500.00"], STATEMENT[3]]
    table = Table(rows, style=[("VALIGN", (0, 0), (-1, -1), place)])
    assert cells(text_of(built(table))) == [[c.replace("\n", " ") for c in row] for row in rows]


def test_headings_that_stand_on_end_stay_above_their_columns():
    def draw(canvas):
        for y, row in enumerate(STATEMENT[1:]):
            for x, cell in enumerate(row):
                canvas.drawString(50 + 120 * x, 600 - 15 * y, cell)
        canvas.rotate(90)
        for x, heading in enumerate(STATEMENT[0]):
            canvas.drawString(620, -65 - 120 * x, heading)

    assert cells(text_of(drawn(draw))) == STATEMENT


@pytest.mark.parametrize(
    ("markup", "read"),
    [
        ("Dose: 10<super>6</super> cells at 25<super>1</super>.", "Dose: 10⁶ cells at 25¹."),
        ("Add H<sub>2</sub>O and 10<super>-3</super> g", "Add H₂O and 10⁻³ g"),
        ("<super>14</super>C and x<super>n+1</super> on the 1<super>st</super>",
         "¹⁴C and x^(n+1) on the 1st"),
        ("Only <font size=7>7</font> is small", "Only 7 is small"),
    ],
)  # fmt: skip
def test_superscripts_and_subscripts_are_marked(markup, read):
    assert text_of(built(Paragraph(markup))) == read


def test_a_hyphen_at_the_end_of_a_line_is_kept():
    data = written(shown("Go to my-", 50, 700) + shown("site.example", 50, 686))
    assert text_of(data) == "Go to my-\nsite.example"


def test_a_forms_values_and_ticks_are_beside_their_labels():
    labels = ["Smoker", "Has allergies", "Children", "Pets", "Country", "Tea", "Coffee"]

    def draw(canvas):
        for n, label in enumerate(labels):
            canvas.drawString(50, 704 - 30 * n, label)
        form = canvas.acroForm
        form.textfield(name="pets", value="2", x=200, y=610, height=18)
        form.textfield(name="children", x=200, y=640, height=18)
        form.checkbox(name="allergies", checked=True, x=200, y=670)
        form.checkbox(name="smoker", x=200, y=700)
        options = [("Peru", "pe"), ("Chile", "cl")]
        form.choice(name="country", value="cl", options=options, x=200, y=580, height=18)
        form.radio(name="drink", value="tea", selected=False, x=200, y=550)
        form.radio(name="drink", value="coffee", selected=True, x=200, y=520)

    values = ["[ ]", "[x]", "", "2", "Chile", "[ ]", "[x]"]
    assert cells(text_of(drawn(draw))) == [list(row) for row in zip(labels, values, strict=True)]


FIELDS = (
    "/Subtype/Widget/FT/Tx/T(a)/V(Ana)/DA(/F 12 Tf 0 g)/Rect[90 696 150 712]/F 4",
    "/Subtype/Widget/FT/Btn/T(b)/V/Yes/Rect[50 666 62 678]/F 4",
    "/Subtype/Widget/FT/Tx/T(c)/V(hidden)/Rect[50 600 150 612]/F 2",
    "/Subtype/Widget/FT/Tx/Ff 8192/T(d)/V(1234)/Rect[90 636 150 652]/F 4",
)
FORM = "/AcroForm<</Fields[6 0 R 7 0 R 8 0 R 9 0 R]/NeedAppearances true>>"
TYPED = "/Subtype/FreeText/Contents(640 euros)/DA(/Helv 12 Tf 0 g)/Rect[140 694 240 714]/F 4"


def test_fields_without_appearances_are_read_but_not_what_a_viewer_hides():
    labels = shown("Name: __________ Age: ____", 50, 700) + shown("Agreed", 68, 668)
    text = text_of(written(labels + shown("PIN:", 50, 640), *FIELDS, catalog=FORM))
    assert (
        re.sub(r" [_| ]+", " ", text).replace(" \n", "\n")
        == "Name: Ana Age:\n[x] Agreed\nPIN: ****"
    )


def test_typed_text_is_in_its_place_and_comments_come_last():
    note = "/Subtype/Text/Contents(Too much?)/Rect[300 700 320 720]"
    content = shown("Amount agreed:", 50, 700) + shown("Please sign.", 50, 600)
    assert text_of(written(content, note, TYPED)).splitlines() == [
        "Amount agreed: 640 euros",
        "Please sign.",
        "[Comment: Too much?]",
    ]


@pytest.mark.parametrize(
    "data",
    [
        written("", FIELDS[0], catalog="/AcroForm<</Fields[6 0 R]>>"),
        written("", "/Subtype/Ink/InkList[[50 50 200 200]]/C[0 0 0]/Rect[40 40 210 210]/F 4"),
    ],
    ids=["field", "ink"],
)
def test_the_picture_of_a_page_shows_what_was_added_to_it(data):
    image = Image.frombytes("RGB", A4, page_pixels(data, 0, (0, 1), A4))
    assert ImageChops.invert(image).getbbox()


def test_a_font_without_a_map_gives_a_picture_and_no_false_text():
    content = shown("Total:", 50, 700) + shown("ABCDEFGHIJ", 50, 680, "Unmapped")
    [page] = read_pages(written(content), 1)
    assert page.size and page.text == "Total:\n\ufffd"


def test_indic_vowels_in_the_order_drawn_give_a_picture():
    assert pictured(glyphs("एक िकताब")) == [True]


def scan(canvas):
    canvas.drawImage(picture(), 0, 0, *A4)
    canvas.drawString(20, 20, f"Filed. {SENTENCE}. {SENTENCE}.")


def pasted(canvas):
    prose(canvas, 10)
    canvas.drawImage(picture(), 60, 450, 250, 50)


def pasted_at_the_foot(canvas):
    prose(canvas)
    canvas.drawImage(picture(), 60, 72, 400, 80)


def bars(canvas):
    prose(canvas, 5)
    for n, height in enumerate((60, 140, 90)):
        canvas.rect(100 + 50 * n, 300, 30, height, fill=True)


def curve(canvas):
    prose(canvas, 5)
    canvas.lines([(100, 300, 150, 380), (150, 380, 200, 330), (200, 330, 250, 420)])


def pie(canvas):
    prose(canvas, 5)
    canvas.wedge(100, 300, 250, 450, 0, 110, fill=True)


def drawn_tick(canvas):
    canvas.drawString(80, 500, "Has allergies")
    canvas.rect(60, 500, 10, 10)
    canvas.lines([(60, 500, 70, 510), (60, 510, 70, 500)])


def in_a_form_object(canvas):
    canvas.beginForm("figure")
    canvas.drawImage(picture(), 0, 0, 20, 20)
    canvas.endForm()
    prose(canvas, 5)
    canvas.transform(10, 0, 0, 10, 100, 300)
    canvas.doForm("figure")


@pytest.mark.parametrize(
    "draw", [scan, pasted, pasted_at_the_foot, bars, curve, pie, drawn_tick, in_a_form_object]
)
def test_a_scan_or_a_figure_needs_a_picture(draw):
    assert pictured(drawn(prose, draw)) == [False, True]


def test_a_signature_in_ink_needs_a_picture():
    ink = "/Subtype/Ink/InkList[[50 50 200 200]]/Rect[40 40 210 210]"
    assert pictured(written(shown("Signed:", 50, 700), ink)) == [True]


def test_a_logo_a_rule_a_frame_bullets_and_a_background_need_no_picture():
    def draw(canvas):
        canvas.drawImage(picture(), 0, 0, *A4)
        canvas.drawImage(picture(90), 420, 750, 120, 60)
        canvas.circle(80, 780, 25)
        canvas.line(50, 730, 545, 730)
        canvas.roundRect(40, 200, 520, 520, 10)
        for line in range(30):
            canvas.circle(52, 704 - 15 * line, 2, fill=True)
        prose(canvas)

    assert pictured(drawn(draw, draw)) == [False, False]


def test_a_slides_background_is_shown_once_but_every_scan_is():
    def slide(canvas):
        canvas.drawImage(picture(), 0, 0, *A4)
        canvas.drawString(200, 400, "A few words")

    assert pictured(drawn(slide, slide, slide)) == [True, False, False]
    assert pictured(drawn(scan, scan)) == [True, True]


WORDS = st.tuples(
    st.text("abcXYZ019.-_", min_size=1, max_size=30),
    st.integers(50, 300),
    st.integers(500, 580),
    st.sampled_from([6, 9, 12]),
    st.sampled_from([0, 0, 0, 90, 270]),
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(WORDS, min_size=1, max_size=25, unique_by=lambda word: word[1]))
def test_no_letter_is_lost_or_repeated_wherever_words_are_drawn(words):
    def draw(canvas):
        for text, x, y, size, angle in words:
            canvas.saveState()
            canvas.translate(x, y)
            canvas.rotate(angle)
            canvas.setFont("Helvetica", size)
            canvas.drawString(0, 0, text)
            canvas.restoreState()

    def letters(text):
        return Counter(re.findall("[abcXYZ]", text))

    data = drawn(draw)
    plain = pypdfium2.PdfDocument(data)[0].get_textpage().get_text_range()
    found = letters(read_pages(data, 1)[0].text)
    # PDFium drops a glyph that is drawn on top of the same one, which is how some make bold.
    assert found <= letters("".join(word[0] for word in words))
    assert found.total() >= letters(plain).total()


def test_a_drop_cap_starts_its_first_line():
    lines = shown("he tide came in", 76, 500) + shown("and rose", 76, 486) + shown("high", 76, 472)
    text = text_of(written("BT /F 40 Tf 50 472 Td (T) Tj ET " + lines))
    assert text == "The tide came in\nand rose\nhigh"


def test_text_that_is_drawn_twice_to_look_bold_is_read_once():
    others = "".join(shown(str(n), 50, 400 - 20 * n) for n in range(8))
    text = text_of(written(shown("Total due", 50, 500) + others + shown("Total due", 50.3, 500)))
    assert text.count("Total due") == 1


def test_text_at_an_infinite_place_leaves_the_rest_readable():
    beyond = "1000000000 0 0 1000000000 0 0 cm " * 5 + shown("far", 5, 5)
    assert "Total due" in read_pages(written(shown("Total due", 50, 500) + beyond), 1)[0].text


def test_years_above_a_right_to_left_table_are_in_the_order_of_its_columns():
    lines = ["2014    2013", *[""] * 4, " 2.6     3.2    " + "בינוי"[::-1]]
    assert text_of(glyphs(*lines)).splitlines() == ["2013 | 2014", "בינוי | 3.2 | 2.6"]


def test_columns_stay_apart_when_a_table_above_them_is_drawn_in_between():
    lines = [f"This is line {n} of the text" for n in range(20)]
    left, right = (
        "".join(shown(line, x, 500 - 15 * n) for n, line in enumerate(half))
        for x, half in ((50, lines[:10]), (300, lines[10:]))
    )
    table = "".join(
        shown(cell, 50 + 120 * x, 700 - 15 * y)
        for y, row in enumerate(STATEMENT)
        for x, cell in enumerate(row)
    )
    text = text_of(written(left + table + right))
    assert cells(text) == STATEMENT and text.splitlines()[4:] == lines


def test_a_centred_cell_of_two_lines_stays_one_cell_in_the_first_column():
    rows = [["Matters\nreceived", "426", "365"], ["Cases", "217", "197"]]
    table = Table(rows, style=[("VALIGN", (0, 0), (-1, -1), "MIDDLE")])
    assert cells(text_of(built(table))) == [["Matters received", "426", "365"], rows[1]]


def statement_rows(canvas, rows, top, amounts_right=False):
    for y, row in enumerate(rows):
        for x, cell in enumerate(row):
            if amounts_right and "." in cell:
                canvas.drawRightString(150 + 120 * x, top - 15 * y, cell)
            else:
                canvas.drawString(50 + 120 * x, top - 15 * y, cell)


@pytest.mark.parametrize("amounts_right", [False, True])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("interruption", ["note", "gap", "page"])
def test_rows_keep_the_columns_of_the_table_that_they_continue(interruption, count, amounts_right):
    credits = [["4 Mar", "Refund", "", "20.00"], ["5 Mar", "Interest", "", "1.25"]][:count]

    def draw(canvas):
        statement_rows(canvas, STATEMENT[:2], 700, amounts_right)
        if interruption == "note":
            canvas.drawString(50, 670, f"{SENTENCE}, and {SENTENCE}.")
        elif interruption == "page":
            canvas.showPage()
        top = {"note": 655, "gap": 500, "page": 750}[interruption]
        statement_rows(canvas, credits, top, amounts_right)

    text = "\n".join(page.text for page in read_pages(drawn(draw), 2))
    assert cells(text) == STATEMENT[:2] + credits


@pytest.mark.parametrize(
    ("rates", "indent"),
    [([["Rate", "Days"], ["1.5", "30"]], 0), ([["Low", "30"], ["High", "60"]], 40)],
    ids=["own heading", "out of line"],
)
def test_another_table_has_its_own_columns(rates, indent):
    def draw(canvas):
        statement_rows(canvas, STATEMENT, 700)
        canvas.translate(indent, 0)
        statement_rows(canvas, rates, 400)

    assert cells(text_of(drawn(draw))) == STATEMENT + rates


@pytest.mark.parametrize("place", [(200, 400), (40, 400), (200, 760)], ids=["mid", "left", "top"])
@pytest.mark.parametrize("frame", ["box", "rounded", "circle"])
@pytest.mark.parametrize("mark", [None, "tick", "cross", "dot"])
def test_a_box_or_a_circle_needs_a_picture_only_if_it_is_ticked(mark, frame, place):
    def draw(canvas):
        canvas.translate(*place)
        canvas.drawString(20, 2, "Has allergies")
        for fill in (True, False):
            if frame == "box":
                canvas.rect(0, 0, 12, 12, stroke=not fill, fill=fill)
            else:
                radius = 2 if frame == "rounded" else 6
                canvas.roundRect(0, 0, 12, 12, radius, stroke=not fill, fill=fill)
        if mark == "tick":
            canvas.lines([(2, 6, 5, 2), (5, 2, 11, 11)])
        elif mark == "cross":
            canvas.line(0, 0, 12, 12)
            canvas.line(0, 12, 12, 0)
        elif mark == "dot":
            canvas.circle(6, 6, 3, fill=True)

    assert pictured(drawn(draw, draw)) == [bool(mark)] * 2


def test_an_emblem_that_looks_like_a_tick_is_shown_once():
    def draw(canvas):
        canvas.circle(60, 800, 10)
        canvas.circle(60, 800, 4, fill=True)
        prose(canvas)

    assert pictured(drawn(draw, draw)) == [True, False]


def glyph_by_glyph(*lines):
    """Chromium draws so. If the page is sparse, PDFium then takes its text for vertical."""
    characters = sorted(set("".join(lines)))
    content = "".join(
        shown(f"\\{65 + characters.index(glyph):03o}", 40 + 7.2 * n, 700 - 14 * row, "Mapped")
        for row, line in enumerate(lines)
        for cell in re.finditer(r"\S+( \S+)*", line)
        for n, glyph in enumerate(cell[0], cell.start())
    )
    data = written(content, characters=characters)
    assert "D\r\na\r\nt\r\ne" in pypdfium2.PdfDocument(data)[0].get_textpage().get_text_range()
    return data


@pytest.mark.parametrize("payee", ["work", "דנה"])
def test_a_sparse_table_that_is_drawn_glyph_by_glyph_keeps_its_words(payee):
    rows = [[cell.replace("work", payee) for cell in row] for row in STATEMENT]
    lines = ["{:<20}{:<30}{:<15}{}".format(*row).replace("דנה", "דנה"[::-1]) for row in rows]
    assert cells(text_of(glyph_by_glyph(*lines))) == rows


def test_a_line_after_a_thin_glyph_on_a_sparse_page_keeps_its_words():
    """PDFium sees no end of a line there."""

    def draw(canvas):
        for x, y, line in (40, 700, "Date"), (400, 700, "Our bill"), (400, 686, "to Jo Bloggs"):
            for n, glyph in enumerate(line):
                if glyph != " ":
                    canvas.drawString(x + canvas.stringWidth(line[:n]), y, glyph)

    assert text_of(drawn(draw)) == "Date | Our bill\nto Jo Bloggs"
