"""Drive the review page with the keyboard."""

from playwright.sync_api import expect

expect.set_options(timeout=60_000)


def wait_for_image(page, name):
    expect(page.locator("#name")).to_have_text(name)
    expect(page.locator("#image")).to_be_visible()


def wait_for_message(page, text):
    expect(page.locator("#message")).to_contain_text(text)


def type_caption(page, text):
    page.keyboard.press("e")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.insert_text(text)
