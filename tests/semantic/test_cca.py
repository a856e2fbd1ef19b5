"""Compare the CCA with a dense generalized eigenproblem, and retrieval with a full sort."""

import numpy as np
import pytest
import torch
from scipy import linalg, sparse
from scipy.stats import hypergeom

from guidecap.base.errors import UserError
from guidecap.decoders.inputs import ImageTable
from guidecap.semantic.cca import Cca, TrainingPairs
from guidecap.semantic.guides import sum_tfidf_rows
from guidecap.semantic.params import CcaParams
from guidecap.semantic.retrieval import compute_chance_recall, compute_cross_modal_recall, find_nearest_keys
from guidecap.semantic.space import normalize_rows

CPU = torch.device("cpu")
PARAMS = CcaParams(dim=5, power=4, ridge=0.3, leave_out=True)


@pytest.fixture(autouse=True)
def small_block_sizes(monkeypatch):
    monkeypatch.setattr("guidecap.semantic.cca.IMAGE_BLOCK_SIZE", 16)
    monkeypatch.setattr("guidecap.semantic.cca.GRAM_BLOCK_SIZE", 7)
    monkeypatch.setattr("guidecap.semantic.retrieval.QUERY_BLOCK_SIZE", 4)
    monkeypatch.setattr("guidecap.semantic.retrieval.KEY_BLOCK_SIZE", 9)


def generate_training_data(feature_count=20, term_count=12, image_count=60):
    """Return the arguments of `TrainingPairs`. Every third image is held out; the rest have 1-4 captions."""
    rng = np.random.default_rng(0)
    features = rng.gamma(1, size=(image_count, feature_count)).astype(np.float32)
    train_indices = np.flatnonzero(np.arange(image_count) % 3)
    caption_images = np.repeat(train_indices, rng.integers(1, 5, len(train_indices)))
    signal = features[caption_images] @ rng.normal(size=(feature_count, term_count))
    noise = rng.normal(size=signal.shape)
    tfidf = sparse.csr_array(normalize_rows(np.maximum(signal + noise, 0)).astype(np.float32))
    return features, caption_images, tfidf


def compute_regularized_covariance(centered):
    covariance = centered.T @ centered / len(centered)
    return covariance + PARAMS.ridge * covariance.diagonal().mean() * np.eye(len(covariance))


@pytest.mark.parametrize(("feature_count", "term_count"), [(20, 12), (9, 25)])
def test_space_solves_generalized_eigenproblem(feature_count, term_count):
    features, caption_images, tfidf = generate_training_data(feature_count, term_count)
    x = normalize_rows(features[caption_images].astype(float))
    x -= x.mean(0)
    y = tfidf.toarray().astype(float)
    y -= y.mean(0)
    c_xx = compute_regularized_covariance(x)
    c_yy = compute_regularized_covariance(y)
    c_xy = x.T @ y / len(x)
    joint_covariance = np.block([[c_xx, c_xy], [c_xy.T, c_yy]])
    eigenvalues, eigenvectors = linalg.eigh(joint_covariance, linalg.block_diag(c_xx, c_yy))
    eigenvalues = eigenvalues[::-1][:5]
    eigenvectors = eigenvectors[:, ::-1][:, :5]
    expected_images = normalize_rows(x @ eigenvectors[:feature_count] * eigenvalues**4)
    expected_texts = normalize_rows(y @ eigenvectors[feature_count:] * eigenvalues**4)

    space = Cca(TrainingPairs(features, caption_images, tfidf), PARAMS, CPU).space
    np.testing.assert_allclose(1 + space.correlations, eigenvalues, atol=1e-5)
    cosines = space.embed_images(features)[caption_images] @ space.embed_texts(tfidf).T
    np.testing.assert_allclose(cosines, expected_images @ expected_texts.T, atol=1e-3)


def test_leave_one_out_embedding_matches_refitted_regression():
    features, caption_images, tfidf = generate_training_data()
    cca = Cca(TrainingPairs(features, caption_images, tfidf), PARAMS, CPU)
    x = normalize_rows(features[caption_images].astype(float))
    targets = cca.space.compute_text_variates(tfidf) / cca.space.correlations
    penalty = np.diag([len(x) * PARAMS.ridge * x.var(0).mean()] * x.shape[1] + [0])  # 0 for the intercept
    x = np.hstack([x, np.ones((len(x), 1))])
    for image_index, embedding in zip(cca.pairs.image_indices, cca.embed_leave_one_out(), strict=True):
        is_train = caption_images != image_index
        weights = np.linalg.solve(x[is_train].T @ x[is_train] + penalty, x[is_train].T @ targets[is_train])
        np.testing.assert_allclose(embedding, normalize_rows(x[~is_train] @ weights)[0], atol=1e-3)


def test_dimension_is_reduced_to_data_rank(capsys):
    pairs = TrainingPairs(*generate_training_data(image_count=9))
    cca = Cca(pairs, PARAMS.model_copy(update={"dim": 200}), CPU)
    assert len(cca.space.correlations) == 5  # the rank of six centered training images
    assert "cca.dim is reduced from 200 to 5" in capsys.readouterr().err


def test_identical_images_are_rejected():
    features, caption_images, tfidf = generate_training_data()
    with pytest.raises(UserError, match="images that differ"):
        Cca(TrainingPairs(np.ones_like(features), caption_images, tfidf), PARAMS, CPU)


def generate_embeddings():
    """Return the embeddings of 11 images and 33 captions, and each caption's image index."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(11, 6, generator=generator)
    caption_images = torch.arange(11).repeat_interleave(3)
    captions = images[caption_images] + 1.5 * torch.randn(33, 6, generator=generator)
    return images, captions, caption_images


def test_retrieval_matches_full_sort_with_and_without_excluded_captions():
    images, captions, caption_images = generate_embeddings()
    rankings = (images @ captions.T).argsort(descending=True)
    assert find_nearest_keys(images, captions, 15).tolist() == rankings[:, :15].tolist()
    expected = [
        [caption_index for caption_index in ranking if caption_images[caption_index] != image_index][:30]
        for image_index, ranking in enumerate(rankings.tolist())
    ]
    assert find_nearest_keys(images, captions, 30, caption_images).tolist() == expected


@pytest.mark.parametrize("seed", range(3))
def test_ties_are_broken_by_index_and_not_by_rounding_error(seed, monkeypatch):
    monkeypatch.setattr("guidecap.semantic.retrieval.KEY_BLOCK_SIZE", 7)
    cosines = torch.tensor([0.1] + [0.5] * 20 + [0.9, 0.2])
    captions = (cosines + 1e-7 * torch.randn(23, generator=torch.Generator().manual_seed(seed)))[:, None]
    assert find_nearest_keys(torch.ones(2, 1), captions, 4).tolist() == [[21, 1, 2, 3]] * 2
    caption_indices = find_nearest_keys(torch.ones(2, 1), captions, 4, key_query_indices=torch.arange(23) % 2)
    assert caption_indices.tolist() == [[21, 1, 3, 5], [2, 4, 6, 8]]


def test_recall_uses_rank_of_first_correct_result():
    images, captions, caption_images = generate_embeddings()
    caption_rankings = (images @ captions.T).argsort(descending=True)
    image_rankings = (captions @ images.T).argsort(descending=True)
    ranks_by_direction = {
        "image_to_caption": [
            1 + caption_images[ranking].tolist().index(image_index)
            for image_index, ranking in enumerate(caption_rankings)
        ],
        "caption_to_image": [
            1 + ranking.tolist().index(image_index)
            for image_index, ranking in zip(caption_images, image_rankings, strict=True)
        ],
    }
    recall = compute_cross_modal_recall(images, captions, caption_images)
    assert list(recall) == list(ranks_by_direction)
    for direction, ranks in ranks_by_direction.items():
        assert recall[direction]["median_rank"] == np.median(ranks)
        for k in 1, 5, 10:
            assert recall[direction][f"r{k}"] == pytest.approx(100 * np.mean(np.array(ranks) <= k), abs=0.01)


@pytest.mark.parametrize("caption_counts", [[1] * 15, [5] * 15, [1, 2, 9, 1], [3]])
def test_chance_recall_matches_hypergeometric_distribution(caption_counts):
    image_count = len(caption_counts)
    caption_count = sum(caption_counts)
    chance = compute_chance_recall(np.arange(image_count).repeat(caption_counts))
    for k in 1, 5, 10:
        expected = 100 * hypergeom.sf(0, caption_count, caption_counts, min(k, caption_count)).mean()
        assert chance["image_to_caption"][f"r{k}"] == pytest.approx(expected, abs=0.01)
        assert chance["caption_to_image"][f"r{k}"] == pytest.approx(100 * min(k / image_count, 1), abs=0.01)


def test_constant_embeddings_have_zero_recall():
    recall = compute_cross_modal_recall(torch.ones(11, 2), torch.ones(11, 2), torch.arange(11))
    assert recall["image_to_caption"]["r10"] == 0


def test_retrieval_guide_vector_is_sum_of_retrieved_tfidf_rows():
    _, _, tfidf = generate_training_data()
    caption_indices = np.array([[4, 0, 9], [1, 2, 3]])
    image_table = ImageTable(np.zeros((2, 1), np.float32), sum_tfidf_rows(tfidf, caption_indices), CPU)
    guide_vectors = image_table.select_images(torch.arange(2)).guides
    np.testing.assert_allclose(guide_vectors, tfidf.toarray()[caption_indices].sum(1), atol=1e-6)
