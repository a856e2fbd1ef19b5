"""The keyword probe against refitted scikit-learn models, and on features with a known meaning."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from guidecap.base.errors import UserError
from guidecap.semantic.guides import MIN_KEYWORD_PROBABILITY, KeywordGuide
from guidecap.semantic.keyword_probe import KeywordProbe
from guidecap.semantic.ridge import RIDGE, RidgeRegression

COLORS = ["red", "blue", "green"]
PRODUCTS = ["Shoes", "Watch", "Belt", "Scarf"]
FEATURE_COUNT = 40


def create_products(image_count, seed=0, noise=0.1):
    """Return features whose first columns encode a color and a product, and a caption of each image."""
    rng = np.random.default_rng(seed)
    colors = rng.integers(len(COLORS), size=image_count)
    products = rng.integers(len(PRODUCTS), size=image_count)
    features = noise * rng.standard_normal((image_count, FEATURE_COUNT), np.float32)
    features[np.arange(image_count), colors] += 1
    features[np.arange(image_count), len(COLORS) + products] += 1
    return features, [[f"the {COLORS[c]} {PRODUCTS[p]}"] for c, p in zip(colors, products, strict=True)]


def fit_probe(features, references, group_labels=None, language="english", embed_words=None):
    group_labels = np.arange(len(features)) if group_labels is None else group_labels
    return KeywordProbe.fit_images(features, references, group_labels, language, embed_words)


def test_held_out_predictions_equal_refitting_without_each_group():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((12, 20))
    targets = rng.standard_normal((12, 3))
    group_labels = np.array([7, 0, 7, 1, 2, 3, 3, 4, 7, 5, 6, 0])
    actual = RidgeRegression.fit_inputs(inputs).predict_held_out(targets, group_labels)
    for label in set(group_labels):
        is_held_out = group_labels == label
        model = Ridge(RIDGE, fit_intercept=False).fit(inputs[~is_held_out], targets[~is_held_out])
        np.testing.assert_allclose(actual[is_held_out], model.predict(inputs[is_held_out]), atol=1e-8)


def test_guide_names_the_content_words_of_new_images_with_their_capitals():
    probe, _ = fit_probe(*create_products(80))
    features, references = create_products(20, seed=1)
    _, keywords = KeywordGuide(probe).compute_vectors(features)
    assert list(map(set, keywords)) == [set(caption.split()[1:]) for (caption,) in references]


def test_training_probabilities_do_not_reveal_own_caption_or_that_of_a_near_duplicate():
    features = np.random.default_rng(0).standard_normal((30, 200), np.float32).repeat(2, axis=0)
    references = [[COLORS[index // 2 % 3]] for index in range(60)]

    def compute_accuracy(group_labels):
        probe, probabilities = fit_probe(features, references, group_labels)
        return np.mean(np.array(list(probe.words))[probabilities.argmax(1)] == np.ravel(references))

    assert compute_accuracy(np.arange(60)) == 1
    assert compute_accuracy(np.arange(60) // 2) < 0.6


def test_teacher_forcing_gives_every_second_training_image_its_true_keywords():
    features, references = create_products(20, noise=3)
    probe, probabilities = fit_probe(features, references)
    mixed = KeywordGuide(probe).apply_teacher_forcing(probabilities)
    np.testing.assert_array_equal(mixed[1::2], probabilities[1::2])
    words = np.array(list(probe.words.values()))
    for row, (caption,) in zip(mixed[::2], references[::2], strict=True):
        assert set(words[row >= MIN_KEYWORD_PROBABILITY]) == set(caption.split()[1:])


def test_word_embeddings_improve_a_small_noisy_training_set():
    def embed_words(words):
        return np.eye(FEATURE_COUNT)[[[*COLORS, *PRODUCTS].index(word) for word in words]]

    def compute_squared_error(embedder):
        probe, _ = fit_probe(*create_products(24, noise=0.4), embed_words=embedder)
        features, references = create_products(200, seed=1, noise=0.4)
        targets = [[word in caption for word in probe.words.values()] for (caption,) in references]
        return np.mean((probe.predict_probabilities(features) - targets) ** 2)

    assert compute_squared_error(embed_words) < 0.8 * compute_squared_error(None)


def test_reranker_prefers_the_true_caption_to_wrong_vague_and_padded_ones():
    probe, _ = fit_probe(*create_products(80))
    features = np.eye(FEATURE_COUNT, dtype=np.float32)[[0, 4]].sum(0, keepdims=True)
    captions = ["the red Watch", "the blue Watch", "the Watch", "the red Watch Belt Scarf", "the"]
    (utilities,) = KeywordGuide(probe).reranker.compute_similarities(features, [captions])
    assert utilities[0] > max(utilities[1:])
    assert utilities[2] > utilities[1]


def test_repeat_costs_more_the_rarer_it_is_in_training_captions():
    def compute_utility_ratio(repeating_image_count):
        features, references = create_products(80)
        references[:repeating_image_count] = [
            [text.replace("Belt", "Belt on Belt")] for (text,) in references[:repeating_image_count]
        ]
        reranker = KeywordGuide(fit_probe(features, references)[0]).reranker
        red_watch = np.eye(FEATURE_COUNT, dtype=np.float32)[[0, 4]].sum(0, keepdims=True)
        ((single, repeated),) = reranker.compute_similarities(red_watch, [["red Belt", "red Belt Belt"]])
        return repeated / single

    ratios = list(map(compute_utility_ratio, [0, 40, 80]))
    assert ratios == sorted(set(ratios))
    assert ratios[0] < 0.8 < 0.9 < ratios[2]


@pytest.mark.parametrize(
    ("captions", "expected_words"),
    [
        (["A dog"], ["dog"]),
        (["dog"] * 4, ["dog"]),
        (["dog", "cat", "owl"], ["cat", "dog", "owl"]),
        (["赤い円", "青い円", "赤い星"], ["円", "赤"]),
    ],
)
@pytest.mark.parametrize("is_one_group", [False, True])
def test_degenerate_training_sets_give_finite_results(captions, expected_words, is_one_group):
    features = np.ones((len(captions), 5), np.float32)
    group_labels = np.arange(len(captions)) * (not is_one_group)
    probe, probabilities = fit_probe(features, [[caption] for caption in captions], group_labels)
    assert list(probe.words.values()) == expected_words
    assert np.isfinite(probabilities).all()
    assert np.isfinite(
        KeywordGuide(probe).reranker.compute_similarities(features[:1], [[*captions, "."]])
    ).all()


def test_captions_without_content_words_are_rejected():
    with pytest.raises(UserError, match="no content word"):
        fit_probe(np.ones((2, 5), np.float32), [["it is"], ["the"]])


@pytest.mark.parametrize(
    ("caption", "expected_proposal"),
    [
        ("acme corp red Watch", "red Watch"),
        ("Acme red Watch", None),  # it would start in lower case
        ("watch red Watch", "red Watch"),
        ("acme of red Watch", None),
        ("red acme Watch", None),
    ],
)
def test_proposals_are_nearest_captions_and_omit_unlikely_first_words(caption, expected_proposal):
    probe, _ = fit_probe(*create_products(80))
    features = np.eye(FEATURE_COUNT, dtype=np.float32)[[0, 4]].sum(0, keepdims=True)
    proposer = KeywordGuide(probe).proposer
    (proposals,) = proposer.propose_captions(features, [[caption]])
    assert proposals[0] == "the red Watch"
    assert [text for text in proposals if [text] not in probe.references] == list(
        filter(None, [expected_proposal])
    )
    assert proposer.propose_captions(features, [[caption, "the red Watch"]]) == [[]]
