"""Rerank captions by their cosine similarity to the image in SigLIP's embedding space."""

import numpy as np
import torch
from torch.nn import functional as F

from guidecap.compute.device import autocast
from guidecap.compute.workers import raise_if_cancelled
from guidecap.pretrained.hub import Checkpoint
from guidecap.pretrained.siglip_text import SiglipTextEncoder, SiglipTokenizer

COSINE_SCALE = 5  # SigLIP's cosines vary less than CCA's; scaled, they suit the same `decode.rerank`


class SiglipReranker:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.model_name = checkpoint.name
        self.device = device
        self.tokenizer = SiglipTokenizer(checkpoint)
        self.text_encoder = SiglipTextEncoder(checkpoint, self.tokenizer, device)

    @torch.inference_mode()
    def compute_similarities(self, features: np.ndarray, captions: list[list[str]]) -> list[list[float]]:
        """Return the scaled cosine of vision encoder output `features[n]` to each of `captions[n]`."""
        image_embeddings = COSINE_SCALE * F.normalize(torch.tensor(features, device=self.device))
        with autocast(self.device, torch.float32):
            return [
                (self._embed_texts(image_captions) @ image_embedding).tolist()
                for image_embedding, image_captions in zip(image_embeddings, captions, strict=True)
            ]

    def _embed_texts(self, texts: list[str]) -> torch.Tensor:
        raise_if_cancelled()
        return self.text_encoder.embed_sequences(list(map(self.tokenizer.encode_truncated, texts)))
