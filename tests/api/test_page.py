"""The chat page, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from simonlm.api.page.markdown import to_html
from tests.support.search_engine import SearchEngine
from tests.support.server import Server

HOSTILE = '<img src=x onerror="document.title=1"> ![a](http://127.0.0.1:9/a.png) [b](javascript:1)'
# SmolLM2 reasons only if its template opens a <think> block.
TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is not false %}<think>{% endif %}"""


def test_markdown_runs_nothing_and_loads_nothing():
    html = to_html(f"{HOSTILE}\n\n<script>1</script>\n\n```html\n<b>\n```\n\n**x**")
    assert set(re.findall(r"<(\w+)", html)) == {"p", "a", "pre", "code", "strong"}
    assert re.findall(r'href="([^"]*)', html) == ["http://127.0.0.1:9/a.png"]


def test_a_browser_gets_the_page_and_any_other_client_gets_the_role(server):
    assert server.http.get("/").json() == {"status": "online", "role": "server"}
    page = server.http.get("/", headers={"Accept": "text/html,*/*"})
    assert (
        "<title>SimonLM" in page.text
        and "default-src 'none'" in page.headers["Content-Security-Policy"]
    )


@pytest.fixture(scope="module")
def site(smollm2, tmp_path_factory):
    folder, engine = tmp_path_factory.mktemp("site"), SearchEngine()
    (folder / "t.jinja").write_text(TEMPLATE)
    (folder / "models.toml").write_text(
        f"[models.tiny]\npath = '{smollm2}'\ntemplate = 't.jinja'\n"
        "temperature = 0\nthinking_budget = 12\nmax_tokens = 300"
    )
    with Server(
        folder, "tiny", "--api-key=sesame", f"--searxng-url={engine.url}"
    ).ready() as running:
        yield running
    engine.stop()


@pytest.fixture
def visit(browser, site):
    contexts, strays = [], []
    expect.set_options(timeout=60_000)

    def open_page(**options):
        contexts.append(
            browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        )
        page = contexts[-1].new_page()
        page.on("request", lambda r: r.url.startswith(site.url) or strays.append(r.url))
        page.on("pageerror", lambda error: strays.append(error))
        page.goto(site.url)
        page.get_by_label("This server needs its API key").last.fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Model")).to_contain_text("tiny · loaded")
        page.get_by_label("Thinking").uncheck()
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not strays


def say(page, text):
    count = page.locator("article").count()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.locator("article").nth(count + 1)


@pytest.mark.heavy
def test_a_reply_streams_stops_and_outlives_a_reload_for_this_visitor_only(visit):
    page = visit()
    first = say(page, "What is the capital of France?")
    expect(first).to_contain_text(re.compile(r"Paris.*first token.*tok/s.*\d+ computed", re.S))
    second = say(page, "Write a very long story about a lighthouse, in ten chapters.")
    expect(second.locator(".text")).to_contain_text(re.compile(r".{30}"))
    page.keyboard.press("Escape")
    expect(second).to_contain_text("Stopped.")
    page.reload()
    expect(page.locator("article")).to_have_count(4)
    expect(first).to_contain_text("Paris")
    expect(second.locator(".text")).to_contain_text(re.compile(r".{30}"))
    expect(visit().locator("article")).to_have_count(0)


@pytest.mark.heavy
def test_html_in_a_reply_stays_text(visit):
    page = visit()
    reply = say(page, f"Repeat this line exactly:\n{HOSTILE}")
    expect(reply.locator(".text p").filter(has_text="<img src=x onerror=").first).to_be_visible()
    assert page.locator("main img").count() == 0 and page.title() == "SimonLM"


@pytest.mark.heavy
def test_on_a_phone_a_message_can_be_edited_regenerated_searched_and_its_code_copied(visit):
    page = visit(viewport={"width": 360, "height": 640}, color_scheme="dark")
    page.get_by_label("Thinking").check()
    reply = say(page, "Think.")
    expect(reply.locator(".reasoning p")).not_to_be_empty()
    expect(reply.locator(".reasoning p")).to_be_hidden()
    page.get_by_label("Thinking").uncheck()
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Edit the message").fill("Write a Python function that adds two numbers.")
    page.keyboard.press("Enter")
    expect(reply).to_contain_text("tok/s")
    reply.locator("pre").first.get_by_role("button").click()
    assert page.evaluate("navigator.clipboard.readText()").startswith("def ")
    page.get_by_label("Web search").check()
    page.get_by_role("button", name="Regenerate").click()
    expect(reply.get_by_label("Sources").get_by_role("link")).to_have_count(3)
    expect(page.locator("article")).to_have_count(2)
    assert page.evaluate(
        "[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= 360)"
    )
