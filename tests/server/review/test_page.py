import pytest

from guidecap.server.review.messages import Suspicion
from tests.server.review.pages import expect, type_caption, wait_for_image, wait_for_message

pytestmark = pytest.mark.slow

MARKUP = """</textarea><img src=x onerror="document.title='ran'"> &amp;"""


def test_accept_edit_skip_and_undo_by_keyboard(harness, open_tab):
    first, second, third, fourth = (
        harness.add_image(name, drafts=[f"Draft {name}.", f"Other {name}."]) for name in "abcd"
    )
    with harness.run_server() as url:
        page = open_tab(url)
        wait_for_image(page, "a")
        page.keyboard.press("2")
        page.keyboard.down("Enter")
        wait_for_image(page, "b")
        assert harness.read_saved_captions(first) == [("Other a.", "accepted")]
        page.keyboard.down("Enter")  # auto-repeat
        page.keyboard.up("Enter")

        page.keyboard.press("e")
        page.keyboard.type(" sure")
        page.keyboard.press("Escape")
        page.keyboard.press("s")
        wait_for_message(page, "not saved")
        page.keyboard.press("n")
        page.keyboard.type("Second")
        page.keyboard.press("Enter")
        wait_for_image(page, "c")
        assert harness.read_saved_captions(second) == [("Draft b. sure", "edited"), ("Second", "written")]

        page.keyboard.press("s")
        wait_for_image(page, "d")
        page.keyboard.press("u")
        wait_for_image(page, "b")
        expect(page.locator("textarea")).to_have_value("Draft b.")
    assert list(map(harness.read_saved_captions, [second, third, fourth])) == [[], [], []]


def test_late_draft_fills_only_an_untouched_editor(harness, open_tab):
    first = harness.add_image("a")
    second = harness.add_image("b")
    with harness.run_server() as url:
        page = open_tab(url)
        wait_for_image(page, "a")
        type_caption(page, "Mine")
        harness.add_drafts(first, ["Late."])
        expect(page.locator("#alternatives")).to_contain_text("Late.")
        page.keyboard.press("Enter")
        wait_for_image(page, "b")
        harness.add_drafts(second, ["Later."])
        expect(page.locator("textarea")).to_have_value("Later.")
    assert harness.read_saved_captions(first) == [("Mine", "written")]


@pytest.mark.parametrize(
    ("button_name", "expected_texts"),
    [("Keep both", ["First", "Second"]), ("Save mine instead", ["Second"]), ("Discard mine", ["First"])],
)
def test_two_tabs_show_their_conflict(harness, open_tab, button_name, expected_texts):
    image = harness.add_image("a")
    with harness.run_server() as url:
        tabs = [open_tab(url), open_tab(url)]
        for tab, text in zip(tabs, ["First", "Second"], strict=True):
            wait_for_image(tab, "a")
            type_caption(tab, text)
        tabs[0].keyboard.press("Enter")
        wait_for_message(tabs[0], "Saved a")
        tabs[1].keyboard.press("Enter")
        expect(tabs[1].locator("#conflict-captions")).to_have_text("First")
        expect(tabs[1].locator("textarea")).to_have_value("Second")
        assert harness.read_saved_captions(image) == [("First", "written")]
        tabs[1].get_by_text(button_name).click()
        if button_name == "Discard mine":
            expect(tabs[1].locator("textarea")).to_have_value("First")
        else:
            wait_for_message(tabs[1], "Saved a")
    assert [text for text, _ in harness.read_saved_captions(image)] == expected_texts


def test_markup_stays_text_in_a_narrow_page_and_through_replace(harness, open_tab):
    image = harness.add_image(MARKUP, [f"gull {MARKUP}", "x" * 200], drafts=[MARKUP])
    harness.worker.ranking.suspicions[image.sha256] = Suspicion("x" * 200, [MARKUP], [])
    with harness.run_server() as url:
        page = open_tab(url, width=340)
        wait_for_image(page, MARKUP)
        for selector in "#alternatives", "#reason":
            expect(page.locator(selector)).to_contain_text(MARKUP)
        assert page.evaluate("document.documentElement.scrollWidth") == 340
        assert page.locator("textarea").last.bounding_box()["width"] < 340
        page.keyboard.press("r")
        page.keyboard.type("gull")
        page.keyboard.press("Tab")
        page.keyboard.type("<b>")
        expect(page.locator("#replace-preview")).to_contain_text(f"gull<b> {MARKUP}")
        expect(page.locator("#replace-apply")).to_be_enabled()
        assert page.locator("img").count() == 1
        page.keyboard.press("Enter")
        expect(page.locator("textarea").first).to_have_value(f"<b> {MARKUP}")
        page.keyboard.press("u")
        expect(page.locator("textarea").first).to_have_value(f"gull {MARKUP}")
        assert page.title() == "guidecap review"


def test_text_survives_a_failed_save_and_a_new_token(harness, open_tab):
    image = harness.add_image("a")
    with harness.run_server() as url:
        page = open_tab(url)
        wait_for_image(page, "a")
        type_caption(page, "Mine")
        page.goto(url + "-expired")
        page.keyboard.press("Enter")
        wait_for_message(page, "Not saved. The token is missing or incorrect.")
        page.goto(url)
        page.keyboard.press("Enter")
        wait_for_message(page, "Saved a")
    assert harness.read_saved_captions(image) == [("Mine", "written")]
