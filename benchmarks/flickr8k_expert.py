"""Correlate the scores with Flickr8k-Expert's human ratings (Hodosh et al., 2013).

Usage: python benchmarks/flickr8k_expert.py ExpertAnnotations.txt Flickr8k.token.txt Flicker8k_Dataset

As in Hessel et al. (2021), pairs whose caption is a reference of their image are excluded, and each rating is
one observation. The tuning half, every other image in name order, selected the formula with references.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau

from guidecap.base.errors import exit_on_error
from guidecap.compute.process import configure_process, retain_freed_memory
from guidecap.pretrained.hub import SIGLIP
from guidecap.scoring.statistics import score_images
from guidecap.scoring.table import format_table

REFERENCE_COUNT = 5


def compute_tau_c(scores: np.ndarray, ratings: np.ndarray) -> float:
    """Return Kendall's tau-c, times 100. `ratings` has shape (pair_count, rater_count)."""
    return 100 * kendalltau(scores.repeat(ratings.shape[1]), ratings.ravel(), variant="c").statistic


def main(annotations_file: Path, captions_file: Path, image_directory: Path, model_reference: str) -> None:
    from guidecap.evaluation.image_text import IMAGE_TEXT_METRICS, score_image_text

    caption_by_id = dict(line.split("\t") for line in captions_file.read_text("utf-8").splitlines())
    pairs = []
    for line in annotations_file.read_text("utf-8").splitlines():
        image_name, caption_id, *pair_ratings = line.split("\t")
        image_references = [caption_by_id[f"{image_name}#{index}"] for index in range(REFERENCE_COUNT)]
        if caption_by_id[caption_id] not in image_references:
            pairs.append((image_name, caption_by_id[caption_id], image_references, pair_ratings))
    image_names, captions, references, rating_rows = zip(*pairs, strict=True)
    ratings = np.array(rating_rows, int)

    image_paths = [str(image_directory / name) for name in image_names]
    result = score_image_text(image_paths, captions, references, model_reference)
    scored_images = score_images(dict(enumerate(captions)), dict(enumerate(references)))
    scores_by_label = {"CIDEr": [image.cider for image in scored_images]}
    for metric, label in IMAGE_TEXT_METRICS.items():
        scores_by_label[label] = result.scores_by_metric[metric]

    is_tuning = np.isin(image_names, sorted(set(image_names))[::2])
    masks = {"all": np.ones_like(is_tuning), "tuning half": is_tuning, "held-out half": ~is_tuning}
    rows = [["Kendall's tau-c", *masks], ["pairs", *(f"{mask.sum():,}" for mask in masks.values())]]
    for label, scores in scores_by_label.items():
        correlations = (compute_tau_c(np.array(scores)[mask], ratings[mask]) for mask in masks.values())
        rows.append([label, *(f"{correlation:.1f}" for correlation in correlations)])
    print(format_table(rows), result.signature, sep="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument_name in "annotations_file", "captions_file", "image_directory":
        parser.add_argument(argument_name, type=Path)
    parser.add_argument("--image-text-model", dest="model_reference", default=SIGLIP)
    configure_process()
    retain_freed_memory()
    with exit_on_error():
        main(**vars(parser.parse_args()))
