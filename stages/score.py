"""Score the val and test captions against their references and baselines, and calibrate confidence on val."""

import shutil
import textwrap
from collections import defaultdict

from pyarrow import parquet

from guidecap.base import paths
from guidecap.base.files import read_json, write_csv, write_json
from guidecap.base.progress import log_message
from guidecap.images.hdf5 import read_features
from guidecap.scoring import bootstrap, record
from guidecap.scoring.baseline_captions import select_baseline_captions
from guidecap.scoring.baselines import BaselineReport, compare_with_baselines
from guidecap.scoring.confidence import Calibration
from guidecap.scoring.describe import compute_length_distribution, describe_captions, normalize_captions
from guidecap.scoring.keywords import KeywordSpec, summarize_keywords
from guidecap.scoring.params import ScoreParams
from guidecap.scoring.ranking_metric import get_image_score, select_ranking_metric
from guidecap.scoring.results import read_results
from guidecap.scoring.statistics import (
    ImageId,
    ScoredImage,
    compute_corpus_scores,
    score_images,
    warn_if_few_images,
)
from guidecap.scoring.table import TERMINAL_WIDTH, format_scores_table, format_table
from guidecap.text.params import Language

type References = dict[ImageId, list[str]]


class CaptionTable:
    """The content of captions.parquet, by image id."""

    def __init__(self) -> None:
        self.references: dict[str, References] = defaultdict(lambda: defaultdict(list))  # by split
        self.feature_rows: dict[ImageId, int] = {}
        self.group_labels: dict[ImageId, int | None] = {}
        self.leaked_ids: set[ImageId] = set()  # with a near duplicate or group member in an earlier split
        for row in parquet.ParquetFile(paths.CAPTIONS).read().to_pylist():
            self.references[row["split"]][row["id"]].append(row["text"])
            self.feature_rows[row["id"]] = row["image"]
            self.group_labels[row["id"]] = row.get("group_label")
            if row.get("is_leaked"):
                self.leaked_ids.add(row["id"])


def main(params: ScoreParams, language: Language) -> None:
    keyword_spec = KeywordSpec(language, params.keywords or ())
    table = CaptionTable()
    references = table.references
    group_labels = table.group_labels
    all_references = (text for split in references.values() for texts in split.values() for text in texts)
    if absent_terms := keyword_spec.find_absent_terms(all_references):
        log_message(f"score.keywords: no caption of the dataset has {', '.join(map(repr, absent_terms))}.")
    keyword_summaries = {}
    scored_splits = {}
    deduplicated_splits = {}
    duplicate_counts = {}
    paths.SCORES.mkdir(parents=True, exist_ok=True)
    for split in "val", "test":
        captions = read_results(paths.GENERATED_CAPTIONS / f"{split}.json", references[split])
        warn_if_few_images(len(captions), split)
        scored_splits[split] = score_images(captions, references[split], keyword_spec, group_labels)
        keyword_summaries[split] = summarize_keywords(captions, references[split], keyword_spec)
        record.get_images_path(split).write_bytes(record.dump_images(scored_splits[split]))
        unique_captions = {
            image_id: text for image_id, text in captions.items() if image_id not in table.leaked_ids
        }
        if duplicate_count := len(captions) - len(unique_captions):
            duplicate_counts[split] = duplicate_count
            log_message(
                f"{split}: {duplicate_count:,} of {len(captions):,} images have a near duplicate or a group "
                f"member in {'train' if split == 'val' else 'train or val'}, which inflates the scores."
            )
            if unique_captions:
                subset_name = split + record.DEDUPLICATED_SUFFIX
                deduplicated_splits[subset_name] = score_images(
                    unique_captions, references[split], keyword_spec, group_labels
                )

    ranking_metric = select_ranking_metric(scored_splits["val"])
    val_scores = [get_image_score(image, ranking_metric) for image in scored_splits["val"]]
    Calibration.fit_to_scores(read_json(paths.CONFIDENCE_INPUTS)["val"], val_scores).save(paths.CALIBRATION)

    scored_subsets = scored_splits | deduplicated_splits
    scores = {name: compute_corpus_scores(images) for name, images in scored_subsets.items()}
    write_json(paths.METRICS / "scores.json", scores)
    intervals = {
        "confidence": bootstrap.CONFIDENCE_LEVEL,
        "resamples": bootstrap.RESAMPLE_COUNT,
        "signature": {split: record.compute_signature(images) for split, images in scored_splits.items()},
        **{name: bootstrap.compute_intervals(images) for name, images in scored_subsets.items()},
    }
    if duplicate_counts:
        intervals["duplicate_counts"] = duplicate_counts
    write_json(record.INTERVALS_PATH, intervals)
    write_json(record.KEYWORDS_PATH, keyword_summaries)

    write_caption_statistics(scored_splits, references["train"])
    for file_name in "train.json", "curves.csv":
        shutil.copyfile(paths.MODEL / file_name, paths.METRICS / file_name)
    baseline_reports = write_baselines(scored_splits, table, keyword_spec)
    print(format_scores_table(scores))
    for split, report in baseline_reports.items():
        verdict = textwrap.fill(f"{split}: {report.format_verdict()}", TERMINAL_WIDTH)
        print("", verdict, format_table(report.build_rows()), sep="\n")
    print("\nChoose between models on val, and keep test for the final result.")


def write_baselines(
    scored_splits: dict[str, list[ScoredImage]], table: CaptionTable, keyword_spec: KeywordSpec
) -> dict[str, BaselineReport]:
    """Write metrics/baselines.json, and the baselines' captions and differences. Return the reports."""
    features = read_features(paths.FEATURES)
    train_references = {table.feature_rows[key]: texts for key, texts in table.references["train"].items()}
    image_ids = [image.image_id for images in scored_splits.values() for image in images]
    feature_rows = {image_id: table.feature_rows[image_id] for image_id in image_ids}
    baseline_captions = select_baseline_captions(train_references, feature_rows, features, keyword_spec)
    reports = {}
    records = {}
    for split, images in scored_splits.items():
        reports[split] = compare_with_baselines(images, baseline_captions, keyword_spec)
        split_captions = {
            name: {str(image.image_id): captions[str(image.image_id)] for image in images}
            for name, captions in baseline_captions.items()
        }
        records[split] = {"captions": split_captions, "differences": reports[split].serialize_differences()}
    write_json(record.BASELINES_PATH, records)
    write_json(
        paths.METRICS / "baselines.json", {split: report.serialize() for split, report in reports.items()}
    )
    return reports


def write_caption_statistics(
    scored_splits: dict[str, list[ScoredImage]], train_references: References
) -> None:
    """Write metrics/captions.json and metrics/lengths.csv."""
    dataset_metrics = read_json(paths.METRICS / "dataset.json")
    train_texts = (text for texts in train_references.values() for text in texts)
    train_captions = normalize_captions(train_texts, scored_splits["val"])
    statistics = {
        "dataset": dataset_metrics["name"],
        "splits": dataset_metrics["splits"],
        "references": record.hash_references(*scored_splits.values()),
        "keywords": scored_splits["val"][0].keyword_signature,
        **{split: describe_captions(images, train_captions) for split, images in scored_splits.items()},
    }
    write_json(paths.METRICS / "captions.json", statistics)
    length_rows = [
        {"length": length, "captions": caption_fraction, "references": reference_fraction}
        for length, caption_fraction, reference_fraction in compute_length_distribution(scored_splits["val"])
    ]
    write_csv(paths.METRICS / "lengths.csv", length_rows)
