"""Score captions by their SigLIP cosine to the image, like CLIPScore (Hessel et al., 2021)."""

import itertools
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import torch

from guidecap.base.errors import Parameter, UserError
from guidecap.base.progress import log_message, track_progress
from guidecap.compute.device import find_device
from guidecap.datasets.image_validation import validate_images
from guidecap.datasets.readers.errors import raise_if_errors
from guidecap.evaluation.caption_sources import find_store_directory
from guidecap.images.encoders import BackboneEncoder
from guidecap.images.extraction import OutputFiles, extract_features
from guidecap.images.hdf5 import read_features, read_origin
from guidecap.images.params import FeaturesParams
from guidecap.pretrained.hub import SIGLIP, SIGLIP2, Checkpoint
from guidecap.pretrained.siglip_text import (
    BATCH_SIZE,
    MAX_TOKEN_COUNT,
    SiglipTextEncoder,
    SiglipTokenizer,
    TokenIds,
)
from guidecap.runner.fingerprints import compute_embedding_fingerprint
from guidecap.scoring.bootstrap import CONFIDENCE_LEVEL, RESAMPLE_COUNT, SEED
from guidecap.scoring.meteor.metric import compute_meteor
from guidecap.scoring.statistics import DECIMALS, score_images
from guidecap.scoring.table import INTERVAL_HEADING, format_interval, format_table
from guidecap.semantic.space import normalize_rows

IMAGE_TEXT_METRICS = {"image_text": "Image-text", "image_text_with_references": "Image-text with references"}
# Of the cosine to the image, the cosine to the references, and METEOR. Tuned on half of Flickr8k-Expert.
MIXTURE_WEIGHTS = (0.6, 0.2, 0.2)
MAX_UNKNOWN_TOKEN_SHARE = 0.1


@dataclass(frozen=True)
class ImageTextScores:
    scores_by_metric: dict[str, list[float]]  # one score per caption, multiplied by 100
    signature: str  # the settings that two scores must share to be comparable

    def compute_means(self) -> dict[str, float]:
        return {metric: round(fmean(scores), DECIMALS) for metric, scores in self.scores_by_metric.items()}

    def format_report(self) -> str:
        """Return a table of the means with their bootstrap intervals, and the signature."""
        rows = [
            [IMAGE_TEXT_METRICS[metric], f"{fmean(scores):.2f}", format_interval(_bootstrap_mean(scores))]
            for metric, scores in self.scores_by_metric.items()
        ]
        return f"{format_table([['', 'score', INTERVAL_HEADING], *rows])}\n\n{self.signature}"


def score_image_text(
    image_paths: Sequence[str],
    captions: Sequence[str],
    references: Sequence[list[str]] | None = None,
    model_reference: str = SIGLIP,
) -> ImageTextScores:
    """Score `captions[n]` against `image_paths[n]`, and also against `references[n]` if there are any.

    A caption's scores do not depend on the other captions. Each distinct image and text is embedded once.
    """
    images = _build_image_table(image_paths)
    checkpoint = Checkpoint.resolve_reference(model_reference)
    tokenizer = SiglipTokenizer(checkpoint)
    texts = dict.fromkeys(itertools.chain(captions, *references or ()))
    chunks_by_text = {text: tokenizer.encode_chunks(text) for text in texts}
    _require_known_tokens(chunks_by_text.values(), tokenizer, checkpoint.name)
    if long_text_count := sum(len(chunks) > 1 for chunks in chunks_by_text.values()):
        log_message(
            f"Note: {long_text_count:,} of {len(texts):,} distinct texts exceed SigLIP's {MAX_TOKEN_COUNT} "
            "tokens, so each is scored as the mean of its chunks."
        )

    device = find_device()
    image_embeddings, precision = _embed_images(images, checkpoint, device)
    text_embeddings = _embed_texts(chunks_by_text, SiglipTextEncoder(checkpoint, tokenizer, device))
    caption_embeddings = np.stack([text_embeddings[caption] for caption in captions])
    image_cosines = (image_embeddings * caption_embeddings).sum(1)
    scores_by_metric = {"image_text": (100 * image_cosines).tolist()}
    if references:
        reference_cosines = _compute_reference_cosines(caption_embeddings, references, text_embeddings)
        scored_images = score_images(dict(enumerate(captions)), dict(enumerate(references)))
        meteor_scores = [compute_meteor(image.meteor_counts) for image in scored_images]
        mixed_scores = np.dot(MIXTURE_WEIGHTS, np.array([image_cosines, reference_cosines, meteor_scores]))
        scores_by_metric["image_text_with_references"] = (100 * mixed_scores).tolist()
    signature = (
        f"model:{checkpoint.name}@{checkpoint.revision[:8]}|images:{len(images)}|precision:{precision}"
    )
    return ImageTextScores(scores_by_metric, signature)


def _build_image_table(image_paths: Sequence[str]) -> pd.DataFrame:
    """Return the table that `extract_features` reads, or raise one error per invalid image."""
    errors = []
    hash_by_path = {}
    for path, result in validate_images(list(dict.fromkeys(image_paths))).items():
        if isinstance(result, UserError):
            errors.append(UserError(result.cause_text, location=path, hint=result.hint_text))
        else:
            hash_by_path[path] = result.sha256
    raise_if_errors(errors)
    hashes = [hash_by_path[path] for path in image_paths]
    return pd.DataFrame({"id": range(len(hashes)), "path": image_paths, "sha256": hashes})


def _require_known_tokens(
    chunk_lists: Iterable[list[TokenIds]], tokenizer: SiglipTokenizer, model_name: str
) -> None:
    """Reject a script that the vocabulary lacks, in which all texts would get almost the same embedding."""
    chunks = list(itertools.chain.from_iterable(chunk_lists))
    unknown_share = sum(chunk.count(tokenizer.unknown_token_id) for chunk in chunks) / max(
        1, sum(map(len, chunks))
    )
    if unknown_share > MAX_UNKNOWN_TOKEN_SHARE:
        raise UserError(
            f"{unknown_share:.0%} of the captions' tokens are not in the vocabulary of {model_name}",
            hint=t"For languages other than English, set {Parameter('model_reference')} to {SIGLIP2}.",
        )


def _embed_images(
    images: pd.DataFrame, checkpoint: Checkpoint, device: torch.device
) -> tuple[np.ndarray, str]:
    """Return unit vectors and their precision. The cache key is that of the `rerank` stage, by default."""
    encoder = BackboneEncoder.resolve(f"{checkpoint.name}@{checkpoint.revision}")
    params = FeaturesParams(backbone=checkpoint.name, pyramid=False, precision="auto")
    store_directory = find_store_directory() / "features"
    with tempfile.TemporaryDirectory(prefix="guidecap-") as temporary_directory:
        output_files = OutputFiles(Path(temporary_directory, "score.h5"))
        fingerprint = compute_embedding_fingerprint()
        extract_features(images, encoder, params, device, store_directory, output_files, fingerprint)
        embeddings = normalize_rows(read_features(output_files.features))
        return embeddings, read_origin(output_files.features).precision


def _embed_texts(
    chunks_by_text: Mapping[str, list[TokenIds]], encoder: SiglipTextEncoder
) -> dict[str, np.ndarray]:
    """Return the mean of each text's chunk embeddings, weighted by token count, and zero for an empty text.

    The mean is not normalized, so its product with an image embedding is the mean of the chunks' cosines.
    Normalizing it would raise the score of a long text.
    """
    distinct_chunks = dict.fromkeys(itertools.chain.from_iterable(chunks_by_text.values()))
    chunk_embeddings: dict[TokenIds, np.ndarray] = {}
    with track_progress("score", len(distinct_chunks), "texts") as advance:
        for batch in itertools.batched(distinct_chunks, BATCH_SIZE, strict=False):
            chunk_embeddings.update(zip(batch, encoder.embed_sequences(batch).cpu().numpy(), strict=True))
            advance(len(batch))
    zero_vector = np.zeros(encoder.embedding_size, np.float32)
    return {
        text: sum((len(chunk) * chunk_embeddings[chunk] for chunk in chunks), zero_vector)
        / max(1, sum(map(len, chunks)))
        for text, chunks in chunks_by_text.items()
    }


def _compute_reference_cosines(
    caption_embeddings: np.ndarray, references: Sequence[list[str]], text_embeddings: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Return each caption's mean cosine to its references, after subtracting the mean of all references.

    Without centering, the direction that all text embeddings share dominates the cosine.
    """
    reference_texts = dict.fromkeys(itertools.chain.from_iterable(references))
    unit_vectors = normalize_rows(np.stack([text_embeddings[text] for text in reference_texts]))
    center = unit_vectors.mean(0)
    vector_by_text = dict(zip(reference_texts, normalize_rows(unit_vectors - center), strict=True))
    reference_means = np.stack([np.mean([vector_by_text[text] for text in texts], 0) for texts in references])
    caption_vectors = normalize_rows(normalize_rows(caption_embeddings) - center)
    is_nonempty = caption_embeddings.any(1)
    return (caption_vectors * reference_means).sum(1) * is_nonempty


def _bootstrap_mean(scores: list[float]) -> Sequence[float]:
    from scipy.stats import bootstrap

    if len(scores) == 1:
        return 2 * scores
    result = bootstrap(
        [scores],
        np.mean,
        n_resamples=RESAMPLE_COUNT,
        batch=100,
        confidence_level=CONFIDENCE_LEVEL,
        method="percentile",
        rng=SEED,
    )
    return result.confidence_interval
