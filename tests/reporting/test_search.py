"""The gallery's filter, in headless Chromium."""

import pytest

from tests.reporting.factories import PAGE_KINDS, get_image_ids, get_labeled_numbers, write_page

pytestmark = pytest.mark.slow

# The captions of images 0, 1, ..., and for each query the expected images and highlights.
SEARCH_CASES = {
    "english": (
        [
            "two batteries on the shelves",
            "a red car and a cart",
            "the car is red",
            "men running with a knife",
            "a child caring for a horse",
        ],
        {
            "battery": ([0], ["batteries"]),
            "shelf": ([0], ["shelves"]),
            "cars": ([1, 2], ["car", "car"]),
            "card": ([], []),
            "man runs knives": ([3], ["men", "running", "knife"]),
            "children cared": ([4], ["child", "caring"]),
            "red car": ([1, 2], ["red", "car", "car", "red"]),
            '"red car"': ([1], ["red car"]),
            "“Red Car” cart": ([1], ["red car", "cart"]),
            '"two batt': ([0], ["two batteries"]),
            '"battery"': ([], []),
        },
    ),
    "german": (
        ["zwei Männer und ein Hund", "die Batterien", "eine Hand"],
        {"Mann hunde": ([0], ["Männer", "Hund"]), "Batterie": ([1], ["Batterien"])},
    ),
    "spanish": (["un camión rojo", "los camiones"], {"camion": ([0, 1], ["camión", "camiones"])}),
    "russian": (["две собаки", "собор"], {"собака": ([0], ["собаки"])}),
    "korean": (["고양이가 잔다", "강아지가 뛴다"], {"고양이는": ([0], ["고양이가"])}),
    "arabic": (["الكلب يجري", "قطة"], {"كلب": ([0], ["الكلب"])}),
    "chinese": (["桌上有两节电池", "电线在水池边"], {"电池": ([0], ["电池"]), "池": ([0, 1], ["池", "池"])}),
    "japanese": (["赤いバッテリーです", "テーブル"], {"バッテリー": ([0], ["バッテリー"])}),
    "thai": (["สุนัขวิ่งในสวน", "แมวนอน"], {"วิ่ง": ([0], ["วิ่ง"])}),
}


@pytest.fixture
def open_captions(tmp_path, open_page):
    """A function that opens a page on which two runs have `captions`, which are also the references."""

    def open_page_of_kind(page_kind, captions):
        references = {image_id: [caption] for image_id, caption in captions.items()}
        return open_page(write_page(tmp_path, page_kind, references, {"a": captions, "b": captions}))

    return open_page_of_kind


@pytest.mark.parametrize("language", SEARCH_CASES)
def test_query_matches_word_forms_and_phrases(open_captions, language):
    captions, expected_by_query = SEARCH_CASES[language]
    page = open_captions("report", dict(enumerate(captions)))
    page.select_option("#order", "id")
    for query, expected in expected_by_query.items():
        page.fill("#words", query)
        image_ids = list(map(int, get_image_ids(page)))
        assert (image_ids, page.locator("mark").all_text_contents()) == expected, query


def test_phrase_does_not_span_two_references(tmp_path, open_page):
    references = {"split": ["a red", "car park"], "whole": ["a red car"]}
    page = open_page(write_page(tmp_path, "report", references, {"a": dict.fromkeys(references, "car")}))
    page.select_option("#field", "references")
    page.fill("#words", '"red car"')
    assert get_image_ids(page) == ["whole"]


@pytest.mark.parametrize("page_kind", PAGE_KINDS)
def test_image_id_is_searchable_and_copyable(open_captions, page_kind):
    page = open_captions(page_kind, {"shop/IMG_00231.jpg": "a shop", "7.jpg": "7 cars", "17.jpg": "a dog"})
    for query, expected_ids in [
        ("7", ["7.jpg"]),  # by its caption
        ("7.jpg", ["7.jpg"]),
        ("img", []),
        ("231", ["shop/IMG_00231.jpg"]),
    ]:
        page.fill("#words", query)
        assert get_image_ids(page) == expected_ids
    page.get_by_role("button", name="Copy id").click()
    page.fill("#words", "")
    page.keyboard.press("Control+V")
    assert page.input_value("#words") == "shop/IMG_00231.jpg"
    assert get_image_ids(page) == ["shop/IMG_00231.jpg"]


def test_leaderboard_means_and_order_follow_filter(tmp_path, open_page):
    references = {"x": ["a dog runs on grass"], "y": ["a dog sleeps in bed"], "z": ["two men ride bikes"]}
    captions_by_run = {
        "first": {"x": "a dog runs on grass", "y": "a dog", "z": "two men ride bikes"},
        "second": {"x": "a dog runs", "y": "a dog sleeps in bed", "z": "nothing"},
        "third": {"x": "a dog runs on grass", "y": "one dog", "z": "nothing"},
    }
    page = open_page(write_page(tmp_path, "leaderboard", references, captions_by_run))

    def get_run_order():
        return [text.split()[1] for text in page.locator("#run-means li").all_inner_texts()]

    assert get_run_order() == ["first", "second", "third"]
    page.fill("#words", "dog")
    assert get_run_order() == ["second", "first", "third"]
    assert get_image_ids(page) == ["y", "x"]

    page.select_option("#field", label="in second's captions")
    assert get_image_ids(page) == ["x", "y"]
    run_scores = get_labeled_numbers(page, ".stacked:nth-child(2) .caption-score")
    assert get_labeled_numbers(page, ".card-score") == run_scores
    mean_text = page.inner_text("#match-summary").split(" · ")[1]
    assert float(mean_text.split()[2]) == pytest.approx(sum(run_scores) / 2, abs=0.1)
    assert mean_text.split()[2] == page.inner_text("#run-means b")
