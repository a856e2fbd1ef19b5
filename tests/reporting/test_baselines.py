"""The baselines and the keyword table, in headless Chromium."""

import pytest

from tests.reporting.factories import get_image_ids, write_page

pytestmark = pytest.mark.slow

NOUNS = [
    "battery",
    "cable",
    "switch",
    "fuse",
    "relay",
    "diode",
    "motor",
    "valve",
    "pump",
    "filter",
    "sensor",
    "lamp",
]
REFERENCES = {index: [f"a {noun} on the shelf"] for index, noun in enumerate(NOUNS)}
CAPTIONS_BY_RUN = {
    "constant": dict.fromkeys(REFERENCES, "a cable on the shelf") | {2: "a café on the shelf"},
    "exact": {image_id: texts[0] for image_id, texts in REFERENCES.items()},
}


@pytest.mark.parametrize("page_kind", ["report", "evaluation"])
def test_failed_verdict_is_on_first_screen_of_phone(tmp_path, open_page, page_kind):
    page = open_page(write_page(tmp_path, page_kind, REFERENCES, CAPTIONS_BY_RUN), width=320)
    verdict = page.locator(".verdict.worse")
    assert "no clear sign of using the image" in verdict.inner_text()
    box = verdict.bounding_box()
    assert box["y"] + box["height"] < 480
    assert page.locator(".baselines td:last-child").all_inner_texts() == ["", "better", "worse", "unclear"]
    assert page.inner_text(".baselines small") == "a <b>constant</b> caption"


@pytest.mark.parametrize(
    ("page_kind", "expected_names"),
    [("comparison", ["constant", "exact"]), ("leaderboard", ["exact", "constant"])],
)
def test_each_run_has_its_own_verdict(tmp_path, open_page, page_kind, expected_names):
    page = open_page(write_page(tmp_path, page_kind, REFERENCES, CAPTIONS_BY_RUN))
    assert "Keyword F1" in page.inner_text("#differences, #leaderboard")
    for section, name in zip(page.locator(".run-baselines").all(), expected_names, strict=True):
        assert name in section.locator("h2").inner_text()
        assert ("The model uses the image" in section.inner_text()) == (name == "exact")


@pytest.mark.parametrize("page_kind", ["report", "evaluation"])
def test_keyword_count_filters_gallery(tmp_path, open_page, page_kind):
    page = open_page(write_page(tmp_path, page_kind, REFERENCES, CAPTIONS_BY_RUN))
    page.click("#keywords summary")
    for keyword, column, outcome, expected_ids in [
        ("cable", 2, "invented", [0, *range(3, 12)]),
        ("cable", 3, "correct", [1]),
        ("valve", 1, "missed", [7]),
        ("café", 2, "invented", [2]),
    ]:
        page.fill("#words", "unmatched")
        cell = page.locator(".keywords tr", has_text=keyword).locator("td").nth(column - 1)
        assert cell.inner_text() == str(len(expected_ids))
        cell.locator("a").click()
        page.get_by_role("button", name=f"{outcome}: {keyword}").wait_for()
        assert sorted(map(int, get_image_ids(page))) == expected_ids
        assert 0 < page.locator("#cards").bounding_box()["y"] < 300
    page.reload()
    assert page.inner_text(".keyword-errors") == "missed: switch · invented: café"
    page.click("#clear-keyword")
    assert len(get_image_ids(page)) == len(REFERENCES)
    assert page.url.endswith("#")
