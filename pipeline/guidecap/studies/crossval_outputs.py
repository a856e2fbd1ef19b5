"""Score a cross-validation over all its folds, and write the files of its directory."""

import tempfile
import textwrap
from pathlib import Path
from typing import Any

from guidecap.base import paths
from guidecap.base.atomic import write_bytes_atomically
from guidecap.base.files import write_json
from guidecap.evaluation.scored_run import score_seeds
from guidecap.reporting.report import ReportData, render_report_page
from guidecap.reporting.thumbnails import ImageFile
from guidecap.runs.crossval import HELD_OUT, RECORD_FILE_NAME, CrossValidationRecord
from guidecap.runs.run import Run
from guidecap.scoring import bootstrap
from guidecap.scoring.keywords import KeywordSpec, summarize_keywords
from guidecap.scoring.ranking_metric import select_ranking_metric
from guidecap.scoring.record import DEDUPLICATED_SUFFIX, compute_signature
from guidecap.scoring.seed_noise import Trainings
from guidecap.scoring.statistics import METRICS, compute_corpus_scores
from guidecap.scoring.table import TERMINAL_WIDTH, format_intervals_table, format_table

REPORT_FILE_NAME = "report.html"
DERIVED_FILE_NAMES = ("captions.json", "scores.json", "baselines.json", "keywords.json", REPORT_FILE_NAME)


def save_record(record: CrossValidationRecord, result_directory: Path) -> None:
    """Replace the record, after deleting the files that were derived from the previous one."""
    for file_name in DERIVED_FILE_NAMES:
        (result_directory / file_name).unlink(missing_ok=True)
    write_bytes_atomically(result_directory / RECORD_FILE_NAME, record.model_dump_json().encode())


class PooledScores:
    """The scores of all folds as one corpus. With several seeds, they are the means over the seeds."""

    def __init__(self, record: CrossValidationRecord) -> None:
        self.record = record
        keyword_spec = KeywordSpec.from_params(record.params)
        subsets = {HELD_OUT: record.images}
        unique_images = [image for image in record.images if not image.is_leaked]
        self.leaked_count = len(record.images) - len(unique_images)
        if self.leaked_count and unique_images:
            subsets[HELD_OUT + DEDUPLICATED_SUFFIX] = unique_images
        trainings_by_subset = {
            name: Trainings(score_seeds(images, keyword_spec), [image.fold for image in images])
            for name, images in subsets.items()
        }
        self.scores = {}
        self.intervals = {}
        for name, trainings in trainings_by_subset.items():
            self.scores[name] = compute_corpus_scores(trainings.mean_images)
            self.intervals[name] = bootstrap.compute_intervals(trainings.mean_images)
        self.trainings = trainings_by_subset[HELD_OUT]
        self.scores_by_seed = list(map(compute_corpus_scores, self.trainings.images_by_seed))
        self.baseline_report = self.trainings.compare_with_baselines(record.baseline_captions, keyword_spec)
        self.captions = {image.id: image.captions[0] for image in record.images}
        references = {image.id: image.references for image in record.images}
        self.keywords = summarize_keywords(self.captions, references, keyword_spec)

    def format_notes(self) -> list[str]:
        record = self.record
        notes = [
            f"{len(record.images):,} images in {record.fold_count} folds, "
            "each captioned by a model that was trained on the other folds."
        ]
        if not record.params["dataset.folds_exclude_test"]:
            notes.append("They include the test split, which --exclude-test would keep for a final result.")
        if record.seed_count > 1:
            metric = select_ranking_metric(self.trainings.mean_images)
            seed_scores = ", ".join(f"{scores[metric]:.1f}" for scores in self.scores_by_seed)
            notes.append(
                f"Scores are means of {record.seed_count} seeds ({METRICS[metric]} {seed_scores}), and the "
                "verdicts include their noise. Captions and keywords are the first seed's."
            )
        return notes

    def format_summary(self) -> str:
        """Return the text for the terminal."""
        sections = [
            textwrap.fill(" ".join(self.format_notes()), TERMINAL_WIDTH, break_on_hyphens=False),
            format_intervals_table(self.scores[HELD_OUT], self.intervals[HELD_OUT]),
        ]
        if self.leaked_count:
            sections.append(
                f"{self.leaked_count:,} images have a near duplicate outside their fold, "
                "which inflates these scores."
            )
        if (name := HELD_OUT + DEDUPLICATED_SUFFIX) in self.scores:
            sections[-1] += (
                f" Without them:\n{format_intervals_table(self.scores[name], self.intervals[name])}"
            )
        verdict = textwrap.fill(self.baseline_report.format_verdict(), TERMINAL_WIDTH)
        sections.append(f"{verdict}\n{format_table(self.baseline_report.build_rows())}")
        return "\n\n".join(sections)

    def write_tables(self, result_directory: Path) -> None:
        results = [{"image_id": image_id, "caption": caption} for image_id, caption in self.captions.items()]
        write_json(result_directory / "captions.json", results)
        scores = self.scores | {"intervals": self.intervals, "seeds": self.scores_by_seed}
        write_json(result_directory / "scores.json", scores)
        write_json(result_directory / "baselines.json", {HELD_OUT: self.baseline_report.serialize()})
        write_json(result_directory / "keywords.json", {HELD_OUT: self.keywords})

    def write_report(self, result_directory: Path, project_directory: Path) -> None:
        record = self.record
        intervals: dict[str, Any] = {
            "confidence": bootstrap.CONFIDENCE_LEVEL,
            "signature": {HELD_OUT: compute_signature(self.trainings.mean_images)},
            "duplicate_counts": {HELD_OUT: self.leaked_count},
            **self.intervals,
        }
        with tempfile.TemporaryDirectory(prefix="guidecap-") as temporary_directory:
            # The workspace lacks the images that `dataset` extracts, unless it has run with this dataset.
            last_run = Run(record.experiments[-1][-1], project_directory)
            last_run.fetch_directory(
                paths.EXTRACTED_IMAGES, Path(temporary_directory, paths.EXTRACTED_IMAGES)
            )
            image_files = {}
            for image in record.images:
                is_extracted = Path(image.path).is_relative_to(paths.EXTRACTED_IMAGES)
                base_directory = temporary_directory if is_extracted else project_directory
                image_files[str(image.id)] = ImageFile(Path(base_directory, image.path), image.sha256)
            report_data = ReportData(
                HELD_OUT,
                self.trainings.images_by_seed[0],  # each card's score is that of its caption
                image_files,
                model={"name": record.params["decoder"]},
                captions={"dataset": record.dataset_name},
                scores=self.scores,
                intervals=intervals,
                baselines=self.baseline_report.serialize(),
                baseline_captions=record.baseline_captions,
                keywords=self.keywords,
                notes=self.format_notes(),
                confidences={str(image.id): image.confidence for image in record.images},
            )
            page = render_report_page(report_data)
        write_bytes_atomically(result_directory / REPORT_FILE_NAME, page)
