"""Measure the two orders of `guidecap review` on captioned images, with SigLIP 2's features.

Usage: python benchmarks/review_order.py {swaps,corrections} DATASET_DIRECTORY... --cache DIRECTORY

`swaps` exchanges 10% of each dataset's training captions, and reports the percentage of those among the first
15% offered. `corrections` pools the datasets, holds out test images, and captions the others in the page's
order and in a random one. Its learner is the keyword probe: tuning a decoder per point would take days.
"""

import argparse
import hashlib
import tempfile
from collections.abc import Callable, Mapping
from contextlib import chdir
from functools import cache
from pathlib import Path

import numpy as np

from guidecap.base import paths
from guidecap.base.errors import exit_on_error
from guidecap.base.files import read_yaml
from guidecap.compute.process import configure_process
from guidecap.datasets.inventory import ListedImage, list_images
from guidecap.datasets.params import DatasetParams
from guidecap.pretrained.hub import SIGLIP2, Checkpoint
from guidecap.scoring.cider import Cider
from guidecap.scoring.keywords import DEFAULT_KEYWORD_SPEC, KeywordWeights, compute_keyword_f1
from guidecap.scoring.table import format_table
from guidecap.semantic.guides import MIN_KEYWORD_PROBABILITY
from guidecap.semantic.keyword_probe import KeywordProbe
from guidecap.semantic.keyword_reranker import KeywordReranker
from guidecap.server.review.image_files import open_listed_image
from guidecap.server.review.ordering import rank_suspicious_images, select_informative_images
from guidecap.server.review.session import PINNED_COUNT
from guidecap.text.tokens import tokenize_terms

SWAPPED_FRACTION = 0.1
OFFERED_FRACTION = 0.15
CORRECTION_COUNTS = (20, 30, 45, 68, 100, 150)  # each is a third fewer than the next
TEST_IMAGE_COUNT = 120
CANDIDATE_COUNT = 4  # training captions that the reranker chooses from


def read_captioned_images(directory: Path) -> list[ListedImage]:
    values = read_yaml(paths.BUNDLE / paths.PARAMS)["dataset"] | {"path": str(directory.absolute())}
    with (
        tempfile.TemporaryDirectory() as empty_directory,
        chdir(empty_directory),
    ):  # no project's splits apply
        return [image for image in list_images(DatasetParams(**values)) if image.captions]


def read_cached_rows[Source](
    sources: Mapping[str, Source], compute_row: Callable[[Source], np.ndarray], cache_directory: Path
) -> np.ndarray:
    """Stack the files `KEY.npy` for the keys of `sources`, computing those that are missing."""
    cache_directory.mkdir(parents=True, exist_ok=True)
    for key, source in sources.items():
        if not (cache_directory / f"{key}.npy").exists():
            np.save(cache_directory / key, compute_row(source))
    return np.stack([np.load(cache_directory / f"{key}.npy") for key in sources]).astype(np.float32)


@cache
def load_image_embedder() -> Callable[[ListedImage], np.ndarray]:
    import torch

    from guidecap.compute.device import find_device
    from guidecap.images.backbone import Backbone, Embedding
    from guidecap.images.encoders import BackboneEncoder

    backbone = Backbone(BackboneEncoder.resolve(SIGLIP2), find_device(), torch.float32)

    def embed_image(image: ListedImage) -> np.ndarray:
        ((_, result),) = backbone.embed_images([image], open_listed_image, image_count=1)
        if not isinstance(result, Embedding):
            raise result
        return result.features

    return embed_image


@cache
def load_text_embedder() -> Callable[[str], np.ndarray]:
    from guidecap.compute.device import find_device
    from guidecap.pretrained.siglip_text import SiglipTextEncoder, SiglipTokenizer

    checkpoint = Checkpoint.resolve_reference(SIGLIP2)
    tokenizer = SiglipTokenizer(checkpoint)
    encoder = SiglipTextEncoder(checkpoint, tokenizer, find_device())
    return lambda text: encoder.embed_sequences([tokenizer.encode_truncated(text)])[0].cpu().numpy()


def read_features(images: list[ListedImage], cache_directory: Path) -> np.ndarray:
    sources = {image.sha256: image for image in images}
    return read_cached_rows(sources, lambda image: load_image_embedder()(image), cache_directory)


def measure_swap_recall(
    features: np.ndarray, captions: list[str], text_embeddings: Mapping[str, np.ndarray], seed: int
) -> float:
    swapped_indices = np.random.default_rng(seed).permutation(len(captions))
    swapped_indices = swapped_indices[: round(SWAPPED_FRACTION * len(captions))]
    source_indices = np.arange(len(captions))
    source_indices[swapped_indices] = np.roll(swapped_indices, 1)
    references = [[captions[index]] for index in source_indices]
    order = list(rank_suspicious_images(features, references, "english", text_embeddings))
    return 100 * np.isin(swapped_indices, order[: round(OFFERED_FRACTION * len(captions))]).mean()


def report_swaps(directories: list[Path], cache_directory: Path, seed_count: int) -> None:
    rows = []
    for directory in directories:
        images = [image for image in read_captioned_images(directory) if image.split in ("train", None)]
        features = read_features(images, cache_directory)
        captions = [image.captions[0] for image in images]
        texts = {hashlib.sha256(text.encode()).hexdigest(): text for text in captions}
        text_rows = read_cached_rows(texts, lambda text: load_text_embedder()(text), cache_directory)
        row = [directory.name, str(len(images))]
        for text_embeddings in dict(zip(texts.values(), text_rows, strict=True)), {}:
            recalls = [
                measure_swap_recall(features, captions, text_embeddings, seed) for seed in range(seed_count)
            ]
            row.append(f"{np.mean(recalls):.0f} ({min(recalls):.0f} to {max(recalls):.0f})")
        rows.append(row)
    print(format_table([["Dataset", "Images", "With zero-shot", "Keywords only"], *rows]))


def score_learner(
    features: np.ndarray, references: list[list[str]], train_indices: np.ndarray, test_indices: np.ndarray
) -> tuple[float, float]:
    """Return the keyword F1 of the probe, and the CIDEr of the training caption that its reranker prefers."""
    captions = [references[index][0] for index in train_indices]
    probe, _ = KeywordProbe.fit_images(
        features[train_indices], [[text] for text in captions], np.arange(len(captions)), "english"
    )
    test_features = features[test_indices]
    fractions = [DEFAULT_KEYWORD_SPEC.compute_fractions(references[index]) for index in test_indices]
    weights = KeywordWeights(fractions)
    is_predicted = probe.predict_probabilities(test_features) >= MIN_KEYWORD_PROBABILITY
    keyword_lists = (np.array(list(probe.words))[row] for row in is_predicted)
    counts = np.sum(list(map(weights.compute_counts, keyword_lists, fractions, strict=True)), axis=0)

    neighbors = np.argsort(-probe.compute_neighbor_weights(test_features))[:, :CANDIDATE_COUNT]
    candidate_lists = [[captions[index] for index in row] for row in neighbors]
    utilities = KeywordReranker(probe).compute_similarities(test_features, candidate_lists)
    corpus = [list(map(tokenize_terms, references[index])) for index in test_indices]
    cider = Cider(corpus)
    scores = [
        cider.score_captions([tokenize_terms(candidates[np.argmax(values)])], tokens)
        for candidates, values, tokens in zip(candidate_lists, utilities, corpus, strict=True)
    ]
    return 100 * float(compute_keyword_f1(counts)), 100 * float(np.mean(scores))


def simulate_corrections(features: np.ndarray, references: list[list[str]], seed: int) -> np.ndarray:
    """Return the scores, of shape (2 orders, len(CORRECTION_COUNTS), 2 metrics). The random order is last."""
    test_indices, pool = np.split(np.random.default_rng(seed).permutation(len(features)), [TEST_IMAGE_COUNT])
    pinned, candidates = np.split(pool, [PINNED_COUNT])  # the page shows these before any ranking exists
    selected = select_informative_images(features[candidates], features[pinned], max(CORRECTION_COUNTS))
    return np.array(
        [
            [score_learner(features, references, order[:count], test_indices) for count in CORRECTION_COUNTS]
            for order in (np.concatenate([pinned, candidates[selected]]), pool)
        ]
    )


def report_corrections(directories: list[Path], cache_directory: Path, seed_count: int) -> None:
    image_by_hash = {image.sha256: image for path in directories for image in read_captioned_images(path)}
    images = list(image_by_hash.values())
    features = read_features(images, cache_directory)
    references = [image.captions for image in images]
    scores = np.array([simulate_corrections(features, references, seed) for seed in range(seed_count)])
    rows = [["Corrections", *map(str, CORRECTION_COUNTS)]]
    for name, metric_scores in zip(["Keyword F1", "CIDEr"], np.moveaxis(scores, -1, 0), strict=True):
        ordered_means, random_means = metric_scores.mean(0)
        errors = (metric_scores[:, 0] - metric_scores[:, 1]).std(0, ddof=1) / np.sqrt(seed_count)
        rows += [
            [label, *(f"{value:.1f}" for value in values)]
            for label, values in [
                (f"{name}, this order", ordered_means),
                (f"{name}, random", random_means),
                ("standard error of the difference", errors),
            ]
        ]
    print(f"{len(images) - TEST_IMAGE_COUNT} images to choose from, {seed_count} seeds\n{format_table(rows)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurement", choices=["swaps", "corrections"])
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument(
        "--cache", type=Path, required=True, help="holds one SHA256.npy per image and caption"
    )
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    configure_process()
    with exit_on_error():
        report = report_swaps if arguments.measurement == "swaps" else report_corrections
        report(arguments.directories, arguments.cache, arguments.seeds)
