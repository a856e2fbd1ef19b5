"""The kinds of guide (Jia et al., section 4.2), each with the state that it needs for a new image."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Protocol, Self

import numpy as np
from safetensors.numpy import load_file, save
from scipy import sparse

from guidecap.base import paths
from guidecap.base.files import read_json, write_json
from guidecap.base.progress import log_message
from guidecap.scoring.keywords import DEFAULT_KEYWORD_SPEC, KeywordSpec
from guidecap.semantic.guide_vectors import GuideVectors
from guidecap.semantic.keyword_probe import KeywordProbe, WordEmbedder
from guidecap.semantic.keyword_reranker import KeywordReranker
from guidecap.semantic.space import CcaSpace
from guidecap.text.lexicon import Lexicon

GUIDE_FILE = "guider.json"
MIN_KEYWORD_PROBABILITY = 0.2  # F1 is highest at a threshold of half its value
MIN_TRUE_KEYWORD_FRACTION = 0.4  # of an image's references


def sum_tfidf_rows(tfidf: sparse.csr_array, caption_indices: np.ndarray) -> GuideVectors:
    """Return each image's sum of the `tfidf` rows at `caption_indices`, of shape (image_count, top_k).

    The sums are not normalized, because the decoder scales a guide vector to unit length.
    """
    image_count, top_k = caption_indices.shape
    caption_count, term_count = tfidf.shape
    ones = np.ones(caption_indices.size, np.float32)
    row_starts = top_k * np.arange(image_count + 1)
    selection_matrix = sparse.csr_array(
        (ones, np.sort(caption_indices).ravel(), row_starts), (image_count, caption_count)
    )
    sums = selection_matrix @ tfidf
    entry_counts = np.diff(sums.indptr)
    is_entry = np.arange(max(entry_counts.max(), 1)) < entry_counts[:, None]
    values = np.zeros(is_entry.shape, np.float32)
    values[is_entry] = sums.data
    columns = np.zeros(is_entry.shape, np.int64)
    columns[is_entry] = sums.indices
    return GuideVectors(term_count, values, columns)


@dataclass(frozen=True)
class CaptionIndex:
    """The training captions, of which a `RetrievalGuide` retrieves `top_k` per image."""

    texts: list[str]
    tfidf: sparse.csr_array
    top_k: int

    def save(self, directory: Path) -> None:
        metadata = {"top": self.top_k, "words": self.tfidf.shape[1], "texts": self.texts}
        write_json(directory / "index.json", metadata)
        arrays = {name: getattr(self.tfidf, name) for name in ("data", "indices", "indptr")}
        (directory / "index.safetensors").write_bytes(save(arrays))

    @classmethod
    def load(cls, directory: Path) -> Self:
        metadata = read_json(directory / "index.json")
        arrays = load_file(directory / "index.safetensors")
        shape = (len(metadata["texts"]), metadata["words"])
        tfidf = sparse.csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), shape)
        return cls(metadata["texts"], tfidf, metadata["top"])


class Reranker(Protocol):
    def compute_similarities(self, features: np.ndarray, captions: list[list[str]]) -> list[list[float]]:
        """Return the similarity of image `features[n]` to each caption in `captions[n]`."""


class Proposer(Protocol):
    def propose_captions(self, features: np.ndarray, captions: list[list[str]]) -> list[list[str]]:
        """Return other captions that may suit image `features[n]` better than `captions[n]`, best first."""


class Guide(ABC):
    """A kind of guide: the value of `guide` in a decoder's block. `GUIDE_CLASSES` lists the subclasses."""

    kind: ClassVar[str]
    # The field of a caption's result for the texts that `compute_vectors` returns, if it returns any.
    explanation_field: ClassVar[str | None] = None

    @classmethod
    @abstractmethod
    def build_from_outputs(cls) -> tuple[Self, GuideVectors]:
        """Return the guide, and the vectors of the dataset's images, from the outputs of earlier stages."""

    @abstractmethod
    def compute_vectors(self, features: np.ndarray) -> tuple[GuideVectors, list[list[str]]]:
        """Return the vectors of new images, and for each image the texts that explain its vector."""

    @property
    def reranker(self) -> Reranker | None:
        """The default reranker. It uses only the guide's state, so it adds no dependency to a decoder."""
        return None

    @property
    def proposer(self) -> Proposer | None:
        """The source of the candidates that `decode.proposals` adds to the beam."""
        return None

    @property
    def keyword_spec(self) -> KeywordSpec:
        return DEFAULT_KEYWORD_SPEC

    def save(self, directory: Path) -> None:
        write_json(directory / GUIDE_FILE, {"kind": self.kind})

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls()


class NoGuide(Guide):
    kind = "none"

    @classmethod
    def build_from_outputs(cls) -> tuple[Self, GuideVectors]:
        return cls(), GuideVectors.create_empty(len(np.load(paths.RETRIEVED)))

    def compute_vectors(self, features: np.ndarray) -> tuple[GuideVectors, list[list[str]]]:
        return GuideVectors.create_empty(len(features)), [[] for _ in features]


class ImageGuide(NoGuide):
    """The image features. The decoder already receives them, so no vectors are stored."""

    kind = "image"


@dataclass(frozen=True)
class CcaReranker:
    space: CcaSpace
    lexicon: Lexicon

    def compute_similarities(self, features: np.ndarray, captions: list[list[str]]) -> list[list[float]]:
        """Return the cosine similarity of image `features[n]` to each caption in `captions[n]`."""
        caption_counts = list(map(len, captions))
        texts = [caption for image_captions in captions for caption in image_captions]
        image_embeddings = self.space.embed_images(features).repeat(caption_counts, axis=0)
        text_embeddings = self.space.embed_texts(self.lexicon.transform_texts(texts))
        cosines = (image_embeddings * text_embeddings).sum(1)
        return [image_cosines.tolist() for image_cosines in np.split(cosines, np.cumsum(caption_counts)[:-1])]


@dataclass(frozen=True)
class EmbeddingGuide(Guide):
    """The image's projection into the CCA space."""

    kind = "embedding"
    space: CcaSpace
    lexicon: Lexicon

    @classmethod
    def build_from_outputs(cls) -> tuple[Self, GuideVectors]:
        guide = cls(CcaSpace.load(paths.CCA), Lexicon.load(paths.BOW))
        return guide, GuideVectors.from_dense(np.load(paths.CCA / "images.npy"))

    def compute_vectors(self, features: np.ndarray) -> tuple[GuideVectors, list[list[str]]]:
        return GuideVectors.from_dense(self.space.embed_images(features)), [[] for _ in features]

    @property
    def reranker(self) -> CcaReranker:
        return CcaReranker(self.space, self.lexicon)

    def save(self, directory: Path) -> None:
        super().save(directory)
        self.space.save(directory)
        self.lexicon.save(directory)

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(CcaSpace.load(directory), Lexicon.load(directory))


@dataclass(frozen=True)
class RetrievalGuide(EmbeddingGuide):
    """The bag of words of the training captions that are nearest to the image in the CCA space."""

    kind = "retrieval"
    explanation_field = "retrieved"
    index: CaptionIndex

    @classmethod
    def build_from_outputs(cls) -> tuple[Self, GuideVectors]:
        import pandas as pd  # imported here, because a captioner does not need it

        caption_indices = np.load(paths.RETRIEVED)
        train_captions = pd.read_parquet(paths.CAPTIONS).query("split == 'train'")
        tfidf = sparse.load_npz(paths.BOW / "tfidf.npz")
        index = CaptionIndex(
            train_captions.text.tolist(), tfidf[train_captions.index], top_k=caption_indices.shape[1]
        )
        guide = cls(CcaSpace.load(paths.CCA), Lexicon.load(paths.BOW), index)
        return guide, replace(sum_tfidf_rows(tfidf, caption_indices), terms=guide.lexicon.list_terms())

    def compute_vectors(self, features: np.ndarray) -> tuple[GuideVectors, list[list[str]]]:
        import torch  # imported here, because the guide stage starts two seconds faster without it

        from guidecap.semantic.retrieval import find_nearest_keys

        queries = torch.from_numpy(self.space.embed_images(features))
        with torch.autocast("cpu", enabled=False):  # a caller's autocast would change the neighbors
            keys = torch.from_numpy(self._caption_embeddings)
            caption_indices = find_nearest_keys(queries, keys, self.index.top_k).numpy()
        texts = [[self.index.texts[caption_index] for caption_index in row] for row in caption_indices]
        return sum_tfidf_rows(self.index.tfidf, caption_indices), texts

    @cached_property
    def _caption_embeddings(self) -> np.ndarray:
        return self.space.embed_texts(self.index.tfidf)

    def save(self, directory: Path) -> None:
        super().save(directory)
        self.index.save(directory)

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(CcaSpace.load(directory), Lexicon.load(directory), CaptionIndex.load(directory))


@dataclass(frozen=True)
class KeywordGuide(Guide):
    """The probabilities of the content words that a linear probe predicts from the image's features."""

    kind = "keywords"
    explanation_field = "keywords"
    probe: KeywordProbe

    @classmethod
    def build_from_outputs(cls) -> tuple[Self, GuideVectors]:
        import pandas as pd  # imported here, because a captioner does not need it

        from guidecap.images.hdf5 import read_features

        features = read_features(paths.FEATURES)
        captions_by_image = pd.read_parquet(paths.CAPTIONS).query("split == 'train'").groupby("image")
        group_labels = captions_by_image.group_label.first()
        probe, held_out_probabilities = KeywordProbe.fit_images(
            features[group_labels.index],
            captions_by_image.text.agg(list).tolist(),
            group_labels.to_numpy(),
            read_json(paths.BOW / "words.json")["params"]["language"],
            _load_word_embedder(),
        )
        probabilities = probe.predict_probabilities(features)
        guide = cls(probe)
        probabilities[group_labels.index] = guide.apply_teacher_forcing(held_out_probabilities)
        return guide, guide._threshold_probabilities(probabilities)

    def compute_vectors(self, features: np.ndarray) -> tuple[GuideVectors, list[list[str]]]:
        vectors = self._threshold_probabilities(self.probe.predict_probabilities(features))
        keywords = [
            [vectors.terms[column] for column in np.argsort(-row, stable=True)[: np.count_nonzero(row)]]
            for row in vectors.values
        ]
        return vectors, keywords

    def apply_teacher_forcing(self, probabilities: np.ndarray) -> np.ndarray:
        """Give every second training image its true keywords, so that the decoder learns to copy them.

        They stay in the order of their predicted `probabilities`.
        """
        is_true = self.probe.compute_fractions(self.probe.references[::2]) >= MIN_TRUE_KEYWORD_FRACTION
        mixed = probabilities.copy()
        mixed[::2] = is_true * (MIN_KEYWORD_PROBABILITY + (1 - MIN_KEYWORD_PROBABILITY) * mixed[::2])
        return mixed

    def _threshold_probabilities(self, probabilities: np.ndarray) -> GuideVectors:
        vectors = GuideVectors.from_dense(probabilities * (probabilities >= MIN_KEYWORD_PROBABILITY))
        return replace(vectors, terms=list(self.probe.words.values()))

    @cached_property
    def reranker(self) -> KeywordReranker:
        return KeywordReranker(self.probe)

    @property
    def proposer(self) -> KeywordReranker:
        return self.reranker

    @property
    def keyword_spec(self) -> KeywordSpec:
        return KeywordSpec(self.probe.language)

    def save(self, directory: Path) -> None:
        super().save(directory)
        self.probe.save(directory)

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(KeywordProbe.load(directory))


def _load_word_embedder() -> WordEmbedder | None:
    """Return the text encoder of the model that computed the features, if it has one."""
    from guidecap.images.hdf5 import read_origin
    from guidecap.pretrained.hub import SIGLIP_MODELS, Checkpoint

    origin = read_origin(paths.FEATURES)
    if origin.backbone not in SIGLIP_MODELS:
        return None
    from guidecap.compute.device import find_device
    from guidecap.pretrained.siglip_text import SiglipTextEncoder, SiglipTokenizer

    checkpoint = Checkpoint(origin.backbone, origin.revision)
    tokenizer = SiglipTokenizer(checkpoint)
    encoder = SiglipTextEncoder(checkpoint, tokenizer, find_device())

    def embed_words(words: list[str]) -> np.ndarray:
        log_message(f"guide: embedding {len(words):,} keywords with {origin.backbone}.")
        return encoder.embed_sequences(list(map(tokenizer.encode_truncated, words))).cpu().numpy()

    return embed_words


GUIDE_CLASSES: dict[str, type[Guide]] = {
    guide_class.kind: guide_class
    for guide_class in (NoGuide, ImageGuide, EmbeddingGuide, RetrievalGuide, KeywordGuide)
}


def load_guide(directory: Path) -> Guide:
    """Load the guide that `Guide.save` wrote to `directory`."""
    record = read_json(directory / GUIDE_FILE)
    if "kind" not in record:  # captioner formats 1 to 4 list the stored parts instead
        record["kind"] = "retrieval" if record["index"] else "embedding" if record["space"] else "none"
    return GUIDE_CLASSES[record["kind"]].load(directory)
