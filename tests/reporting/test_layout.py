"""The layout of each page at the widths of a phone, a tablet and a laptop, in headless Chromium."""

import itertools

import pytest

from tests.reporting.factories import PAGE_KINDS, get_image_ids, write_page

pytestmark = pytest.mark.slow

WIDTHS = 320, 768, 1024, 1200
REFERENCES = {
    f"inventory/2026/warehouse_north/IMG_{index:05}.jpg": [f"a {color} {noun} on the shelf"]
    for index, (color, noun) in enumerate(
        itertools.product(["red", "green", "blue", "black"], ["battery", "cable", "switch", "fuse"])
    )
}
CAPTIONS_BY_RUN = {
    "transformer-siglip2-finetuned": {image_id: texts[0] for image_id, texts in REFERENCES.items()},
    **{f"exp-baseline-{seed}": dict.fromkeys(REFERENCES, "a red cable") for seed in range(4)},
}
PARAMS_BY_RUN = {
    name: {
        "decoders.transformer.feedforward_multiplier": index,
        "features.model": f"google/{name}-patch16-224",
    }
    for index, name in enumerate(CAPTIONS_BY_RUN)
}
# A scrolling panel hides text without widening the document, so this checks each text node and each panel.
FIND_CLIPPED_TEXT = """() => {
    const clippedTexts = [];
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
        const node = walker.currentNode;
        const range = new Range();
        range.selectNodeContents(node);
        const { left, right, width } = range.getBoundingClientRect();
        const bounds = node.parentElement.closest(".panel, article, body").getBoundingClientRect();
        const isOutside = left < bounds.left || right > Math.min(bounds.right, innerWidth);
        const isSplitNumber = /^[-+\\d.]+$/.test(node.data.trim()) && range.getClientRects().length > 1;
        if (width && (isOutside || isSplitNumber)) clippedTexts.push(node.data);
    }
    return clippedTexts;
}"""


@pytest.fixture(scope="module", params=PAGE_KINDS)
def page_path(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    return write_page(directory, request.param, REFERENCES, CAPTIONS_BY_RUN, PARAMS_BY_RUN)


@pytest.mark.parametrize("width", WIDTHS)
def test_no_text_is_clipped(page_path, open_page, width):
    page = open_page(page_path, width)
    assert page.evaluate(FIND_CLIPPED_TEXT) == []
    assert page.evaluate("document.documentElement.scrollWidth") == width
    # No metric is hidden to make the others fit.
    assert all(cell.is_visible() for cell in page.locator("#leaderboard tr + tr td").all())


@pytest.mark.parametrize("width", WIDTHS[:3])
def test_click_enlarges_image(page_path, open_page, width):
    page = open_page(page_path, width)
    thumbnail = page.locator("#cards img").first
    thumbnail_width = thumbnail.bounding_box()["width"]
    thumbnail.click()
    image = page.locator("dialog img")
    assert image.evaluate("image => image.naturalWidth") == 800
    box = image.bounding_box()
    assert box["width"] >= min(3 * thumbnail_width, 0.9 * width)
    assert box["x"] + box["width"] <= width
    assert box["y"] + box["height"] <= page.viewport_size["height"]
    assert page.locator("dialog .references").is_visible()
    page.mouse.click(1, 1)
    assert not page.is_visible("dialog")


def test_viewer_is_operable_by_keyboard(page_path, open_page):
    page = open_page(page_path)
    page.fill("#words", "red")
    image_ids = get_image_ids(page)
    page.locator("#cards .copy").first.focus()
    for key in "Tab", "Enter", "ArrowLeft", "ArrowRight", "ArrowRight":
        page.keyboard.press(key)
    assert page.inner_text("dialog .image-id") == image_ids[2]
    page.keyboard.press("Escape")
    page.locator("#cards article:nth-child(3) .thumbnail:focus").wait_for()
    assert not page.is_visible("dialog")
