"""Sampling with a temperature and top-p."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from guidecap.decoders.interface import Decoder
from guidecap.generation.beam import BeamSearch
from guidecap.generation.sampling import Sampler
from guidecap.text.corpus import END, Vocabulary
from tests.decoders.factories import create_architecture, create_image_table, create_model
from tests.defaults import load_config

LSTM = create_architecture("lstm")
TOKEN_PROBABILITIES = [0.1, 0.2, 0.4, 0.3]  # the end token, then three words


class ConstantDecoder(Decoder):
    def __init__(self):
        super().__init__(None, None)

    def start(self, images):
        return None

    def step(self, tokens, parents, cache):
        return torch.tensor(TOKEN_PROBABILITIES).log().repeat(len(tokens), 1), None


def create_decode_params(**overrides):
    return load_config({f"decode.{name}": value for name, value in overrides.items()}).decode


def sample_hypotheses(decoder, images, image_indices, sample_count, vocabulary=None, **overrides):
    sampler = Sampler(vocabulary or Vocabulary(list("_abc"), 3, 1), create_decode_params(**overrides))
    return sampler(decoder, images.select_images(torch.tensor(image_indices)), sample_count)


@pytest.mark.parametrize(
    ("overrides", "weights"),
    [
        ({"temperature": 1}, [1, 2, 4, 3]),
        ({"temperature": 0.5}, [1, 4, 16, 9]),
        ({"top_p": 0.75}, [0, 2, 4, 3]),
        ({"top_p": 0.65}, [0, 0, 4, 3]),
        ({"temperature": 0.5, "top_p": 0.75}, [0, 0, 16, 9]),
        ({"temperature": 0}, [0, 0, 1, 0]),
    ],
)
def test_token_frequencies_match_temperature_and_top_p(overrides, weights):
    images = create_image_table(LSTM, 1)
    (samples,) = sample_hypotheses(ConstantDecoder(), images, [0], 3000, max_length=2, **overrides)
    # Count the second token, because the end token is banned at the first step.
    token_counts = Counter([*sample.token_ids, END][1] for sample in samples)
    expected = [weight / sum(weights) for weight in weights]
    assert [token_counts[token_id] / 3000 for token_id in range(4)] == pytest.approx(expected, abs=0.03)
    assert all(bool(token_counts[token_id]) == bool(weights[token_id]) for token_id in range(4))
    expected_log_probability = torch.tensor(TOKEN_PROBABILITIES).log()[[*samples[0].token_ids, END]].sum()
    assert samples[0].log_probability == pytest.approx(float(expected_log_probability), abs=1e-5)


@pytest.mark.parametrize("decoder_name", ["emb-glstm", "gated-rnn", "transformer", "smolvlm"])
def test_samples_depend_on_seed_but_not_on_batch_or_sample_count(decoder_name):
    architecture = create_architecture(decoder_name)
    model = create_model(architecture, vocabulary_size=9, weight_std=0.2)
    images = create_image_table(architecture, 5)

    def sample_token_ids(image_indices, sample_count, seed=0):
        samples_by_image = sample_hypotheses(
            model.decoder,
            images,
            image_indices,
            sample_count,
            model.vocabulary,
            top_p=0.95,
            seed=seed,
            max_length=6,
        )
        return [[sample.token_ids for sample in samples] for samples in samples_by_image]

    full_batch = sample_token_ids([0, 1, 2, 3, 4], 3)
    assert sample_token_ids([4, 2], 2) == [full_batch[4][:2], full_batch[2][:2]]
    assert sample_token_ids([4], 3, seed=1) != full_batch[4:]


def test_each_image_and_sample_has_an_independent_random_stream():
    images = create_image_table(LSTM, 3)
    samples_by_image = sample_hypotheses(ConstantDecoder(), images, [0, 1, 2], 2, top_p=0.75, max_length=12)
    assert len({tuple(sample.token_ids) for samples in samples_by_image for sample in samples}) == 6


def test_zero_temperature_matches_constrained_greedy_search():
    model = create_model(LSTM, vocabulary_size=8)
    images = create_image_table(LSTM, 6)
    vocabulary, _ = Vocabulary.fit_captions([list("abcdefg")], [0], " ")
    vocabulary = replace(vocabulary, max_length=9)
    samples_by_image = sample_hypotheses(model.decoder, images, range(6), 1, vocabulary, temperature=0)
    greedy_search = BeamSearch(vocabulary, create_decode_params(beam=1))
    expected_by_image = greedy_search(model.decoder, images.select_images(torch.arange(6)))
    for (sample,), (expected,) in zip(samples_by_image, expected_by_image, strict=True):
        assert sample.token_ids == expected.token_ids
        assert sample.cost == pytest.approx(expected.cost, abs=1e-4)


def test_sample_truncated_at_banned_ending_keeps_model_log_probability():
    vocabulary, _ = Vocabulary.fit_captions([list("abc")] * 20, range(20), " ")
    vocabulary = replace(vocabulary, trigger_ids=[])
    images = create_image_table(LSTM, 1)
    (samples,) = sample_hypotheses(ConstantDecoder(), images, [0], 1, vocabulary, temperature=0, max_length=1)
    assert samples[0].log_probability == pytest.approx(math.log(0.4 * 0.1))
