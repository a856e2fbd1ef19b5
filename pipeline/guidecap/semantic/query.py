"""Search a project's images and captions in its CCA space."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pyarrow import parquet
from scipy import sparse

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.pretrained.model_spec import ModelSpec
from guidecap.semantic.space import CcaSpace

REQUIRED_OUTPUTS = (
    paths.IMAGES,
    paths.CAPTIONS,
    paths.FEATURES,
    paths.BOW,
    paths.CCA,
    paths.IMAGE_ENCODER_SPEC,
)


@dataclass(frozen=True)
class SearchResult:
    cosine: float
    path: str
    caption: str


class SearchIndex:
    """Each search method imports its dependencies lazily: NLTK for a text query, torch for an image query."""

    def __init__(self, project_directory: Path) -> None:
        for output_path in REQUIRED_OUTPUTS:
            if not (project_directory / output_path).exists():
                raise UserError(f"{output_path} does not exist", hint="Run `dvc repro cca` or `dvc pull`.")
        self.project_directory = project_directory
        self.space = CcaSpace.load(project_directory / paths.CCA)
        self.images = parquet.ParquetFile(project_directory / paths.IMAGES).read(["path"])
        self.captions = parquet.ParquetFile(project_directory / paths.CAPTIONS).read(["image", "text"])
        self.caption_image_indices = self.captions["image"].to_numpy()

    def search_images(self, query: str, top_k: int) -> list[SearchResult]:
        """Return the `top_k` images nearest to `query`, best first, each with its first caption."""
        from guidecap.text.bow import BagOfWords

        tfidf = BagOfWords.load(self.project_directory / paths.BOW).transform_texts([query])
        if not tfidf.nnz:
            raise UserError(
                f'No word of "{query}" is in the vocabulary of the training captions', hint="Use other words."
            )
        image_embeddings = np.load(self.project_directory / paths.CCA / "images.npy")
        cosines = image_embeddings @ self.space.embed_texts(tfidf)[0]
        image_indices = np.argsort(-cosines, stable=True)[:top_k]
        caption_indices = self.caption_image_indices.searchsorted(image_indices)
        return list(map(self._build_result, cosines[image_indices], caption_indices, strict=True))

    def search_captions(self, image_path: Path, top_k: int) -> list[SearchResult]:
        """Return the `top_k` captions nearest to the image at `image_path`, best first."""
        from guidecap.images.encoders import resolve_encoder
        from guidecap.images.hdf5 import read_origin
        from guidecap.images.inference import create_inference_backbone
        from guidecap.images.inputs import open_image

        origin = read_origin(self.project_directory / paths.FEATURES)
        spec = ModelSpec.load(self.project_directory / paths.IMAGE_ENCODER_SPEC)
        backbone = create_inference_backbone(origin, resolve_encoder(spec, origin.reference))
        ((_, result),) = backbone.embed_images([image_path], open_image, image_count=1)
        if isinstance(result, UserError):
            raise UserError(result.cause_text, location=image_path, hint=result.hint_text)
        tfidf = sparse.load_npz(self.project_directory / paths.BOW / "tfidf.npz")
        cosines = self.space.embed_texts(tfidf) @ self.space.embed_images(result.features[None])[0]
        caption_indices = np.argsort(-cosines, stable=True)[:top_k]
        return list(map(self._build_result, cosines[caption_indices], caption_indices, strict=True))

    def _build_result(self, cosine: float, caption_index: int) -> SearchResult:
        image_path = self.images["path"][self.caption_image_indices[caption_index]].as_py()
        if not Path(image_path).is_absolute():
            image_path = os.path.relpath(self.project_directory / image_path)
        return SearchResult(float(cosine), image_path, self.captions["text"][caption_index].as_py())
