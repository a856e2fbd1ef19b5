"""The pages in headless Chromium. `open_page` also fails a test on any network request or script error."""

import base64
import dataclasses
import itertools
import re
import shutil
from pathlib import Path

import pytest

from guidecap.base import paths
from guidecap.base.files import read_json, write_json
from guidecap.reporting.report import render_report_page
from stages import report
from tests.reporting.factories import get_image_ids, get_labeled_numbers

pytestmark = pytest.mark.slow

MARKUP_ID = "<b>&'.png"


def get_corner_opacities(page):
    """Return the attention overlay's opacity at its four corners, in row-major order."""
    return page.locator("canvas").evaluate(
        """canvas => {
            const { width, height } = canvas;
            const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
            const getOpacity = (x, y) => data[4 * (y * width + x) + 3];
            return [0, height - 1].flatMap(y => [getOpacity(0, y), getOpacity(width - 1, y)]);
        }"""
    )


def compute_luminance(css_color):
    """Return WCAG's relative luminance of an `rgb(...)` color."""
    channels = (int(value) / 255 for value in re.findall(r"\d+", css_color))
    linear_channels = (
        channel / 12.92 if channel <= 0.04045 else ((channel + 0.055) / 1.055) ** 2.4 for channel in channels
    )
    weights = (0.2126, 0.7152, 0.0722)
    return sum(weight * channel for weight, channel in zip(weights, linear_channels, strict=True))


@pytest.fixture
def page(render_report, open_page):
    render_report()
    return open_page(paths.REPORT)


def test_score_tile_shows_interval(page):
    score = read_json(paths.METRICS / "scores.json")["val"]["cider"]
    low, high = read_json(paths.SCORES / "intervals.json")["val"]["cider"]
    tile_words = page.locator("#val-scores div", has_text="CIDEr").inner_text().split()
    assert tile_words == ["CIDEr", f"{score:.1f}", f"{low:.1f}", "to", f"{high:.1f}"]
    assert not page.is_visible("#test-scores")


def test_word_hover_and_focus_show_attention_overlay(render_report, open_page):
    top_right_weights = base64.b64encode(bytes([0, 255, 0, 0])).decode()
    bottom_left_weights = base64.b64encode(bytes([0, 0, 255, 0])).decode()
    attention_maps = [["<a>", top_right_weights], [" car", bottom_left_weights]]
    write_json(paths.ATTENTION, {"val": [attention_maps] * 3})
    render_report()
    page = open_page(paths.REPORT)
    assert page.locator(".caption").first.text_content() == "<a> car"
    page.fill("#words", "cars")
    assert page.locator(".word mark").all_text_contents() == ["car"]
    page.fill("#words", "")
    assert not page.locator("canvas").count()
    page.locator(".word").first.hover()
    assert get_corner_opacities(page) == [217, 0, 217, 217]
    assert page.locator("canvas").bounding_box() == page.locator("img").first.bounding_box()
    page.mouse.move(0, 0)
    assert not page.locator("canvas").count()
    page.reload()  # Chromium logs a warning if a canvas is read twice
    page.locator(".word").first.focus()
    page.keyboard.press("ArrowRight")
    assert get_corner_opacities(page) == [217, 217, 0, 217]


def test_order_control_sorts_cards(page):
    assert get_image_ids(page)[0] == "car9.png"
    scores = get_labeled_numbers(page, ".card-score")
    assert scores == sorted(set(scores))
    page.select_option("#order", label="Best first")
    scores = get_labeled_numbers(page, ".card-score")
    assert scores == sorted(set(scores), reverse=True)
    page.select_option("#order", label="By image id")
    assert get_image_ids(page) == [MARKUP_ID, "car9.png", "car10.png"]
    page.select_option("#order", label="Least confident first")
    assert get_image_ids(page) == ["car10.png", "car9.png", MARKUP_ID]
    confidences = get_labeled_numbers(page, ".confidence")
    assert 0 < confidences[0] < confidences[1] < confidences[2] < 1


def test_query_filters_cards_and_highlights_words(page):
    for field, query, expected_ids, expected_highlights in [
        ("captions", "CAR", ["car10.png"], ["car"]),
        ("captions", "carr", ["car9.png"], ["carrying"]),
        ("captions", "bag a", ["car9.png"], ["a", "a", "bag"]),
        ("captions", "red bag", [], []),
        ("captions", "café", [], []),
        ("references", "cafe\u0301", ["car9.png"], ["Café"]),
        ("id", "car10.png", ["car10.png"], ["car10.png"]),
    ]:
        page.select_option("#field", field)
        page.fill("#words", query)
        assert get_image_ids(page) == expected_ids
        assert page.locator("mark").all_text_contents() == expected_highlights
        assert page.inner_text("#match-summary").startswith("1 of 3" if expected_ids else "No image")


def test_match_summary_lists_matched_and_skipped_words(page):
    for query, expected_words in ("car", "car; not carrying"), ("ca", "car, carrying"), ("bag", "bag"):
        page.fill("#words", query)
        assert page.inner_text("#match-summary").endswith(f" · matched {expected_words}")


def test_url_fragment_stores_filter_and_order(page):
    page.fill("#words", "caf &")
    page.select_option("#field", "references")
    page.select_option("#order", "id")
    url = page.url
    assert url.endswith("#words=caf+%26&field=references&order=id")
    page.goto(url.partition("#")[0] + "#field=none&order=__proto__")
    page.locator("article").nth(2).wait_for()
    assert page.input_value("#field") == "captions"
    assert page.input_value("#order") == "rising"
    page.goto(url)
    page.reload()
    assert get_image_ids(page) == ["car9.png"]
    assert page.input_value("#words") == "caf &"
    assert page.input_value("#order") == "id"


@pytest.mark.parametrize("width", [320, 1366])
def test_focused_element_is_not_covered_by_controls(page, width):
    page.set_viewport_size({"width": width, "height": 300})
    summary = page.locator("article summary").first
    summary.evaluate("element => scrollBy(0, element.getBoundingClientRect().top - 10)")
    summary.focus()
    controls_box = page.locator("#controls").bounding_box()
    assert summary.bounding_box()["y"] >= controls_box["y"] + controls_box["height"]


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_highlights_meet_wcag_contrast_ratio(page, color_scheme):
    page.emulate_media(color_scheme=color_scheme)
    for field, query in ("captions", "car"), ("references", "car"), ("retrieved", "kite"), ("id", "png"):
        page.select_option("#field", field)
        page.fill("#words", query)
        colors = page.locator("mark").first.evaluate(
            "element => [getComputedStyle(element).color, getComputedStyle(element).backgroundColor]"
        )
        min_luminance, max_luminance = sorted(map(compute_luminance, colors))
        assert (max_luminance + 0.05) / (min_luminance + 0.05) >= 4.5


def test_ensemble_report_attributes_curves_to_first_member(render_report, write_run_outputs, open_page):
    write_run_outputs(member_count=3)
    render_report()
    page = open_page(paths.REPORT)
    assert "1,234 parameters in an ensemble of 3" in page.inner_text("header")
    assert "The curves are the first member's" in page.inner_text("main")


def test_match_in_collapsed_list_expands_it(page):
    page.select_option("#field", "retrieved")
    page.fill("#words", "string")
    assert page.locator("mark:visible").count() == 3


def test_markup_is_rendered_as_text(page, markup):
    card = page.locator("article", has_text=MARKUP_ID)
    assert card.locator(".caption").text_content() == markup
    assert card.locator(".references").text_content() == f"see {markup}"
    assert markup in card.locator(".retrieved li").all_text_contents()
    assert page.title().startswith("custom on <i>toy</i>")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [640] * 3
    assert page.locator("h1 i, .image-id b").count() == 0


def test_comparison_shows_both_captions_in_one_row(render_comparison, open_page, markup):
    Path("photos/red.png").unlink()
    page = open_page(render_comparison().path)
    assert get_image_ids(page) == ["car9.png", MARKUP_ID, "car10.png"]
    caption_a, caption_b = page.locator("article").first.locator(".caption").all()
    assert caption_a.text_content() == "a man carrying a bag"
    assert caption_b.text_content() == "green café door"
    assert caption_a.bounding_box()["y"] == caption_b.bounding_box()["y"]
    assert page.locator("#parameters tr").nth(1).locator("*").all_text_contents() == ["beam", "1", markup]
    page.select_option("#order", label="Losses first")
    assert get_image_ids(page) == ["car10.png", MARKUP_ID, "car9.png"]
    assert [card.locator("img").count() for card in page.locator("article").all()] == [0, 1, 1]
    assert page.locator("article").first.locator(".caption").last.inner_text() == "nothing"


def test_comparison_filters_captions_of_either_run(render_comparison, open_page):
    page = open_page(render_comparison().path)
    page.fill("#words", "green")
    for label, expected_ids in [
        ("in captions", ["car9.png"]),
        ("in A's captions", []),
        ("in B's captions", ["car9.png"]),
    ]:
        page.select_option("#field", label=label)
        assert get_image_ids(page) == expected_ids
        assert page.locator("mark").count() == len(expected_ids)


def test_leaderboard_shows_all_captions_without_image_files(render_comparison, open_page):
    shutil.rmtree("photos")
    page = open_page(render_comparison("HEAD").path)
    run_names = [text.split()[1] for text in page.locator("#leaderboard tr + tr th").all_text_contents()]
    captions = page.locator("article", has_text="car9.png").locator(".caption").all_text_contents()
    assert sorted(run_names) == ["HEAD", "HEAD", "workspace"]
    assert len(captions) == 3
    assert captions[run_names.index("workspace")] == "green café door"
    assert page.locator("img").count() == 0


def test_pages_do_not_overflow_narrow_viewport(render_comparison, render_report, open_page):
    render_report()
    for path in paths.REPORT, render_comparison().path, render_comparison("HEAD").path:
        assert open_page(path, width=320).evaluate("document.documentElement.scrollWidth") == 320


@pytest.mark.parametrize("width", [320, 521])
def test_difference_cells_do_not_overlap_in_narrow_viewport(render_comparison, open_page, width):
    row = open_page(render_comparison().path, width).locator("#differences tr").last
    text_boxes = row.locator("th, td:not(.plot)").evaluate_all(
        """cells => cells.map(cell => {
            const range = new Range();
            range.selectNodeContents(cell);
            return range.getBoundingClientRect();
        })"""
    )
    for box, other_box in itertools.combinations(text_boxes, 2):
        horizontal_gap = max(box["left"] - other_box["right"], other_box["left"] - box["right"])
        assert abs(box["y"] - other_box["y"]) > 10 or horizontal_gap >= 8


def test_gallery_of_5000_images_renders_lazily(render_report, open_page, monkeypatch):
    def render_replicated_page(report_data):
        image = report_data.images[0]
        images = [
            dataclasses.replace(image, image_id=index, caption=f"dog {index}", cider=index)
            for index in range(5000)
        ]
        image_ids = [str(index) for index in range(5000)]
        replicated_data = dataclasses.replace(
            report_data,
            images=images,
            image_files=dict.fromkeys(image_ids, report_data.image_files[image.image_id]),
            retrieved_captions=dict.fromkeys(image_ids, report_data.retrieved_captions[image.image_id]),
            confidences=dict.fromkeys(image_ids, 0.5),
            calibration_evidence=(),
        )
        return render_report_page(replicated_data)

    monkeypatch.setattr(report, "render_report_page", render_replicated_page)
    monkeypatch.setattr("guidecap.reporting.thumbnails._encode_thumbnail", lambda image_file, max_side: None)
    render_report()
    page = open_page(paths.REPORT)
    assert page.inner_text("#match-summary").startswith("5,000 images")
    initial_count = len(get_image_ids(page))
    assert initial_count < 100
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    page.locator("article").nth(initial_count).wait_for()
    rendered_ids = get_image_ids(page)
    assert rendered_ids == [str(index) for index in range(len(rendered_ids))]
    page.select_option("#order", label="Best first")
    assert get_image_ids(page)[0] == "4999"
    page.fill("#words", "dog 2500")
    assert get_image_ids(page) == ["2500"]
