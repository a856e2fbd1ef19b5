"""`decode.prefix` and trigger words, with random decoders that would never generate them."""

import re
from dataclasses import replace

import pytest
import torch

from guidecap.base.errors import UserError
from guidecap.generation.generator import CaptionGenerator
from guidecap.pretrained.hub import TINY_RANDOM
from guidecap.pretrained.model_spec import ModelSpec
from guidecap.semantic.guides import NoGuide
from guidecap.text.tokenizers import TOKENIZER_FAMILIES
from tests.decoders import factories
from tests.defaults import load_config

SUBJECTS = ["a cat", "two cats", "the dog", "été chaud", "one catalog", "a dog"]
TOKENIZERS = ["subwords", "words", "bytes"]


def fit_vocabulary(captions, tokenizer_name):
    family = "smolvlm" if tokenizer_name == "bytes" else "fitted"
    params = load_config({"text.tokens": "words" if tokenizer_name == "words" else "subwords"}).text
    spec = ModelSpec(family=family, pinned_reference=TINY_RANDOM)
    tokenizer = TOKENIZER_FAMILIES[family](spec, params, captions)
    vocabulary, _ = tokenizer.fit_vocabulary(tokenizer.tokenize_captions(captions), range(len(captions)))
    return vocabulary


def generate_candidates(vocabulary, **overrides):
    architecture = factories.create_architecture("lstm")
    model = replace(factories.create_model(architecture, len(vocabulary.tokens)), vocabulary=vocabulary)
    generator = CaptionGenerator(model, NoGuide(), load_config().decode.model_copy(update=overrides))
    candidate_lists = generator(factories.create_image_table(architecture, 4), torch.arange(4), 3)
    return [candidate for candidates in candidate_lists for candidate in candidates]


def generate_captions(vocabulary, **overrides):
    return [candidate.caption for candidate in generate_candidates(vocabulary, **overrides)]


@pytest.mark.parametrize("overrides", [{}, {"temperature": 5}, {"max_length": 1}])
@pytest.mark.parametrize("tokenizer_name", TOKENIZERS)
def test_trigger_word_starts_every_caption(tokenizer_name, overrides):
    vocabulary = fit_vocabulary([f"ohwx {subject}" for subject in SUBJECTS], tokenizer_name)
    captions = generate_captions(vocabulary, **overrides)
    assert captions
    assert all(re.match(r"ohwx(?![a-z0-9])", caption) for caption in captions)
    assert not all(caption.startswith("ohwx") for caption in generate_captions(vocabulary, constrain=False))


@pytest.mark.parametrize("tokenizer_name", TOKENIZERS)
@pytest.mark.parametrize(
    ("captions", "expected"),
    [
        (["photo of cats", "photo of cat", "photo of catalogs"] * 2, "photo of"),
        (["the cat", "two cats", "ten cats"] * 2, ""),
        (["été", "ès"] * 3, ""),
        (["ohwx cat"] * 4, ""),
        (["ohwx cat"] * 9 + ["a cat"], ""),
    ],
)
def test_trigger_is_the_whole_words_that_start_all_captions(captions, expected, tokenizer_name):
    vocabulary = fit_vocabulary(captions, tokenizer_name)
    assert vocabulary.decode_tokens(vocabulary.trigger_ids) == expected


@pytest.mark.parametrize("overrides", [{}, {"temperature": 5}])
@pytest.mark.parametrize("tokenizer_name", TOKENIZERS)
def test_last_word_of_prefix_stays_whole(tokenizer_name, overrides):
    vocabulary = fit_vocabulary(SUBJECTS, tokenizer_name)
    captions = generate_captions(vocabulary, prefix=" été  cat", **overrides)
    assert len(set(captions)) > 1
    assert all(re.match(r"été cat(?![A-Za-z0-9])", caption) for caption in captions)


@pytest.mark.parametrize(
    ("opening", "prefix", "expected"),
    [("ohwx", "two", "ohwx two"), ("ohwx", "ohwx two", "ohwx two"), ("a photo of", "two", "two")],
)
def test_prefix_keeps_a_trigger_word_but_replaces_an_article(opening, prefix, expected):
    vocabulary = fit_vocabulary([f"{opening} {subject}" for subject in SUBJECTS], "words")
    assert set(generate_captions(vocabulary, prefix=prefix, max_length=1)) == {expected}


def test_forced_tokens_do_not_dilute_mean_log_probability():
    vocabulary = fit_vocabulary(SUBJECTS, "words")
    for candidate in generate_candidates(vocabulary, prefix="the dog the cat", max_length=1):
        assert candidate.mean_log_probability == candidate.log_probability < 0  # that of the end token


@pytest.mark.parametrize("tokenizer_name", ["subwords", "words"])
def test_prefix_outside_vocabulary_is_rejected(tokenizer_name):
    with pytest.raises(UserError, match='prefix has "zebra"'):
        generate_captions(fit_vocabulary(SUBJECTS, tokenizer_name), prefix="a zebra")
