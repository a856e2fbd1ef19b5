"""Compare batched beam search with exhaustive search, and with a reference search of one image."""

import itertools
import math
from functools import cache
from typing import get_args

import pytest
import torch

from guidecap.generation.beam import BeamSearch
from guidecap.generation.generator import CaptionGenerator
from guidecap.generation.params import DecodeParams, LengthNorm
from guidecap.semantic.guides import NoGuide
from guidecap.text.corpus import END
from tests.decoders.factories import create_architecture, create_image_table, create_model
from tests.defaults import load_config

LENGTH_NORMS = get_args(LengthNorm)
ARCHITECTURE = create_architecture("emb-glstm")
LENGTH_MEAN = 4.5
LENGTH_DEVIATION = 1.5
LENGTH_STATISTICS = (LENGTH_MEAN, LENGTH_DEVIATION)


def compute_omega(length_norm, length):
    return {
        "none": 1,
        "polynomial": length,
        "min-hinge": min(length, LENGTH_MEAN),
        "max-hinge": max(length, LENGTH_MEAN),
        "gaussian": math.exp(-((length - LENGTH_MEAN) ** 2) / (2 * LENGTH_DEVIATION**2)),
    }[length_norm]


class ReferenceSearch:
    """Unbatched search of one image. A sequence is a tuple of token ids; a finished one ends with END."""

    def __init__(self, model, images, image_index, length_norm):
        (self.decoder,) = model.members
        self.length_norm = length_norm
        self.initial_state = self.decoder.start(images.select_images(torch.tensor([image_index])))
        self.compute_state = cache(self.compute_state)
        self.compute_next_log_probs = cache(self.compute_next_log_probs)

    @torch.no_grad()
    def compute_state(self, prefix):
        previous_state = self.compute_state(prefix[:-1]) if prefix else self.initial_state
        embedding = self.decoder.embedding(torch.tensor([prefix[-1] if prefix else END]))
        return self.decoder.advance(self.decoder.word_input(embedding), previous_state)

    @torch.no_grad()
    def compute_next_log_probs(self, prefix):
        return self.decoder.output(self.compute_state(prefix)[0]).log_softmax(1)[0].tolist()

    def compute_log_probability(self, sequence):
        return sum(self.compute_next_log_probs(sequence[:step])[token] for step, token in enumerate(sequence))

    def compute_score(self, sequence):
        return self.compute_log_probability(sequence) / compute_omega(self.length_norm, len(sequence))

    def rank_sequences(self, sequences):
        return sorted(sequences, key=self.compute_score, reverse=True)

    def run_beam_search(self, vocabulary_size, beam_size, max_length):
        beam = self.rank_sequences((token_id,) for token_id in range(1, vocabulary_size))[:beam_size]
        while active_sequences := [sequence for sequence in beam if sequence[-1] != END]:
            candidates = [sequence for sequence in beam if sequence[-1] == END]
            for sequence in active_sequences:
                next_token_ids = range(vocabulary_size) if len(sequence) < max_length else [END]
                candidates += [(*sequence, token_id) for token_id in next_token_ids]
            beam = self.rank_sequences(candidates)[:beam_size]
        return beam

    def run_greedy_search(self, vocabulary_size, max_length):
        """Return the sequence without END."""
        sequence = ()
        while len(sequence) < max_length:
            allowed_token_ids = range(0 if sequence else 1, vocabulary_size)
            token_id = max(allowed_token_ids, key=self.compute_next_log_probs(sequence).__getitem__)
            if token_id == END:
                break
            sequence = (*sequence, token_id)
        return sequence


def run_batched_search(model, images, beam_size, length_norm, max_length, candidate_count=1):
    params = DecodeParams(beam=beam_size, length_norm=length_norm, power=1, rerank=0, max_length=max_length)
    inputs = images.select_images(torch.arange(len(images.features)))
    return BeamSearch(model.vocabulary, params)(model.decoder, inputs, candidate_count)


def get_sequences(hypotheses):
    return [(*hypothesis.token_ids, END) for hypothesis in hypotheses]


@pytest.mark.parametrize("length_norm", LENGTH_NORMS)
def test_unpruned_beam_search_matches_exhaustive_search(length_norm):
    model = create_model(ARCHITECTURE, vocabulary_size=5, length_statistics=LENGTH_STATISTICS)
    images = create_image_table(ARCHITECTURE, 6)
    all_sequences = [
        (*token_ids, END)
        for length in range(1, 5)
        for token_ids in itertools.product(range(1, 5), repeat=length)
    ]
    results = run_batched_search(
        model, images, len(all_sequences), length_norm, max_length=4, candidate_count=5
    )
    for image_index, hypotheses in enumerate(results):
        reference = ReferenceSearch(model, images, image_index, length_norm)
        sequences = get_sequences(hypotheses)
        assert sequences == reference.rank_sequences(all_sequences)[:5]
        expected_log_probability = reference.compute_log_probability(sequences[0])
        assert hypotheses[0].log_probability == pytest.approx(expected_log_probability, abs=1e-4)


@pytest.mark.parametrize(("vocabulary_size", "beam_size"), [(6, 1), (6, 3), (64, 2), (101, 4)])
@pytest.mark.parametrize("length_norm", LENGTH_NORMS)
def test_small_beam_matches_reference_search_without_early_stopping(length_norm, vocabulary_size, beam_size):
    model = create_model(ARCHITECTURE, vocabulary_size, seed=beam_size, length_statistics=LENGTH_STATISTICS)
    images = create_image_table(ARCHITECTURE, 8)
    model.members[0].output.bias.data[END] += math.log(vocabulary_size) / 2
    references = [ReferenceSearch(model, images, image_index, length_norm) for image_index in range(8)]
    expected = [
        reference.run_beam_search(vocabulary_size, beam_size, max_length=8) for reference in references
    ]
    for candidate_count in 1, beam_size:
        results = run_batched_search(
            model, images, beam_size, length_norm, max_length=8, candidate_count=candidate_count
        )
        assert list(map(get_sequences, results)) == [beam[:candidate_count] for beam in expected]


@pytest.mark.parametrize("length_norm", LENGTH_NORMS)
def test_beam_size_one_matches_greedy_search(length_norm):
    model = create_model(ARCHITECTURE, vocabulary_size=6, seed=3)
    images = create_image_table(ARCHITECTURE, 8)
    results = run_batched_search(model, images, beam_size=1, length_norm=length_norm, max_length=6)
    for image_index, (hypothesis,) in enumerate(results):
        reference = ReferenceSearch(model, images, image_index, length_norm)
        assert tuple(hypothesis.token_ids) == reference.run_greedy_search(vocabulary_size=6, max_length=6)


@pytest.mark.parametrize("length_norm", LENGTH_NORMS)
@pytest.mark.parametrize(
    ("end_bias", "beam_size", "expected_length"),
    [(-math.inf, 3, 5), (1e4, 1, 1), (0, 50, None)],
    ids=["never ends", "ends immediately", "beam larger than vocabulary"],
)
def test_caption_is_never_empty(length_norm, end_bias, beam_size, expected_length):
    model = create_model(ARCHITECTURE, vocabulary_size=4, length_statistics=(3.0, 0.0))
    images = create_image_table(ARCHITECTURE, 3)
    model.members[0].output.bias.data[END] = end_bias
    for (hypothesis,) in run_batched_search(model, images, beam_size, length_norm, max_length=5):
        assert hypothesis.token_ids
        assert END not in hypothesis.token_ids
        assert expected_length in (None, len(hypothesis.token_ids))


def test_generator_retries_with_smaller_batch_when_out_of_memory(monkeypatch):
    model = create_model(ARCHITECTURE, vocabulary_size=6)
    images = create_image_table(ARCHITECTURE, 8)
    generator = CaptionGenerator(model, NoGuide(), load_config().decode)
    expected = [candidate.caption for (candidate,) in generator(images, torch.arange(8))]
    original_search = BeamSearch.__call__

    def search_with_memory_limit(self, decoder, inputs, candidate_count):
        if len(inputs.features) > 3:
            raise torch.OutOfMemoryError
        return original_search(self, decoder, inputs, candidate_count)

    monkeypatch.setattr(BeamSearch, "__call__", search_with_memory_limit)
    assert [candidate.caption for (candidate,) in generator(images, torch.arange(8))] == expected
