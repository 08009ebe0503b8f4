"""What a reader sees of a reply, measured in the browser's own layout."""

from io import BytesIO

import numpy
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.page import DESKTOP, Tab
from tests.support.server import free_port

pytestmark = pytest.mark.heavy

BOX = "node => node.getBoundingClientRect().toJSON()"
EDGES = """node => {
  const text = document.createTreeWalker(node, NodeFilter.SHOW_TEXT).nextNode();
  const left = (index) => {
    const range = new Range();
    range.setStart(text, index);
    range.setEnd(text, index + 1);
    return range.getBoundingClientRect().left;
  };
  return [left(0), left(text.length - 1)];
}"""


def typeset(tab, model, text):
    """The formulas of a reply, once the font has loaded."""
    model.say(text)
    tab.ask("Maths")
    formulas = tab.reply.locator("math")
    expect(formulas.first).to_be_visible()
    assert tab.evaluate("document.fonts.load('1em Maths').then((fonts) => fonts.length)") == 1
    return formulas


def boxes(parts):
    return [part.evaluate(BOX) for part in parts.all()]


def ink(tab, part):
    """The rows of pixels in and just around `part`, each pixel true where it is dark."""
    box = part.evaluate(BOX)
    clip = {"x": box["x"], "y": box["y"] - 8, "width": box["width"], "height": box["height"] + 16}
    picture = Image.open(BytesIO(tab.screenshot(clip=clip))).convert("L")
    return numpy.asarray(picture) < 200


def test_prices_signs_and_numbers_stay_as_written(any_tab, model):
    lines = [
        "A coffee is $4 here, so enter the price ($)",
        "Profit ($) = Revenue ($)",
        "It costs 20 $ + tax, or 25 $ delivered",
        "$100\n- $20 discount\n+ $8 tax",
        "1) One\n1) Again\n5) Five",
    ]
    model.say("\n\n".join(lines))
    any_tab.ask("Prices")
    expect(any_tab.reply.locator(".marker")).to_have_text(["-", "+", "1)", "1)", "5)"])
    assert any_tab.texts.last.inner_text().split() == " ".join(lines).split()


def test_a_formulas_rows_are_stacked_aligned_and_tagged(any_tab, model):
    rows = r"x + y + z &= 1 \\ y &= 2 + 3"
    formulas = typeset(
        any_tab,
        model,
        rf"""$$ 2x + 3 = 7 \\ 2x = 4 \\ x = 2 $$
So \[ \begin{{aligned}} {rows} \end{{aligned}} \] and
\begin{{align*}} {rows} \end{{align*}}
$$E = m \tag{{2}}$$""",
    )
    steps, aligned, bare, tagged = formulas.all()
    expect(steps.locator("mtr")).to_have_text(["2x+3=7", "2x=4", "x=2"])
    first, second, third = boxes(steps.locator("mtr"))
    assert first["bottom"] <= second["top"] + 1 < second["bottom"] <= third["top"] + 1
    for formula in (aligned, bare):
        upper, lower = boxes(formula.locator("mo", has_text="="))
        assert upper["left"] == pytest.approx(lower["left"], abs=1) and upper["top"] < lower["top"]
        z, y = boxes(formula.locator("mi"))[-2:]
        assert z["right"] == pytest.approx(y["right"], abs=3)
    last_symbol = tagged.locator("mi").last.evaluate(BOX)
    assert tagged.get_by_text("(2)").evaluate(BOX)["left"] > last_symbol["right"] + 20


def test_a_formulas_marks_are_drawn(browser, site, model):
    # Not by `visit`, since Firefox reports the style that a screenshot adds as an error.
    tab = Tab(browser.new_page(viewport=DESKTOP))
    tab.goto(site.url)
    tab.ready()
    latex = [
        r"\text{20% off}",
        r"a \not= b",
        r"\sin x \cos y",
        r"\left( \begin{matrix} 1 \\ 2 \\ 3 \end{matrix} \right)",
        r"\overline{A \cup B}",
        r"\boxed{x = 42}",
        r"\begin{array}{cc} 1 & 2 \\ \hline 3 & 4 \end{array}",
        r"\begin{array}{cc} 1 & 2 \\ \hline \end{array}",
        r"\cancel{\phantom{xyz}}",
    ]
    formulas = typeset(tab, model, "\n\n".join(f"${each}$" for each in latex))
    text, unequal, functions, tall, *lined, cancelled = formulas.all()
    expect(text).to_have_text("20% off")
    expect(unequal).to_have_text("a≠b")
    sin, x, cos, _ = boxes(functions.locator("mi"))
    assert x["left"] - sin["right"] > 2 and cos["left"] - x["right"] > 2
    assert boxes(tall.locator("mo"))[0]["height"] > 0.8 * boxes(tall.locator("mtable"))[0]["height"]
    for formula in lined:
        assert ink(tab, formula).mean(axis=1).max() > 0.9, formula.text_content()
    assert ink(tab, cancelled).any()
    tab.close()


def test_all_of_a_wide_formula_can_be_scrolled_to(any_tab, model):
    formula = typeset(any_tab, model, f"$$ {' + '.join(map(str, range(60)))} $$")
    frame = formula.evaluate(BOX)
    assert formula.locator("mn").first.evaluate(BOX)["left"] >= frame["left"] - 1
    formula.evaluate("node => { node.scrollLeft = node.scrollWidth; }")
    assert formula.locator("mn").last.evaluate(BOX)["right"] <= frame["right"] + 1


def test_arabic_runs_from_right_to_left_and_english_beside_it_does_not(any_tab, model):
    model.say("مرحبا بالعالم!\n\nHello!\n\n1. العنصر الأول.")
    any_tab.input.fill("ما هذا!")
    expect(any_tab.input).to_have_css("unicode-bidi", "plaintext")
    any_tab.ask("ما هذا!")
    item = any_tab.reply.locator("li > div")
    expect(item).to_be_visible()
    arabic, english = any_tab.texts.last.locator("p").all()
    for part in (any_tab.texts.first, arabic, item):
        start, full_stop = part.evaluate(EDGES)
        assert full_stop < start
    start, full_stop = english.evaluate(EDGES)
    assert start < full_stop
    assert any_tab.reply.locator(".marker").evaluate(BOX)["left"] > item.evaluate(BOX)["left"]


def test_a_reply_is_rendered_once_the_server_is_back(visit, serve, catalogue, model):
    catalogue(f'[models.first]\nurl = "{model.url}/v1"\n[routes]\ndefault = ["first"]')
    port = free_port()
    server = serve(SIMONLM_PORT=port).ready()
    tab = visit(server, viewport=DESKTOP).ready()
    model.say("**Bold**")
    tab.ask("Hello")
    tab.new_chat()
    server.stop()
    tab.open_chat("Hello")
    expect(tab.texts.last).to_have_text("**Bold**")
    serve(SIMONLM_PORT=port).ready()
    expect(tab.texts.last.locator("strong")).to_have_text("Bold")


def test_a_reply_past_the_limits_is_plain_text_and_is_not_sent_again(tab, model):
    model.say("- " * 60 + "5")
    tab.ask("Deep")
    tab.reload()
    expect(tab.texts.last).to_have_text("- " * 60 + "5")
    tab.wait_for_timeout(500)
    requests = []
    tab.on("request", lambda request: requests.append(request.url))
    tab.wait_for_timeout(2500)
    assert not [url for url in requests if url.endswith("/markdown")]
