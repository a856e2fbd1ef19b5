"""Score an export's captions beside guidecap's, and state every way in which the export is weaker."""

import operator
from dataclasses import dataclass

import numpy as np

from guidecap.export.validation import ExportCaptions, ReferenceCaptions
from guidecap.export.validation_data import ValidationData
from guidecap.generation.params import DecodeParams
from guidecap.scoring.statistics import (
    FAST_METRICS,
    METRICS,
    MIN_RELIABLE_IMAGE_COUNT,
    Scorer,
    compute_fast_scores,
)

# Rounding changes a caption only at a near tie between two tokens. A lower agreement indicates a fault.
MIN_AGREEMENT = 0.9


@dataclass(frozen=True)
class ValidationReport:
    title: str
    rows: list[list[str]]  # a header, then one row per way of captioning
    notes: list[str]
    has_low_agreement: bool


def build_report(
    data: ValidationData,
    params: DecodeParams,
    is_guided: bool,
    reference: ReferenceCaptions,
    exported: ExportCaptions,
) -> ValidationReport:
    image_count = len(data.examples)
    scorer = Scorer(dict(enumerate(example.references for example in data.examples)), data.keyword_spec)
    rows = [["", "same as greedy", *(METRICS[metric] for metric in FAST_METRICS)]]

    def count_matches(captions: list[str]) -> int:
        return sum(map(operator.eq, captions, reference.greedy, strict=True))

    def add_row(label: str, captions: list[str]) -> np.ndarray:
        statistics = [scorer.score_captions(index, [caption])[0] for index, caption in enumerate(captions)]
        (scores,) = compute_fast_scores(np.sum(statistics, axis=0, keepdims=True))
        rows.append([label, f"{count_matches(captions)}/{image_count}", *(f"{x:.2f}" for x in scores)])
        return scores

    search_name = "sampling" if params.is_sampling else f"beam {params.beam}"
    default_scores = add_row(f"guidecap, default ({search_name})", reference.default)
    add_row("guidecap, greedy", reference.greedy)
    script_scores = add_row("export, caption.py", exported.script)

    notes = []
    mismatch_count = image_count - count_matches(exported.script)
    has_low_agreement = (
        mismatch_count > max(1, (1 - MIN_AGREEMENT) * image_count) or mismatch_count == image_count
    )
    if has_low_agreement:
        notes.append(
            f"Warning: the export differs from guidecap's greedy captions on {mismatch_count} of "
            f"{image_count} images, which rounding does not explain."
        )
    if losses := _format_losses(script_scores, default_scores):
        notes.append(f"caption.py uses greedy search, and scores below guidecap's default: {losses}.")
    if exported.plain:
        plain_scores = add_row("export, plain pipeline", exported.plain)
        losses = _format_losses(plain_scores, script_scores)
        if losses or is_guided:
            missing_parts = "the guide" if is_guided else "some decoding constraints"
            comparison = f"and scores below caption.py: {losses}" if losses else "but scores no lower here"
            notes.append(
                f"Without caption.py, as in llama.cpp, the model lacks {missing_parts}, {comparison}."
            )
    if image_count < MIN_RELIABLE_IMAGE_COUNT:
        notes.append(f"On {image_count} images, a small difference in a score may be chance.")
    return ValidationReport(f"{image_count:,} {data.description}, in float32", rows, notes, has_low_agreement)


def _format_losses(scores: np.ndarray, reference_scores: np.ndarray) -> str:
    differences = zip(FAST_METRICS, (scores - reference_scores).round(2), strict=True)
    return ", ".join(f"{METRICS[metric]} {value:.2f}" for metric, value in differences if value < 0)
