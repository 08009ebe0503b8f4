"""Drives the chat page in a browser, with a remote model whose replies a test writes."""

import base64
import json
from queue import Queue

from playwright.sync_api import expect

from tests.support.browsers import is_firefox
from tests.support.upstream import DONE, Reply, UpstreamStandIn, chunk, saying

DESKTOP, PHONE = {"width": 1200, "height": 800}, {"width": 360, "height": 640}
RECORD_CHAT_REQUEST = """() => {
  const original = window.fetch;
  window.fetch = (path, options) => {
    if (path.endsWith("chat/completions")) window.chatRequest = options.body;
    return original(path, options);
  };
}"""
# Firefox ignores the `clipboardData` that a script gives to an event's constructor.
DROP_OR_PASTE = """(node, [kind, name, type, encoded]) => {
  const data = new DataTransfer();
  const bytes = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
  data.items.add(new File([bytes], name, { type }));
  const event = new Event(kind, { bubbles: true, cancelable: true });
  node.dispatchEvent(Object.assign(event, { clipboardData: data, dataTransfer: data }));
}"""


def drop_or_paste(target, kind, name, data, media_type=""):
    target.evaluate(DROP_OR_PASTE, [kind, name, media_type, base64.b64encode(data).decode()])


class RemoteModel(UpstreamStandIn):
    def say(self, text):
        self.reply = saying(text)

    def begin(self, text):
        """The next reply starts with `text`, and stays open for `go_on` and `end`."""
        self._pieces = pieces = Queue()
        self.reply = lambda _: Reply(iter(pieces.get, None))
        self.go_on(text)

    def go_on(self, text):
        self._pieces.put(chunk(text))

    def end(self, text=""):
        for piece in (chunk(text, "stop"), DONE, None):
            self._pieces.put(piece)

    @property
    def last_texts(self):
        return [message["content"] for message in self.bodies[-1]["messages"]]


class Tab:
    """One tab of the chat page. It passes what it doesn't define on to Playwright's page."""

    def __init__(self, page):
        self.page = page
        self.input = page.get_by_label("Message", exact=True)
        self.articles = page.locator("article")
        self.texts = page.locator("article > .text")
        self.reply = page.locator("article.assistant").last
        self.titles = page.locator("#chats .title")

    def __getattr__(self, name):
        return getattr(self.page, name)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def ready(self):
        expect(self.input).to_be_focused()
        return self

    def reload(self):
        self.page.bring_to_front()  # In Firefox, only the tab in front has the focus.
        self.page.reload()
        self.ready()

    def send(self, text):
        count = self.articles.count()
        self.input.fill(text)
        self.input.press("Enter")
        expect(self.articles).to_have_count(count + 2)

    def ask(self, text):
        self.send(text)
        self.wait_for_reply()

    def wait_for_reply(self):
        expect(self.reply).to_have_attribute("aria-busy", "false")

    def show_sidebar(self):
        if not self.page.locator("#sidebar").is_visible():
            self.button("Conversations").click()

    def new_chat(self):
        self.show_sidebar()
        self.button("New chat").click()
        expect(self.articles).to_have_count(0)

    def open_chat(self, title):
        self.show_sidebar()
        self.button(title).click()

    def show_options(self, title):
        self.show_sidebar()
        self.button(f"Options for {title}").click()

    def choose_model(self, name):
        self.page.locator("#open-models").click()
        self.page.locator(f'[name="choose {name}"]').click()
        expect(self.page.locator("#model-name")).to_have_text(name)

    def set_system_prompt(self, text):
        self.button("Settings").click()
        self.page.get_by_role("dialog").get_by_label("System prompt").fill(text)
        self.button("Done").click()

    def attach(self, name, data, media_type):
        file = {"name": name, "mimeType": media_type, "buffer": data}
        self._pick(self.button("Attach a picture or a file"), "#file-picker", file)

    def import_file(self, path):
        self.show_sidebar()
        self._pick(self.button("Import"), "#import-picker", path)

    def _pick(self, control, field, file):
        if is_firefox(self.page.context.browser):  # Playwright sees only a page's first chooser.
            control.click(trial=True)
            self.page.locator(field).set_input_files(file)
            return
        with self.page.expect_file_chooser() as chooser:
            control.click()
        chooser.value.set_files(file)

    def chat_request_of(self, action):
        """The body of the chat request that `action` makes. Playwright can't read it in Firefox."""
        self.page.evaluate(RECORD_CHAT_REQUEST)
        with self.page.expect_request("**/chat/completions"):
            action()
        return json.loads(self.page.evaluate("window.chatRequest"))

    def download(self, control):
        with self.page.expect_download() as download:
            control.click()
        return download.value.path()
