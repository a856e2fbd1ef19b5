"""The repeats and endings that the decoding constraints ban."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from guidecap.decoders.inputs import Corpus
from guidecap.decoders.trained import TrainedModel
from guidecap.generation.beam import BeamSearch
from guidecap.generation.generator import CaptionGenerator
from guidecap.semantic.guides import NoGuide
from guidecap.text.corpus import END, Vocabulary
from guidecap.text.params import TextParams
from guidecap.text.tokenizers import fit_subwords
from guidecap.training.checkpoints import TrainingCheckpoint
from guidecap.training.trainer import Trainer
from tests.decoders import factories
from tests.defaults import load_config

TRAINING_CAPTIONS = [
    *["a white dog and a man in a blue coat .", "a man in blue", "a woman and a black dog !"] * 20,
    "a man and a woman side by side",
    "A very very white dog",
    "a man in a blue coat and a woman in a blue coat",
]


def find_banned_words(prefix, training_captions=TRAINING_CAPTIONS):
    tokenized_captions = [caption.split() for caption in training_captions]
    vocabulary, _ = Vocabulary.fit_captions(tokenized_captions, range(len(training_captions)), " ")
    history = np.array([[vocabulary.tokens.index(word) for word in prefix.split()]])
    _, banned_ids = vocabulary.constraints.find_banned_tokens(history)
    return {vocabulary.tokens[token_id] for token_id in banned_ids}


@pytest.mark.parametrize(
    "text",
    [
        "a white white",
        "a white and white",
        "A black dog and a black dog",
        "a man a",
        "a woman and a black dog in a blue coat and a black dog",
        "a woman in <end>",
        "a woman in .",
        "a dog and !",
        "a man in a blue <end>",
    ],
)
def test_repeats_loops_and_incomplete_endings_are_banned(text):
    prefix, _, last_word = text.rpartition(" ")
    assert last_word in find_banned_words(prefix)


@pytest.mark.parametrize(
    "text",
    [
        "a dog side by side <end>",
        "a very very black coat . <end>",
        "a dog in a blue coat and a man in a blue coat !",
        "a black dog and a white dog <end>",
        "a woman in blue .",
    ],
)
def test_repeats_and_endings_of_training_captions_are_allowed(text):
    words = text.split()
    for length in range(1, len(words)):
        assert words[length] not in find_banned_words(" ".join(words[:length]))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text("abc.", min_size=1, max_size=12), min_size=1, max_size=8))
def test_no_caption_of_a_small_dataset_is_banned(captions):
    spaced_captions = [" ".join(caption) for caption in captions]
    for caption in captions:
        for length, next_token in enumerate([*caption[1:], "<end>"], 1):
            assert next_token not in find_banned_words(" ".join(caption[:length]), spaced_captions)


def fit_subword_vocabulary(captions, is_byte_level=False):
    tokenize = fit_subwords(captions, TextParams(min_count=None))
    tokenized_captions = tokenize(captions)
    image_indices = range(len(captions))
    vocabulary, _ = Vocabulary.fit_captions(tokenized_captions, image_indices, "")
    if is_byte_level:
        tokens = sorted(vocabulary.tokens[1:])
        vocabulary, _ = Vocabulary.fit_byte_level(tokenized_captions, image_indices, tokens)
    return vocabulary, tokenize


def is_reachable(caption, vocabulary, tokenize):
    token_ids = [*map(vocabulary.tokens.index, tokenize([caption])[0]), END]
    return all(
        token_ids[length] not in vocabulary.constraints.find_banned_tokens(np.array([token_ids[:length]]))[1]
        for length in range(1, len(token_ids))
    )


FRAGMENTS = [
    *["a dog", "A dog", "in", "size 2.5", "1,000.00", "Dr. Lee", "U.S.A.", "e.g.", "runs.", "Why?!", "..."],
    *['"stop."', "very very", ".", "!"],
    *["赤い円。青い円。", "Это кот. Он спит.", "هل هذا؟ نعم.", "यह घर है। वह"],
]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    caption_counts=st.dictionaries(
        st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=5).map(" ".join),
        st.sampled_from([1, 12, 150]),
        min_size=1,
        max_size=6,
    ),
    is_byte_level=st.booleans(),
)
def test_every_training_caption_is_reachable(caption_counts, is_byte_level):
    captions = [caption for caption, count in caption_counts.items() for _ in range(count)]
    vocabulary, tokenize = fit_subword_vocabulary(captions, is_byte_level)
    assert all(is_reachable(caption, vocabulary, tokenize) for caption in caption_counts)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("NASA's red T-shirt, size 2.5, isn't here.", True),
        ("NASA's blue T-shirt, size 2.5, isn't here.", True),
        ("NASA's red T-shirt, size 7.5, isn't here.", True),
        ("Dr. Lee runs. NASA's red T-shirt isn't here.", True),
        ("NASA's red T-shirt, size 2.", False),
        ("NASA's red T-shirt, size 2", False),
        ("NASA's red T-shirt, size. 2", False),
        ("Dr.", False),
    ],
)
def test_inner_punctuation_generalizes_but_cannot_end_a_caption(caption, expected):
    training_captions = [
        "NASA's red T-shirt, size 2.5, isn't here.",
        "Dr. Lee runs. A blue hat, size 7, isn't here.",
    ]
    assert is_reachable(caption, *fit_subword_vocabulary(training_captions * 20)) == expected


@pytest.mark.parametrize("is_byte_level", [False, True])
def test_rare_repeat_in_large_dataset_is_allowed_only_after_its_training_prefix(is_byte_level):
    repeat = "on a red mat and then on a red mat."
    training_captions = ["A cat on a mat."] * 10_000 + [f"A dog {repeat}"]
    vocabulary, tokenize = fit_subword_vocabulary(training_captions, is_byte_level)
    assert is_reachable(f"A dog {repeat}", vocabulary, tokenize)
    assert not is_reachable(f"A cat {repeat}", vocabulary, tokenize)


def test_rare_ending_is_allowed_only_after_its_training_prefix():
    vocabulary, tokenize = fit_subword_vocabulary(["A cat in a box."] * 200 + ["A dog jumps in."])
    assert is_reachable("A dog jumps in.", vocabulary, tokenize)
    assert not is_reachable("A cat in.", vocabulary, tokenize)


def test_beam_search_applies_constraints_only_if_enabled():
    vocabulary, _ = Vocabulary.fit_captions([list("abcdefg"), list("gfedcba")], range(2), " ")
    architecture = factories.create_architecture("lstm")
    decoder = factories.create_model(architecture, vocabulary_size=8).decoder
    images = factories.create_image_table(architecture, 20).select_images(torch.arange(20))

    def count_repeats(constrain):
        search = BeamSearch(vocabulary, load_config({"decode.constrain": constrain}).decode)
        sequences = [hypothesis.token_ids for (hypothesis,) in search(decoder, images)]
        return sum(
            token_id in sequence[max(position - 2, 0) : position]
            for sequence in sequences
            for position, token_id in enumerate(sequence)
        )

    assert count_repeats(constrain=False) > 0
    assert count_repeats(constrain=True) == 0


@pytest.mark.parametrize("decoder_name", ["ret-glstm", "transformer"])
def test_trained_decoder_reproduces_caption_with_case_and_inner_punctuation(decoder_name, tmp_path):
    caption = "NASA's red T-shirt, size 2.5, isn't here."
    image_count = 20
    config = load_config()
    tokenized_captions = fit_subwords([caption] * image_count, config.text)([caption] * image_count)
    vocabulary, encoded_captions = Vocabulary.fit_captions(tokenized_captions, range(image_count), "")
    architecture = factories.create_architecture(decoder_name, hidden=64)
    image_table = factories.create_image_table(architecture, image_count)
    corpus = Corpus(image_table, encoded_captions, encoded_captions, len(vocabulary.tokens))
    trainer = Trainer(corpus, architecture, config.train)
    trainer.fit_decoder(TrainingCheckpoint(tmp_path / "train"))

    model = TrainedModel(decoder_name, architecture, corpus.sizes, vocabulary, [trainer.decoder.eval()])
    candidates_by_image = CaptionGenerator(model, NoGuide(), config.decode)(image_table, torch.arange(3))
    assert [candidates[0].caption for candidates in candidates_by_image] == [caption] * 3
