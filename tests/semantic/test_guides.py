"""Save and load every class in `GUIDE_CLASSES`."""

from dataclasses import asdict, fields, is_dataclass

import numpy as np
import pytest

from guidecap.semantic.guide_vectors import GuideVectors
from guidecap.semantic.guides import GUIDE_CLASSES, CaptionIndex, load_guide
from guidecap.semantic.keyword_probe import KeywordProbe
from guidecap.semantic.space import CcaSpace
from guidecap.text.lexicon import Lexicon

TERMS = ["red", "blue", "green", "circle", "square"]
CAPTIONS = [f"{color} {shape}" for color in TERMS[:3] for shape in TERMS[3:]]
IMAGE_COUNT = 4
FEATURE_COUNT = 7
CCA_DIM = 3
TOP_K = 2
EXPECTED_WIDTHS = {
    "none": 0,
    "image": 0,
    "embedding": CCA_DIM,
    "retrieval": len(TERMS),
    "keywords": len(TERMS),
}
FEATURES = np.random.default_rng(1).standard_normal((IMAGE_COUNT, FEATURE_COUNT), np.float32)


@pytest.fixture(params=GUIDE_CLASSES)
def guide(request):
    rng = np.random.default_rng(0)
    space = CcaSpace(
        image_mean=rng.standard_normal(FEATURE_COUNT, np.float32) / 10,
        # Fortran order, which safetensors would store transposed without a contiguous copy.
        image_projection=rng.standard_normal((CCA_DIM, FEATURE_COUNT), np.float32).T,
        text_mean=rng.standard_normal(len(TERMS), np.float32) / 10,
        text_projection=rng.standard_normal((len(TERMS), CCA_DIM), np.float32),
        correlations=np.array([0.9, 0.5, 0.1], np.float32),
    )
    lexicon = Lexicon({term: column for column, term in enumerate(TERMS)}, [1.5, 1.4, 1.3, 1.2, 1.1])
    index = CaptionIndex(CAPTIONS, lexicon.transform_texts(CAPTIONS), TOP_K)
    train_features = rng.standard_normal((len(CAPTIONS), FEATURE_COUNT), np.float32)
    references = [[caption] for caption in CAPTIONS]
    probe, _ = KeywordProbe.fit_images(train_features, references, np.arange(len(CAPTIONS)), "english")
    field_values = {"space": space, "lexicon": lexicon, "index": index, "probe": probe}
    guide_class = GUIDE_CLASSES[request.param]
    guide_fields = fields(guide_class) if is_dataclass(guide_class) else ()
    return guide_class(**{field.name: field_values[field.name] for field in guide_fields})


@pytest.fixture
def loaded_guide(guide, tmp_path):
    guide.save(tmp_path / "guide")
    return load_guide(tmp_path / "guide")


def test_loaded_guide_computes_same_vectors_and_explanations(guide, loaded_guide):
    expected_vectors, expected_texts = guide.compute_vectors(FEATURES)
    vectors, texts = loaded_guide.compute_vectors(FEATURES)
    assert type(loaded_guide) is type(guide)
    assert vectors.width == EXPECTED_WIDTHS[guide.kind]
    assert len(vectors.values) == IMAGE_COUNT
    np.testing.assert_equal(asdict(vectors), asdict(expected_vectors))
    assert texts == expected_texts
    assert any(texts) == bool(guide.explanation_field)
    if guide.kind == "retrieval":
        assert list(map(len, texts)) == [TOP_K] * IMAGE_COUNT


def test_loaded_guide_has_same_reranker(guide, loaded_guide):
    assert (loaded_guide.reranker is None) == (guide.kind in ("none", "image"))
    if guide.reranker:
        captions = [CAPTIONS] * IMAGE_COUNT
        expected = guide.reranker.compute_similarities(FEATURES, captions)
        assert loaded_guide.reranker.compute_similarities(FEATURES, captions) == expected


def test_guide_vectors_round_trip_with_stable_keys(guide, tmp_path):
    vectors, _ = guide.compute_vectors(FEATURES)
    path = tmp_path / "guides.npz"
    vectors.save(path)
    with np.load(path) as arrays:
        assert arrays.files == ["width", "values", "columns", "terms"]
    np.testing.assert_equal(asdict(GuideVectors.load(path)), asdict(vectors))
