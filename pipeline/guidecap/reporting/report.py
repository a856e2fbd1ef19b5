"""The HTML report of one run: its scores, its training curves, and each image with its caption."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from statistics import fmean
from typing import Any

from guidecap.base.errors import UserError
from guidecap.reporting.charts import Chart, build_length_chart
from guidecap.reporting.page import Card, add_card_keywords, render_page, subsample_evenly
from guidecap.reporting.thumbnails import ImageFile, create_thumbnails
from guidecap.scoring.baseline_captions import BaselineCaptions
from guidecap.scoring.confidence import Evidence, cross_fit_confidences
from guidecap.scoring.describe import compute_length_distribution
from guidecap.scoring.ranking_metric import RankingMetric, get_image_score, select_ranking_metric
from guidecap.scoring.record import DEDUPLICATED_SUFFIX
from guidecap.scoring.statistics import METRICS, MIN_RELIABLE_IMAGE_COUNT, ScoredImage

MIN_QUARTILE_IMAGE_COUNT = 25  # the mean score of fewer images is mostly noise


@dataclass(frozen=True)
class ReportData:
    """The outputs of a completed run. Per-image mappings are keyed by the image id as a string.

    The page omits the parts whose optional fields are empty.
    """

    split: str  # the key of `images` in `scores`, `intervals` and `captions`
    images: Sequence[ScoredImage]
    image_files: Mapping[str, ImageFile]
    _: KW_ONLY
    # The contents of the JSON files with these names:
    model: Mapping[str, Any]  # only "name" is required
    captions: Mapping[str, Any]  # only "dataset" is required
    scores: Mapping[str, Any]
    intervals: Mapping[str, Any]
    train: Mapping[str, Any] = field(default_factory=dict)
    curves: Sequence[Mapping[str, float]] = ()  # requires `train`
    baselines: Mapping[str, Any] = field(default_factory=dict)  # from `BaselineReport.serialize`
    baseline_captions: BaselineCaptions = field(default_factory=dict)
    keywords: Mapping[str, Any] = field(default_factory=dict)  # from `summarize_keywords`
    notes: Sequence[str] = ()  # sentences for the heading
    retrieved_captions: Mapping[str, list[str]] = field(default_factory=dict)
    confidences: Mapping[str, float] = field(default_factory=dict)
    # Set if the calibration behind `confidences` was fitted on `images`, in their order.
    calibration_evidence: Sequence[Evidence] = ()
    attention_maps: Mapping[str, Sequence[Sequence[str]]] = field(default_factory=dict)


def render_report_page(report_data: ReportData) -> bytes:
    loss_series = {
        split: [(row["epoch"], row[f"{split}_loss"]) for row in report_data.curves]
        for split in ("train", "val")
    }
    metric = select_ranking_metric(report_data.images)
    image_count = len(report_data.images)
    return render_page(
        "report.html",
        run=report_data,
        deduplicated_suffix=DEDUPLICATED_SUFFIX,
        image_count=image_count,
        has_few_images=image_count < MIN_RELIABLE_IMAGE_COUNT,
        loss_chart=Chart.fit_series(loss_series),
        length_chart=build_length_chart({"captions": compute_length_distribution(report_data.images)}),
        ranking_metric=metric,
        metric_label=METRICS[metric],
        quartile_scores=_compute_quartile_scores(report_data, metric),
        min_quartile_image_count=MIN_QUARTILE_IMAGE_COUNT,
        cards=_build_cards(report_data, metric),
    )


def _compute_quartile_scores(report_data: ReportData, metric: RankingMetric) -> list[float]:
    """Return the mean scores of the lowest and highest held-out confidence quartiles, or [] if too small."""
    quartile_size = len(report_data.images) // 4
    if quartile_size < MIN_QUARTILE_IMAGE_COUNT or not report_data.confidences:
        return []
    scores = [get_image_score(image, metric) for image in report_data.images]
    if report_data.calibration_evidence:
        confidences = cross_fit_confidences(report_data.calibration_evidence, scores)
    else:
        confidences = [report_data.confidences[str(image.image_id)] for image in report_data.images]
    sorted_scores = [scores[index] for index in sorted(range(len(scores)), key=confidences.__getitem__)]
    return [fmean(sorted_scores[:quartile_size]), fmean(sorted_scores[-quartile_size:])]


def _build_cards(report_data: ReportData, metric: RankingMetric) -> list[Card]:
    images = subsample_evenly(sorted(report_data.images, key=lambda image: get_image_score(image, metric)))
    thumbnails = create_thumbnails([report_data.image_files[str(image.image_id)] for image in images])
    cards = []
    for image, thumbnail in zip(images, thumbnails, strict=True):
        if isinstance(thumbnail, UserError):  # DVC would cache an incomplete page permanently
            raise thumbnail
        image_id = str(image.image_id)
        score = round(get_image_score(image, metric), 3)
        cards.append(
            Card(
                id=image_id,
                thumbnail=thumbnail,
                score=score,
                captions=[(image.caption, score)],
                references=image.references,
                retrieved=report_data.retrieved_captions.get(image_id, []),
                confidence=report_data.confidences.get(image_id),
                attentionMaps=report_data.attention_maps.get(image_id, []),
            )
        )
    add_card_keywords(cards, report_data.keywords)
    return cards
