"""Nothing typed is dropped, and the view, the focus and Back go where a user expects."""

import pytest
from playwright.sync_api import expect

from tests.support.page import PHONE
from tests.support.upstream import Reply, event, saying

pytestmark = pytest.mark.heavy

# The marked texts, each with whether all of it is inside the conversation's view.
MARKS = """() => {
  const view = document.querySelector("#scroller").getBoundingClientRect();
  return [...CSS.highlights.get("match") ?? []].map((range) => {
    const { top, bottom } = range.getBoundingClientRect();
    return [range.toString(), top >= view.top && bottom <= view.bottom];
  });
}"""


def test_esc_puts_a_rewrite_aside_and_only_cancel_drops_it(tab):
    tab.ask("First")
    field = tab.get_by_label("Edit the message")
    tab.button("Edit").click()
    tab.keyboard.press("Escape")
    tab.button("Edit").click()
    field.fill("A long rewrite")
    tab.keyboard.press("Escape")
    expect(tab.texts.first).to_be_visible()
    expect(tab.button("Continue editing")).to_be_focused()
    tab.reload()
    tab.button("Continue editing").click()
    expect(field).to_have_value("A long rewrite")
    tab.button("Cancel").click()
    tab.button("Edit").click()
    expect(field).to_have_value("First")


def test_a_title_outlasts_a_click_beside_its_dialog(tab):
    tab.ask("First")
    tab.show_options("First")
    tab.get_by_label("Title").fill("Half a tit")
    tab.mouse.click(5, 5)
    tab.show_options("First")
    expect(tab.get_by_label("Title")).to_have_value("Half a tit")


def test_enter_during_a_reply_says_why_the_message_stays(tab, model):
    model.begin("So far")
    tab.send("Go")
    tab.input.fill("More")
    tab.input.press("Enter")
    expect(tab.locator("#composer-status")).to_contain_text("Not sent yet")
    model.end()
    expect(tab.locator("#composer-status")).to_be_empty()
    expect(tab.input).to_have_value("More")


def test_a_number_out_of_range_is_refused_whole(tab, model):
    fields = tab.get_by_label("Temperature"), tab.get_by_label("Longest reply")
    tab.button("Settings").click()
    fields[0].fill("0.3")
    tab.button("Done").click()
    tab.button("Settings").click()
    for field, text in zip(fields, ("15", "7.5"), strict=True):
        field.clear()
        field.press_sequentially(text)
    tab.button("Done").click()
    expect(fields[0]).to_have_value("15")
    while tab.locator("#settings").is_visible():  # The first Esc may close the browser's bubble.
        tab.keyboard.press("Escape")
    expect(tab.locator("#notice")).to_contain_text("“Temperature” wasn't changed, since it takes")
    body = tab.chat_request_of(lambda: tab.send("Go"))
    assert (body["temperature"], body["max_tokens"]) == (0.3, None)


def test_a_search_result_leads_to_its_match_even_in_another_version(any_tab, model):
    tab, lines = any_tab, "A line.\n\n" * 40
    model.say(f"{lines}Try a **Crème** brûlée.\n\n{lines}")
    tab.ask("Dessert?")
    model.say(lines)
    tab.button("Regenerate").click()
    expect(tab.reply).to_contain_text("2 of 2")
    tab.new_chat()
    tab.show_sidebar()
    tab.get_by_label("Search conversations").fill("brulee creme")
    tab.button("Dessert?").click()
    expect(tab.reply.locator("strong")).to_be_in_viewport()
    assert tab.evaluate(MARKS) == [["Crème", True], ["brûlée", True]]
    tab.locator("#scroller").hover()
    tab.mouse.wheel(0, -10_000)
    expect(tab.texts.first).to_be_in_viewport()
    tab.show_sidebar()
    tab.get_by_label("Search conversations").clear()
    assert tab.evaluate(MARKS) == []


def test_unfolded_reasoning_is_read_from_its_start(any_tab, model):
    thought = {"index": 0, "delta": {"reasoning_content": "A thought.\n" * 100}}
    model.reply = Reply([event({"choices": [thought]}), *saying("Yes.").pieces])
    any_tab.ask("Think")
    summary = any_tab.reply.get_by_text("Reasoning")
    before = summary.bounding_box()["y"]
    summary.click()
    expect(any_tab.reply.locator(".reasoning p")).to_be_visible()
    any_tab.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    assert summary.bounding_box()["y"] == before
    any_tab.reply.get_by_text("Tokens", exact=True).click()
    expect(any_tab.reply.get_by_text("Output tokens")).to_be_in_viewport()


def test_back_and_forward_move_between_conversations_which_name_the_tab(tab):
    expect(tab.page).to_have_title("SimonLM")
    for text in ("One", "Two"):
        tab.new_chat()
        tab.new_chat()
        tab.ask(text)
    for move, text in (("back", "One"), ("forward", "Two"), ("back", "One")):
        tab.evaluate(f"history.{move}()")
        expect(tab.texts).to_have_text([text, "Hello."])
        expect(tab.page).to_have_title(f"{text} · SimonLM")


def test_a_phone_has_a_close_for_the_drawer_and_enter_makes_a_new_line(visit, site, model):
    tab = visit(site, viewport=PHONE).ready()
    tab.show_sidebar()
    tab.button("Close").click()
    expect(tab.locator("#sidebar")).to_be_hidden()
    expect(tab.button("Conversations")).to_be_focused()
    # Not every browser can emulate a touch screen, so the test answers the page's question.
    tab.evaluate("() => { matchMedia = (query) => ({ matches: query === '(pointer: coarse)' }); }")
    tab.input.press_sequentially("One\nTwo")
    tab.button("Send").click()
    expect(tab.texts.last).to_have_text("Hello.")
    assert model.last_texts == ["One\nTwo"]


def test_the_focus_is_never_lost_with_its_control(any_tab):
    tab = any_tab
    tab.ask("Doomed")
    tab.on("dialog", lambda dialog: dialog.accept())
    for action in ("Restore Doomed", "Erase these for good"):
        tab.show_options("Doomed")
        tab.button("Delete").press("Enter")
        expect(tab.titles).to_have_count(0)
        expect(tab.locator("body :focus")).to_be_visible()
        tab.show_sidebar()
        if not tab.button(action).is_visible():
            tab.locator("#bin summary").click()
        tab.button(action).press("Enter")
        expect(tab.locator("#bin")).to_be_hidden()
        expect(tab.locator("body :focus")).to_be_visible()


def test_sends_focus_ring_stands_clear_of_the_button(tab):
    tab.input.fill("Ready")
    tab.locator("#search").focus()
    tab.keyboard.press("Tab")
    expect(tab.button("Send")).to_be_focused()
    expect(tab.button("Send")).to_have_css("outline-style", "solid")
    expect(tab.button("Send")).to_have_css("outline-offset", "2px")
