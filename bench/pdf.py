"""The time to read a PDF, relative to PDFium's plain text extraction in the same run."""

import io
import random
import time
from collections.abc import Callable
from statistics import median

import pypdfium2
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import Flowable, PageBreak, Paragraph, SimpleDocTemplate, Table

from simonlm.chat.media.pdf import read_pages

TARGET_RATIO = 2
SENTENCE = "the tide came in and all of its boats rose with it before anyone reached harbour"
WORDS = SENTENCE.split()


def prose(chance: random.Random) -> list[Flowable]:
    """A heading and seven paragraphs, each with a few words in bold."""
    styles = getSampleStyleSheet()

    def words(count: int) -> str:
        return " ".join(chance.choices(WORDS, k=count))

    paragraphs = (f"{words(40)} <b>{words(2)}</b> {words(60)}." for _ in range(7))
    body = [Paragraph(text, styles["BodyText"]) for text in paragraphs]
    return [Paragraph(words(4), styles["Heading1"]), *body]


def statement(chance: random.Random) -> list[Flowable]:
    """A ruled table of 36 rows, in which either the debit or the credit is empty."""
    rows = [["Date", "Item", "Debit", "Credit", "Balance"]]
    for day in range(1, 36):
        amount, balance = (f"{chance.uniform(1, 9999):,.2f}" for _ in range(2))
        item = " ".join(chance.choices(WORDS, k=4))
        rows.append([f"{day} Mar", item, *chance.sample([amount, ""], 2), balance])
    style = [("GRID", (0, 0), (-1, -1), 0.5, "black"), ("ALIGN", (2, 0), (-1, -1), "RIGHT")]
    return [Table(rows, style=style)]


def document(page: Callable[[random.Random], list[Flowable]], count: int) -> bytes:
    file, chance = io.BytesIO(), random.Random(1)
    SimpleDocTemplate(file).build([x for _ in range(count) for x in (*page(chance), PageBreak())])
    return file.getvalue()


def plain_text(data: bytes, _: int) -> list[str]:
    texts = []
    with pypdfium2.PdfDocument(data) as opened:
        for page in opened:
            texts.append(page.get_textpage().get_text_range())
            page.close()
    return texts


def seconds(read: Callable[[bytes, int], object], data: bytes) -> float:
    began = time.process_time()
    read(data, 1000)
    return time.process_time() - began


def run(rounds: int) -> None:
    print("| Pages | Plain text | Ours | Ratio | Target |", "| --- " * 5 + "|", sep="\n")
    for name, page in (("prose", prose), ("tables", statement)):
        for count in (100, 1000):
            data = document(page, count)
            pairs = [(seconds(plain_text, data), seconds(read_pages, data)) for _ in range(rounds)]
            plain, ours = map(median, zip(*pairs, strict=True))
            verdict = f"at most {TARGET_RATIO}" + (
                "" if ours <= TARGET_RATIO * plain else ", missed"
            )
            row = f"{count:,} of {name} | {plain:.3f} s | {ours:.3f} s | {ours / plain:.2f}"
            print(f"| {row} | {verdict} |", flush=True)
    print()
