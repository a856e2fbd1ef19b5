"""A backbone and each kind of guide as torch modules for one image, which ONNX export can trace."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guidecap.decoders.inputs import ImageInputs
from guidecap.export.source import ExportSource
from guidecap.images.backbone import FLOAT16_MAX
from guidecap.images.networks import Preprocessing
from guidecap.pretrained.layers import FrozenModule
from guidecap.semantic.guides import (
    MIN_KEYWORD_PROBABILITY,
    EmbeddingGuide,
    KeywordGuide,
    RetrievalGuide,
)
from guidecap.semantic.retrieval import TIE_TOLERANCE


class PixelNormalization(FrozenModule):
    """Converts uint8 (height, width, 3) to float32 (1, 3, height, width)."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.register_frozen(
            mean=255 * torch.tensor(preprocessing.mean), std=255 * torch.tensor(preprocessing.std)
        )

    def forward(self, image: Tensor) -> Tensor:
        return ((image.float() - self.mean) / self.std).permute(2, 0, 1)[None]


class ImageInputsGraph(nn.Module):
    """Computes a decoder's inputs from an image that has the size of `preprocessing`."""

    def __init__(self, source: ExportSource) -> None:
        super().__init__()
        backbone = source.create_float32_backbone(source.model.architecture.requirements)
        self.preprocessing = backbone.preprocessing
        self.normalization = PixelNormalization(backbone.preprocessing)
        self.network = backbone.network.cpu()
        self.flip = backbone.flip
        self.grid_side = backbone.grid_side
        guide_class = GUIDE_GRAPH_CLASSES[source.guide.kind]
        self.guide = guide_class(source.guide) if guide_class else None

    def forward(self, image: Tensor) -> ImageInputs:
        pixels = self.normalization(image)
        outputs, feature_map = self.network(pixels)
        features = self.network.apply_head(outputs)
        if self.flip:
            mirrored_outputs, _ = self.network(pixels.flip(3))
            features = (features + self.network.apply_head(mirrored_outputs)) / 2
        guides = self.guide(features) if self.guide else features[:, :0]
        return ImageInputs(features, guides, self._pool_feature_map(feature_map) if self.grid_side else None)

    def _pool_feature_map(self, feature_map: Tensor) -> Tensor:
        """Pool by matrix products, because ONNX has no adaptive pooling for a non-integer factor."""
        _, _, row_count, column_count = feature_map.shape
        side = min(self.grid_side, row_count, column_count)
        pooled = _create_pooling_matrix(row_count, side).T @ feature_map
        pooled = pooled @ _create_pooling_matrix(column_count, side)
        return pooled.flatten(2).mT.clamp(-FLOAT16_MAX, FLOAT16_MAX).half().float()


def _create_pooling_matrix(input_size: int, output_size: int) -> Tensor:
    matrix = np.zeros((input_size, output_size), np.float32)
    for column in range(output_size):
        start = column * input_size // output_size
        end = -(-(column + 1) * input_size // output_size)
        matrix[start:end, column] = 1 / (end - start)
    return torch.from_numpy(matrix)


class KeywordGraph(FrozenModule):
    feature_mean: Tensor
    coefficients: Tensor

    def __init__(self, guide: KeywordGuide) -> None:
        super().__init__()
        self.register_frozen(
            feature_mean=torch.tensor(guide.probe.feature_mean),
            coefficients=torch.tensor(guide.probe.coefficients),
        )

    def forward(self, features: Tensor) -> Tensor:
        inputs = F.normalize(F.normalize(features) - self.feature_mean)
        probabilities = (inputs @ self.coefficients[:-1] + self.coefficients[-1]).sigmoid()
        return probabilities * (probabilities >= MIN_KEYWORD_PROBABILITY)


class EmbeddingGraph(FrozenModule):
    image_mean: Tensor
    image_projection: Tensor

    def __init__(self, guide: EmbeddingGuide) -> None:
        super().__init__()
        self.register_frozen(
            image_mean=torch.tensor(guide.space.image_mean).float(),
            image_projection=torch.tensor(guide.space.image_projection).float(),
        )

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize((F.normalize(features) - self.image_mean) @ self.image_projection)


class RetrievalGraph(EmbeddingGraph):
    caption_embeddings: Tensor
    values: Tensor  # (caption_count, max term count) each caption's TF-IDF entries, padded with 0
    columns: Tensor

    def __init__(self, guide: RetrievalGuide) -> None:
        super().__init__(guide)
        tfidf = guide.index.tfidf
        self.top_k = guide.index.top_k
        self.term_count = tfidf.shape[1]
        entry_counts = np.diff(tfidf.indptr)
        is_entry = torch.from_numpy(np.arange(entry_counts.max()) < entry_counts[:, None])
        values = torch.tensor(tfidf.data).float()
        columns = torch.tensor(tfidf.indices).int()
        self.register_frozen(
            caption_embeddings=torch.tensor(guide.space.embed_texts(tfidf)).float(),
            values=values.new_zeros(is_entry.shape).masked_scatter(is_entry, values),
            columns=columns.new_zeros(is_entry.shape).masked_scatter(is_entry, columns),
        )

    def forward(self, features: Tensor) -> Tensor:
        cosines = (super().forward(features) @ self.caption_embeddings.T)[0]
        margins = cosines - cosines.topk(self.top_k).values[-1]
        # As in `find_nearest_keys`, a tie for the last positions is broken by index.
        scores = torch.where(margins > TIE_TOLERANCE, margins, -torch.arange(len(margins)).float())
        rows = scores.masked_fill(margins < -TIE_TOLERANCE, -torch.inf).topk(self.top_k).indices
        columns = self.columns[rows].flatten().long()
        return torch.zeros(self.term_count).scatter_add(0, columns, self.values[rows].flatten())[None]


GUIDE_GRAPH_CLASSES: dict[str, type[nn.Module] | None] = {
    "none": None,
    "image": None,  # the decoder reads the features
    "embedding": EmbeddingGraph,
    "retrieval": RetrievalGraph,
    "keywords": KeywordGraph,
}
