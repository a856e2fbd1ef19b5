"""Compare each computation on this machine's device with the same computation on the CPU in float32."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.guidecap_jobs import DEVICE, create_generator, create_trainer, get_vgg_encoder, load_config
from benchmarks.synthetic_data import RETRIEVED_COUNT, BenchmarkData
from guidecap.compute.device import describe_hardware, find_dtype
from guidecap.images.backbone import Backbone
from guidecap.images.inputs import open_image
from guidecap.semantic.cca import Cca, TrainingPairs
from guidecap.semantic.retrieval import find_nearest_keys
from guidecap.semantic.space import normalize_rows


def compute_features(data: BenchmarkData, device: torch.device, precision: str) -> np.ndarray:
    backbone = Backbone(get_vgg_encoder(data), device, find_dtype(precision, device))
    outputs: Any = backbone.embed_images(data.image_paths[:8], open_image)
    return normalize_rows(np.array([embedding.features for _, embedding in outputs]))


def compute_correlations(data: BenchmarkData, device: torch.device, precision: str) -> np.ndarray:
    pairs = TrainingPairs(data.load_array("features"), data.load_array("image_indices"), data.load_tfidf())
    return Cca(pairs, load_config({}).cca, device).space.correlations


def compute_retrieval_cosines(data: BenchmarkData, device: torch.device, precision: str) -> np.ndarray:
    keys = torch.from_numpy(data.load_array("caption_embeddings")).to(device)
    queries = keys[:1000]
    nearest_keys = keys[find_nearest_keys(queries, keys, RETRIEVED_COUNT)]
    return (nearest_keys * queries[:, None]).sum(2).cpu().numpy()


def compute_epoch_losses(data: BenchmarkData, device: torch.device, precision: str) -> np.ndarray:
    """Return one loss per decoder. Dropout masks differ between devices, so the losses are only close."""
    decoder_names = ["ret-glstm", "gated-rnn", "transformer"]
    return np.array([create_trainer(data, name, precision, device).train_epoch(1) for name in decoder_names])


def compute_log_probabilities(data: BenchmarkData, device: torch.device, precision: str) -> np.ndarray:
    trainer = create_trainer(data, "emb-glstm", precision, device)
    generator = create_generator(data, "emb-glstm", trainer, load_config({}).decode)
    candidates_by_image = generator(trainer.corpus.images, torch.arange(50))
    return np.array([candidate.log_probability for (candidate,) in candidates_by_image])


class AgreementCheck(NamedTuple):
    description: str
    compute_values: Callable[[BenchmarkData, torch.device, str], np.ndarray]
    max_relative_difference: float


CHECKS = [
    AgreementCheck("features: normalized fc7 vectors", compute_features, 0.045),  # a cosine of 0.999
    AgreementCheck("cca: canonical correlations", compute_correlations, 1e-3),
    AgreementCheck("retrieval: cosines of the retrieved captions", compute_retrieval_cosines, 1e-3),
    AgreementCheck("training: losses of one epoch", compute_epoch_losses, 0.02),
    AgreementCheck("search: log-probabilities of the captions", compute_log_probabilities, 0.01),
]


def main(data: BenchmarkData) -> None:
    print(f"{describe_hardware(DEVICE)}, against the CPU in float32:")
    has_failed = False
    for description, compute_values, max_difference in CHECKS:
        expected = compute_values(data, torch.device("cpu"), "float32")
        actual = compute_values(data, DEVICE, "auto")
        difference = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        has_failed |= not difference <= max_difference  # NaN also fails
        print(f"  {description} differ by {difference:.1e} (allowed: {max_difference})", flush=True)
    sys.exit("The device and the CPU disagree." if has_failed else 0)


if __name__ == "__main__":
    main(BenchmarkData(Path(sys.argv[1])))
