"""A fixed image, and the float32 output of each component of a captioner for it on export.

After an edit to the code, the weights would still load and the captions would silently get worse. Comparing
these outputs on load turns that into an error.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import load_file, save

from guidecap.captioner.images import build_image_table, merge_embeddings
from guidecap.compute.device import autocast
from guidecap.decoders.inputs import ImageInputs
from guidecap.decoders.trained import TrainedModel
from guidecap.images.backbone import Backbone, Embedding
from guidecap.semantic.guides import Guide

PROBE_FILE = "probe.safetensors"
STEP_COUNT = 6
# The tolerances cover another processor, and a near tie in retrieval.
MIN_FEATURE_COSINE = 0.995
MIN_BFLOAT16_FEATURE_COSINE = 0.9
MIN_GUIDE_COSINE = 0.9
LOG_PROBABILITY_TOLERANCE = 0.01


@dataclass(frozen=True)
class Probe:
    """The field names are the keys of `PROBE_FILE`."""

    features: np.ndarray  # (1, width)
    guide: np.ndarray  # (1, width)
    log_probabilities: np.ndarray  # (STEP_COUNT, vocabulary size)
    grid: np.ndarray | None = None  # (tokens, width)

    @classmethod
    def compute_outputs(
        cls, backbones: list[Backbone], guide: Guide, model: TrainedModel, expected: Self | None = None
    ) -> Self:
        """Run each component. With `expected`, each gets its stored input, so errors do not accumulate."""
        device = backbones[0].device
        features, grid = merge_embeddings(*(backbone.probe_embedding for backbone in backbones))
        embedding = Embedding(expected.features[0], expected.grid) if expected else Embedding(features, grid)
        image_table, _ = build_image_table([embedding], guide, device)
        inputs = image_table.select_images(torch.tensor([0], device=device))
        guide_vector = inputs.guides.cpu().numpy()
        if expected:
            inputs = inputs._replace(guides=torch.tensor(expected.guide, device=device))
        log_probabilities = _compute_log_probabilities(model, inputs, device)
        return cls(features[None], guide_vector, log_probabilities, grid)

    def find_mismatched_component(self, expected: Self, is_bfloat16: bool) -> str | None:
        """Return the first component that differs. `is_bfloat16` is the precision of `expected.features`."""
        min_cosine = MIN_BFLOAT16_FEATURE_COSINE if is_bfloat16 else MIN_FEATURE_COSINE
        if not are_aligned(self.features, expected.features, min_cosine):
            return "backbone"
        if not are_aligned(self.grid, expected.grid, min_cosine):
            return "backbone"
        if not are_aligned(self.guide, expected.guide, MIN_GUIDE_COSINE):
            return "guide"
        if not np.allclose(
            self.log_probabilities, expected.log_probabilities, atol=LOG_PROBABILITY_TOLERANCE
        ):
            return "decoder"
        return None

    def save(self, directory: Path) -> None:
        arrays = {name: array for name, array in vars(self).items() if array is not None}
        (directory / PROBE_FILE).write_bytes(save(arrays))

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(**load_file(directory / PROBE_FILE))


def create_probe_image() -> Image.Image:
    """Return colored rings around an off-center point, which any flip, crop or channel swap changes."""
    y, x = np.mgrid[:240, :320]
    phases = np.hypot(x - 90, y - 70)[:, :, None] / [7, 13, 29]
    return Image.fromarray((127.5 + 127.5 * np.sin(phases) * (x[:, :, None] / 320)).astype(np.uint8))


def are_aligned(actual: np.ndarray | None, expected: np.ndarray | None, min_cosine: float) -> bool:
    """Return whether both arrays are None, or have one shape and a cosine of at least `min_cosine`."""
    if actual is None or expected is None:
        return actual is expected
    if actual.shape != expected.shape:
        return False
    actual = actual.astype(np.float32)
    expected = expected.astype(np.float32)
    return bool(np.vdot(actual, expected) >= min_cosine * np.linalg.norm(actual) * np.linalg.norm(expected))


@torch.no_grad()
def _compute_log_probabilities(model: TrainedModel, inputs: ImageInputs, device: torch.device) -> np.ndarray:
    decoder = model.decoder
    outputs = []
    with autocast(device, torch.float32):
        cache = decoder.start(inputs)
        for token_id in (torch.arange(STEP_COUNT, device=device) % model.sizes.words).split(1):
            logits, cache = decoder.step(token_id, torch.zeros_like(token_id), cache)
            outputs.append(logits.log_softmax(1))
    return torch.cat(outputs).cpu().numpy()
