import base64
import dataclasses
import hashlib
import io
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.base.files import read_json
from guidecap.reporting import page, thumbnails
from guidecap.reporting.charts import Axis, Chart, build_length_chart
from guidecap.reporting.report import render_report_page
from guidecap.scoring.statistics import score_images
from tests.reporting.factories import build_report_data, create_image_file


def decode_data_url(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def test_card_has_its_thumbnail_and_captions(render_report, parse_cards, markup):
    cards = parse_cards(render_report())
    assert cards.keys() == {"<b>&'.png", "car10.png", "car9.png"}
    car_card = cards["car10.png"]
    assert car_card["captions"][0][0] == "a red car is parked"
    assert car_card["references"] == ["A red car is parked.", "The red car is parked."]
    assert car_card["retrieved"] == ["Some string.", "The wind.", markup, "A kite.", "Two kites."]
    thumbnail = decode_data_url(car_card["thumbnail"])
    assert thumbnail.size == (640, 480)
    assert thumbnail.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=8)
    mean_score = sum(card["score"] for card in cards.values()) / 3
    assert mean_score == pytest.approx(read_json(paths.METRICS / "scores.json")["val"]["cider"], abs=0.01)


def test_report_shows_stored_baselines_and_keywords_of_its_split(render_report, parse_cards):
    baselines = read_json(paths.METRICS / "baselines.json")
    assert baselines["val"]["verdict"] != baselines["test"]["verdict"]
    for split in "val", "test":
        assert baselines[split]["verdict"] in render_report(split).partition("</header>")[0]
    keywords = parse_cards(render_report())["car9.png"]["keywords"]
    assert sorted(keywords["missed"]) == ["café", "door", "green"]
    assert sorted(keywords["invented"]) == ["bag", "carrying", "man"]


def test_report_omits_parts_without_data(tmp_path):
    report_data = build_report_data(score_images({0: "a dog"}, {0: ["a dog"]}), create_image_file(tmp_path))
    del report_data.scores["val"]["keyword_f1"]
    body = render_report_page(report_data).decode().partition("<body>")[2].partition("<script")[0]
    assert "CIDEr" in body
    assert not re.search("Keyword|Baselines|verdict|Training curves|onfiden|etrieved|on test", body)


def test_report_split_selects_test_images(render_report, parse_cards):
    assert list(parse_cards(render_report("test"))) == ["boat.png"]


def test_retrieved_captions_are_labeled_guides_only_for_retrieval_guide(render_report, write_run_outputs):
    assert "They guided this decoder" in render_report()
    write_run_outputs(guide="embedding")
    assert "did not use them" in render_report()
    assert "guided" not in render_report()


def test_report_notes_when_best_epoch_is_last(render_report, write_run_outputs):
    assert "It was the last" not in render_report()
    write_run_outputs(best_epoch=3)
    assert "It was the last" in render_report()


def test_report_is_reproducible_without_torch_or_absolute_paths(render_report, tmp_path, pytestconfig):
    expected_html = render_report()
    paths.REPORT.unlink()
    code = "import sys; from stages.report import *; main(ReportParams(split='val')); print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": f"{pytestconfig.rootpath}:{pytestconfig.rootpath}/pipeline"}
    module_names = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()
    assert "torch" not in module_names
    assert paths.REPORT.read_text(encoding="utf-8") == expected_html
    assert str(tmp_path) not in expected_html


def test_report_fails_on_missing_or_changed_image(render_report):
    Path("photos/lime.png").replace("photos/red.png")
    with pytest.raises(UserError, match=r"lime\.png: No such file"):
        render_report()
    Image.new("RGB", (640, 480), "lime").save("photos/lime.png")
    with pytest.raises(UserError, match=r"red\.png: the file has changed"):
        render_report()
    assert not paths.REPORT.exists()


def test_large_gallery_keeps_worst_and_best_with_small_thumbnails(render_report, parse_cards, monkeypatch):
    worst_id, _, best_id = parse_cards(render_report())
    monkeypatch.setattr(page, "MAX_CARD_COUNT", 2)
    monkeypatch.setattr(thumbnails, "PAGE_PIXEL_BUDGET", 1)
    html = render_report()
    cards = parse_cards(html)
    assert list(cards) == [worst_id, best_id]
    assert "Showing 2 of the 3 images" in html
    assert decode_data_url(cards[best_id]["thumbnail"]).size == (160, 120)


@pytest.mark.parametrize(
    ("image_count", "expected_side"), [(100, 800), (1000, 339), (2000, 240), (5000, 160)]
)
def test_image_side_decreases_with_image_count(tmp_path, image_count, expected_side):
    (url,) = thumbnails.create_thumbnails([create_image_file(tmp_path)], image_count)
    assert decode_data_url(url).width == expected_side


def render_confidence_quartiles(directory, scores, **optional_fields):
    """Return the two quartile scores on the report of images with `scores`, or [] if it has none."""
    (image,) = score_images({0: "a dog"}, {0: ["a dog"]})
    images = [dataclasses.replace(image, image_id=index, cider=score) for index, score in enumerate(scores)]
    report_data = build_report_data(images, create_image_file(directory, (8, 8)), **optional_fields)
    html = render_report_page(report_data).decode()
    return [float(score) for score in re.findall(r"(?:has a CIDEr of|most confident) (\d+\.\d)", html)]


@pytest.mark.parametrize(("image_count", "expected_scores"), [(15, []), (99, []), (100, [12, 87])])
def test_confidence_quartiles_need_100_images(tmp_path, image_count, expected_scores):
    confidences = {str(index): index / 100 for index in range(image_count)}
    assert (
        render_confidence_quartiles(tmp_path, range(image_count), confidences=confidences) == expected_scores
    )


def test_confidence_quartiles_ignore_calibration_fitted_on_same_images(tmp_path):
    overfitted_confidences = {str(index): index / 100 for index in range(100)}
    noise = np.random.default_rng(0).normal(-2, 1, (100, 2)).tolist()
    low_score, high_score = render_confidence_quartiles(
        tmp_path, range(100), confidences=overfitted_confidences, calibration_evidence=noise
    )
    assert abs(high_score - low_score) < 25


def test_thumbnail_applies_orientation_and_strips_metadata(tmp_path):
    path = tmp_path / "rotated.jpg"
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010E: "at home"})  # Orientation and ImageDescription
    Image.new("RGB", (1600, 800)).save(path, exif=exif)
    image_file = thumbnails.ImageFile(path, hashlib.sha256(path.read_bytes()).hexdigest())
    (url,) = thumbnails.create_thumbnails([image_file])
    thumbnail = decode_data_url(url)
    assert thumbnail.size == (400, 800)
    assert not thumbnail.getexif()


def test_comparison_omits_missing_images_and_redacts_paths(render_comparison, parse_cards, tmp_path):
    Path("photos/red.png").unlink()
    output = render_comparison()
    html = output.path.read_text(encoding="utf-8")
    cards = parse_cards(html)
    assert [image_id for image_id, card in cards.items() if not card["thumbnail"]] == ["car10.png"]
    assert "1 of 3 images are missing" in output.stderr
    assert [text for text, _ in cards["car9.png"]["captions"]] == ["a man carrying a bag", "green café door"]
    assert "workspace is out of date: …/sets/moved has changed." in html
    assert ">…/sets/moved</td>" in html
    assert str(tmp_path) not in html


@pytest.mark.parametrize(
    ("values", "is_discrete", "expected_ticks"),
    [
        ([2.57, 4.61], False, [2.5, 3, 3.5, 4, 4.5, 5]),
        ([-0.12, 0.31], False, [-0.2, -0.1, 0, 0.1, 0.2, 0.3, 0.4]),
        ([0], False, [0, 0.2, 0.4, 0.6, 0.8, 1]),
        ([1], True, [1]),
        ([1, 2, 3], True, [1, 2, 3]),
        ([1, 100], True, [20, 40, 60, 80, 100]),
    ],
)
def test_axis_has_round_ticks_and_covers_values(values, is_discrete, expected_ticks):
    axis = Axis.fit_values(values, 0, 100, is_discrete=is_discrete)
    assert axis.ticks == expected_ticks
    assert all(0 <= axis.map_value(value) <= 100 for value in [*values, *expected_ticks])


def test_chart_drops_non_finite_points():
    assert Chart.fit_series({"val": [(1, 3.0), (2, math.inf), (3, math.nan)]}).series == {"val": [(1, 3.0)]}


def test_length_chart_drops_rare_outlier_and_fills_gaps():
    chart = build_length_chart({"A": [(2, 1, 0.5), (3, 0, 0.5), (900, 0, 0.0001)], "B": [(4, 1, 0)]})
    assert chart.series["references"] == [(2, 50), (3, 50), (4, 0)]
    assert chart.series["B"] == [(2, 0), (3, 0), (4, 100)]
