import random

import numpy as np
import pytest

from guidecap.base.errors import UserError
from guidecap.scoring.keywords import KeywordSpec, KeywordWeights, summarize_keywords
from guidecap.scoring.record import compute_signature
from guidecap.scoring.statistics import compute_corpus_scores, score_images

CONTENT_WORDS = KeywordSpec()


def compute_f1(captions, references, spec=CONTENT_WORDS):
    images = score_images(dict(enumerate(captions)), dict(enumerate(references)), spec)
    return compute_corpus_scores(images)["keyword_f1"]


def test_scores_match_a_manual_calculation():
    references = {0: ["a red dog", "the dogs"], 1: ["a red cat"]}
    captions = {0: "a dog, a dog and a bird", 1: "red"}
    # Weights: red 1 - 1.5 / 3, dog and cat 1 - 1 / 3, bird 1.
    precision = (2 / 3 + 1 / 2) / (2 / 3 + 1 + 1 / 2)
    recall = (2 / 3 + 1 / 2) / (2 / 3 + 1 / 4 + 1 / 2 + 2 / 3)
    summary = summarize_keywords(captions, references, CONTENT_WORDS)
    assert (summary["precision"], summary["recall"]) == pytest.approx(
        (100 * precision, 100 * recall), abs=1e-3
    )
    expected_f1 = 200 * precision * recall / (precision + recall)
    assert compute_f1(captions.values(), references.values()) == pytest.approx(expected_f1, abs=1e-3)
    assert summary["keywords"] == [
        {"keyword": "bird", "weight": 1, "correct": [], "missed": [], "invented": [0]},
        {"keyword": "cat", "weight": 0.667, "correct": [], "missed": [1], "invented": []},
        {"keyword": "red", "weight": 0.5, "correct": [1], "missed": [0], "invented": []},
        {"keyword": "dog", "weight": 0.667, "correct": [0], "missed": [], "invented": []},
    ]


def test_words_of_every_reference_count_little():
    references = [[f"microscope image showing part{index}"] for index in range(100)]
    assert compute_f1(["microscope image showing"] * 100, references) < 6
    assert compute_f1([f"part{index}" for index in range(100)], references) > 98


def test_long_captions_are_scored_regardless_of_word_order():
    generator = random.Random(0)
    word_lists = [[f"word{image}x{index}" for index in range(200)] for image in range(3)]
    captions = [" ".join(generator.sample(words, 100)) for words in word_lists]
    assert compute_f1(captions, [[" ".join(words)] for words in word_lists]) == pytest.approx(66.667)


def test_captions_without_keywords_score_zero():
    assert compute_f1(["", "the"], [["a dog"], ["a cat"]]) == 0
    assert compute_f1(["a dog"], [["a dog"]], KeywordSpec(terms=["cat"])) == 0


@pytest.mark.parametrize(
    ("language", "text", "expected_keywords"),
    [
        ("english", "Two Automobiles at the traffic-lights", ["car", "traffic light"]),
        ("english", "light traffic, a carpet", ["light"]),
        ("english", "no crack", ["no crack"]),
        ("english", "a crack", ["crack"]),
        ("english", "路口有红绿灯和汽车", ["traffic light", "car"]),
        ("german", "mit zwei Hunden", ["Hund"]),
    ],
)
def test_listed_terms_match_by_stem_synonym_and_longest_phrase(language, text, expected_keywords):
    terms = [["car", "automobile", "汽车"], ["traffic light", "红绿灯"], "light", "crack", "no crack", "Hund"]
    assert list(KeywordSpec(language, terms).extract_keywords(text)) == expected_keywords


def test_signature_identifies_language_and_terms_but_not_their_order():
    def compute_spec_signature(*arguments):
        return compute_signature(score_images({0: "a"}, {0: ["a"]}, KeywordSpec(*arguments)))

    signature = compute_spec_signature("english", ["dog", ["car", "van"]])
    assert signature == compute_spec_signature("english", [["vans", "car"], "dog"])
    other_specs = [("english",), ("german",), ("english", ["dog", "car", "van"]), ("english", ["dog", "car"])]
    assert len({signature, *(compute_spec_signature(*arguments) for arguments in other_specs)}) == 5


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        (["dog", ["puppy", "dogs"]], '"dogs", which also matches the keyword "dog"'),
        (["dog", "?"], "contains no word"),
        ([{"car": "van"}], "neither a term nor a list of synonyms"),
        ([[]], "neither a term nor a list of synonyms"),
        ("dog", "should be a valid list"),
    ],
)
def test_invalid_terms_are_rejected(keywords, expected_message):
    with pytest.raises(UserError, match=f"score.keywords.*{expected_message}"):
        KeywordSpec.from_params({"score.keywords": keywords})


def test_constant_counts_equal_the_sum_over_images(corpus_factory):
    captions, references = corpus_factory(20)
    corpus = list(map(CONTENT_WORDS.compute_fractions, references.values()))
    weights = KeywordWeights(corpus)
    keywords = CONTENT_WORDS.extract_keywords(captions[0])
    expected = np.sum([weights.compute_counts(keywords, fractions) for fractions in corpus], axis=0)
    assert weights.sum_constant_counts(keywords) == pytest.approx(expected)


def test_listed_terms_that_no_text_has_are_found():
    spec = KeywordSpec("english", ["zebra", ["car", "automobile"], "tree", "batery"])
    assert spec.find_absent_terms(["Two automobiles.", "Trees and a battery."]) == ["zebra", "batery"]
    assert KeywordSpec().find_absent_terms(["A dog."]) == []
