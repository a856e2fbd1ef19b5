"""Pages that are rendered directly from captions, without a project."""

import hashlib
from pathlib import Path

from PIL import Image

from guidecap.evaluation.comparison import Comparison, RankedRun
from guidecap.evaluation.comparison_page import render_comparison_page
from guidecap.reporting.report import ReportData, render_report_page
from guidecap.reporting.thumbnails import ImageFile
from guidecap.scoring import bootstrap, record
from guidecap.scoring.baselines import compare_with_baselines
from guidecap.scoring.keywords import KeywordSpec, summarize_keywords
from guidecap.scoring.statistics import compute_corpus_scores, score_images

PAGE_KINDS = "report", "comparison", "leaderboard"


def create_image_file(directory, size=(1200, 900)):
    path = directory / "image.png"
    Image.new("RGB", size, "teal").save(path)
    return ImageFile(path, hashlib.sha256(path.read_bytes()).hexdigest())


def build_report_data(images, image_file, **optional_fields):
    """Return a `ReportData` with only the required fields and `optional_fields`."""
    intervals = {
        "confidence": 0.95,
        "signature": {"val": record.compute_signature(images)},
        "val": bootstrap.compute_intervals(images),
    }
    return ReportData(
        "val",
        images,
        {str(image.image_id): image_file for image in images},
        model={"name": "custom"},
        captions={"dataset": "toy"},
        scores={"val": compute_corpus_scores(images)},
        intervals=intervals,
        **optional_fields,
    )


def write_page(directory, page_kind, references, captions_by_run, params_by_run=None) -> Path:
    """Write a page of `page_kind`, with as many of the first runs as that kind can show."""
    image_file = create_image_file(directory)
    constant_captions = dict.fromkeys(map(str, references), "a <b>constant</b> caption")
    nearest_captions = {str(image_id): texts[0] for image_id, texts in references.items()}
    baseline_captions = {"constant": constant_captions, "nearest": nearest_captions}
    runs = [
        RankedRun(
            name,
            score_images(captions, references),
            (params_by_run or {}).get(name, {}),
            baseline_captions=baseline_captions,
        )
        for name, captions in captions_by_run.items()
    ]
    if page_kind == "report":
        report_data = build_report_data(
            runs[0].images,
            image_file,
            baselines=compare_with_baselines(runs[0].images, baseline_captions, KeywordSpec()).serialize(),
            baseline_captions=baseline_captions,
            keywords=summarize_keywords(captions_by_run[runs[0].name], references, KeywordSpec()),
        )
        html = render_report_page(report_data)
    else:
        is_leaderboard = page_kind == "leaderboard"
        image_hashes = [image_file.sha256] * len(references)
        comparison = Comparison(
            runs[: {"evaluation": 1, "comparison": 2}.get(page_kind)],
            "val images",
            image_hashes,
            [],
            is_leaderboard=is_leaderboard,
        )
        html = render_comparison_page(comparison, [image_file])
    path = directory / f"{page_kind}.html"
    path.write_bytes(html)
    return path


def get_image_ids(page):
    return page.locator("#cards .image-id").all_text_contents()


def get_labeled_numbers(page, selector):
    """Return the number in each element of `selector`, whose text is like `CIDEr 12.3`."""
    return [float(text.split()[1]) for text in page.locator(selector).all_text_contents()]
