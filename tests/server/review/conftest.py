import pytest

from tests.server.review.harness import ReviewHarness


@pytest.fixture
def harness(tmp_path):
    return ReviewHarness(tmp_path)


@pytest.fixture
def open_tab(browser):
    """A function that opens a URL. A script error or a violation of the page's policy fails the test."""
    context = browser.new_context()
    context.set_default_timeout(60_000)
    errors = []

    def record_console_message(message):
        if not message.text.startswith("Failed to load resource"):  # the page reports these itself
            errors.append(message.text)

    def open_url(url, width=1280):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", record_console_message)
        page.goto(url)
        return page

    yield open_url
    context.close()
    assert not errors
