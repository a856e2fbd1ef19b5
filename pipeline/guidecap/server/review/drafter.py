"""Draft captions with the project's exported captioner, or with its untuned pretrained model."""

import hashlib
from contextlib import ExitStack
from typing import Self

from guidecap.base import paths
from guidecap.captioner.bundle import Bundle
from guidecap.captioner.context import encode_context
from guidecap.captioner.inference import CandidateGenerator
from guidecap.captioner.manifest import Manifest
from guidecap.config.schema import Config
from guidecap.datasets.corrections import normalize_caption
from guidecap.datasets.inventory import ListedImage
from guidecap.images.hdf5 import FeatureOrigin
from guidecap.server.review.drafts import Draft
from guidecap.server.review.embeddings import ImageEmbedder
from guidecap.server.review.untuned import build_untuned_bundle

CANDIDATE_COUNT = 4


class Drafter:
    def __init__(self, bundle: Bundle, origins: list[FeatureOrigin], name: str, identity: object) -> None:
        """`origins` are in the order of `CandidateGenerator.backbones`. `identity` determines the drafts."""
        self._bundle = bundle
        self._name = name
        beam = max(bundle.decode_params.beam, CANDIDATE_COUNT)
        params = bundle.decode_params.model_copy(update={"beam": beam, "temperature": None, "top_p": None})
        self._generator = CandidateGenerator(bundle, params, CANDIDATE_COUNT)
        self._identity = repr((identity, params))
        self.exit_stack = ExitStack()  # closes the feature stores
        self.embedders = [
            ImageEmbedder(backbone, origin, self.exit_stack)
            for backbone, origin in zip(self._generator.backbones, origins, strict=False)
        ]

    @classmethod
    def load_exported(cls, trust_code: bool) -> Self:
        """Load the project's captioner even if it is stale, as every correction makes it."""
        manifest = Manifest.load(paths.CAPTIONER)
        bundle = Bundle.load_directory(paths.CAPTIONER, trust_code)
        origins = list(filter(None, [manifest.features, manifest.grid, manifest.reranker]))
        return cls(bundle, origins, f"your trained {bundle.model.name}", manifest)

    @classmethod
    def build_untuned(cls, config: Config) -> Self:
        bundle, origins = build_untuned_bundle(config)
        architecture = bundle.model.architecture
        identity = (architecture.params, architecture.source, origins)
        return cls(bundle, origins, f"the untuned {bundle.model.name}", identity)

    def compute_model_key(self, image: ListedImage) -> str:
        return hashlib.sha256(repr((self._identity, self._select_context(image))).encode()).hexdigest()[:24]

    def draft_image(self, image: ListedImage) -> Draft | None:
        """Return None if the image cannot be read."""
        embeddings = [list(embedder.embed_images([image]).values()) for embedder in self.embedders]
        if not all(embeddings):
            return None
        context_ids = encode_context(self._bundle.model, self._select_context(image))
        ((candidates, _),) = self._generator(*embeddings, context_ids=[context_ids])
        detector = self._bundle.outlier_detector
        is_outlier = detector and detector.flag_features(embeddings[0][0].features[None])[0]
        return Draft(
            model_key=self.compute_model_key(image),
            model_name=self._name,
            captions=list(
                dict.fromkeys(normalize_caption(item.caption) for item in candidates if item.caption)
            ),
            confidence=0 if is_outlier else candidates[0].confidence,
        )

    def _select_context(self, image: ListedImage) -> dict[str, str]:
        fields = image.context or {}
        return {name: fields.get(name, "") for name in self._bundle.model.vocabulary.context_columns}
