"""Generate captions and confidences from the embeddings of new images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from guidecap.base.errors import Parameter, UserError
from guidecap.captioner.bundle import Bundle
from guidecap.captioner.images import build_image_table, merge_embeddings
from guidecap.generation.generator import Candidate, CaptionGenerator
from guidecap.generation.params import DecodeParams
from guidecap.images.backbone import Embedding

MAX_SAMPLE_COUNT = 1000


class CandidateGenerator:
    def __init__(self, bundle: Bundle, params: DecodeParams, candidate_count: int = 1) -> None:
        max_count = MAX_SAMPLE_COUNT if params.is_sampling else params.beam
        if not 1 <= candidate_count <= max_count:
            method = t"sampling" if params.is_sampling else t"{Parameter('beam')}={max_count}"
            raise UserError(
                t"{Parameter('best')} is {candidate_count}, but "
                + method
                + t" gives 1 to {max_count} captions per image"
            )
        if params.rerank_model not in (None, bundle.decode_params.rerank_model):
            raise UserError(
                f"This captioner does not include decode.rerank_model={params.rerank_model}",
                hint="Export it with that value first.",
            )
        self.bundle = bundle
        self.candidate_count = candidate_count
        self.backbones = [bundle.backbone]  # followed by the grid's and the reranker's, if those are others
        if bundle.grid_backbone:
            self.backbones.append(bundle.grid_backbone)
        self.reranker_backbone_index = 0
        reranker = None
        if bundle.reranker and params.rerank_model and params.rerank != 0:
            reranker_backbone, reranker = bundle.reranker
            if reranker_backbone is not bundle.backbone:
                self.reranker_backbone_index = len(self.backbones)
                self.backbones.append(reranker_backbone)
        self.generator = CaptionGenerator(bundle.model, bundle.guide, params, reranker)
        is_reordered = not params.is_sampling and params.beam > 1
        self.rerank_model = reranker.model_name if reranker and is_reordered else None
        self.is_cosine_calibrated = params.rerank_model == bundle.decode_params.rerank_model

    def __call__(
        self, *embeddings_by_backbone: Sequence[Embedding], context_ids: Sequence[list[int]] = ()
    ) -> Iterator[tuple[list[Candidate], list[str]]]:
        """Yield each image's candidates and guide texts, given its embeddings by `self.backbones`."""
        device = self.bundle.backbone.device
        embeddings = list(map(merge_embeddings, *embeddings_by_backbone, strict=True))
        image_table, explanations = build_image_table(embeddings, self.bundle.guide, device, context_ids)
        reranker_embeddings = embeddings_by_backbone[self.reranker_backbone_index]
        reranker_features = np.stack([embedding.features for embedding in reranker_embeddings])
        image_indices = torch.arange(len(reranker_features))
        candidate_lists = self.generator(image_table, image_indices, self.candidate_count, reranker_features)
        for candidates, texts in zip(candidate_lists, explanations, strict=True):
            yield list(map(self._add_confidence, candidates)), texts

    def _add_confidence(self, candidate: Candidate) -> Candidate:
        if not self.bundle.calibration:
            return candidate
        cosine = candidate.cosine if self.is_cosine_calibrated else None
        return replace(
            candidate, confidence=self.bundle.calibration((candidate.mean_log_probability, cosine))
        )
