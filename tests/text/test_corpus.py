"""The decoder's vocabulary and the bags of words."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from guidecap.base.errors import UserError
from guidecap.base.files import read_json
from guidecap.text.bow import BagOfWords
from guidecap.text.corpus import END, Vocabulary
from guidecap.text.params import BowParams, TextParams
from guidecap.text.tokenizers import fit_subwords, fit_words
from tests.defaults import REPOSITORY_ROOT

TEXTS = ["Dogs run.", "A dog is running", "geese, a goose"]
CAPTION_STRATEGY = st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=40).map(
    lambda text: " ".join(text.split())
)


def fit_bag_of_words(size=100, normalise="stem", language="english", texts=TEXTS):
    return BagOfWords.fit_texts(texts, BowParams(size=size, normalise=normalise, language=language))


def fit_vocabulary(fit_tokenizer, texts, separator="", **overrides):
    tokenize = fit_tokenizer(texts, TextParams(**{"min_count": None} | overrides))
    return Vocabulary.fit_captions(tokenize(texts), range(7, 7 + len(texts)), separator)


def test_rare_words_and_emptied_captions_are_dropped():
    vocabulary, captions = fit_vocabulary(fit_words, ["B a rare.", "odd", "a b b"], " ", min_count=2)
    assert vocabulary.tokens[1:] == ["b", "a"]
    assert captions.token_ids.tolist() == [1, 2, END, 2, 1, 1, END]
    assert captions.lengths.tolist() == [3, 4]
    assert captions.image_indices.tolist() == [7, 9]


def test_empty_vocabulary_error_names_min_count():
    with pytest.raises(UserError, match=r"text\.min_count"):
        fit_vocabulary(fit_words, ["one two"], min_count=2)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(CAPTION_STRATEGY.filter(bool), min_size=1, max_size=5), st.sampled_from([1, 5, None]))
@example(["A man's T-shirt, size L.", "l’eau ▁ <end>", "犬が走る。", "👩‍👩‍👧 ကို"], None)
def test_subword_tokenization_is_lossless(texts, merge_count):
    vocabulary, captions = fit_vocabulary(fit_subwords, texts, merges=merge_count)
    sequences = np.split(captions.token_ids, captions.lengths.cumsum()[:-1])
    assert [vocabulary.decode_tokens(token_ids[:-1]) for token_ids in sequences] == texts


def test_length_statistics_exclude_outliers():
    texts = [" ".join(["word"] * length) for length in range(190, 211)]
    outlier = "word " * 999 + "word"
    expected, _ = fit_vocabulary(fit_subwords, texts)
    actual, _ = fit_vocabulary(fit_subwords, [*texts, outlier])
    assert actual.length_mean == expected.length_mean == 201
    assert actual.max_length == expected.max_length == 210
    assert actual.length_deviation == expected.length_deviation
    _, captions = fit_vocabulary(fit_subwords, [outlier, *texts])
    assert captions.image_indices.tolist() == list(range(8, 29))


def test_vocabulary_is_saved_with_the_keys_of_format_4(tmp_path):
    captioner_directory = REPOSITORY_ROOT / "tests/captioner/format-4"
    vocabulary = Vocabulary.load(captioner_directory)
    vocabulary.save(tmp_path)
    expected = read_json(captioner_directory / "vocabulary.json")
    actual = read_json(tmp_path / "vocabulary.json")
    # A field that was added later is saved with its default.
    assert actual.pop("phrasing").items() >= expected.pop("phrasing").items()
    assert actual.items() >= expected.items()
    assert Vocabulary.load(tmp_path) == vocabulary


def test_unspaced_script_has_one_term_per_character():
    bag_of_words = fit_bag_of_words(texts=["犬が走る。", "猫が寝る。"])
    assert bag_of_words.vectorizer.vocabulary == ["が", "る", "寝", "犬", "猫", "走"]
    assert bag_of_words.build_lexicon(["犬が走る。"]).transform_texts(["走る犬"]).nnz == 3


def test_reloaded_tfidf_uses_the_most_frequent_stems(tmp_path):
    fit_bag_of_words(size=4).save(tmp_path)
    bag_of_words = BagOfWords.load(tmp_path)
    assert bag_of_words.vectorizer.vocabulary == ["a", "dog", "run", "gees"]
    expected = np.array([0, 2 * (1 + np.log(4 / 3)), 0, 1 + np.log(4 / 2)])
    rows = bag_of_words.transform_texts(["Dogs dog geese", "unheard of"]).toarray()
    np.testing.assert_allclose(rows, [expected / np.linalg.norm(expected), np.zeros(4)], rtol=1e-6)


def test_lexicon_matches_tfidf_without_a_stemmer():
    bag_of_words = fit_bag_of_words(size=4)
    texts = ["dogs dog geese running", "goose", "is a a"]
    actual = bag_of_words.build_lexicon(TEXTS).transform_texts(texts)
    np.testing.assert_allclose(actual.toarray(), bag_of_words.transform_texts(texts).toarray(), rtol=1e-6)


def test_stemmer_uses_the_configured_language():
    assert fit_bag_of_words(language="spanish", texts=["niños", "niña"]).vectorizer.vocabulary == ["niñ"]


@pytest.mark.slow
def test_lemmatizer_uses_wordnet():
    try:
        terms = fit_bag_of_words(normalise="lemma").vectorizer.vocabulary
    except UserError as error:
        pytest.skip(str(error))
    assert terms[:3] == ["a", "dog", "goose"]
