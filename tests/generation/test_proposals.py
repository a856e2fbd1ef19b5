"""The guide's proposals, ranked together with the beam, and the selection of `decode` parameters on val."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from guidecap.decoders.inputs import ImageTable
from guidecap.generation import proposals
from guidecap.generation.beam import BeamSearch
from guidecap.generation.generator import Candidate, CaptionGenerator
from guidecap.generation.selection import find_significant_gain, select_params
from guidecap.scoring.keywords import KeywordSpec
from guidecap.semantic.guides import KeywordGuide
from guidecap.semantic.keyword_probe import KeywordProbe
from guidecap.text.corpus import Vocabulary
from tests.decoders import factories
from tests.defaults import load_config
from tests.generation.test_prefixes import fit_vocabulary

CAPTIONS = ["red cat", "red cats", "blue dog", "blue hat", "tan dog", "tan hat"] * 2
NULL_VALUES = {"length_norm": None, "rerank": None, "proposals": None}


def create_params(**overrides):
    return load_config().decode.model_copy(update=NULL_VALUES | {"beam": 3} | overrides)


@pytest.fixture(scope="module")
def parts():
    """Return an untrained smolvlm, a keyword guide fitted to `CAPTIONS`, and its training images."""
    architecture = factories.create_architecture("smolvlm")
    vocabulary = fit_vocabulary(CAPTIONS, "bytes")
    model = replace(factories.create_model(architecture, len(vocabulary.tokens)), vocabulary=vocabulary)
    table = factories.create_image_table(architecture, len(CAPTIONS))
    features = np.tile(np.eye(6, factories.FEATURE_WIDTH, dtype=np.float32), (2, 1))
    probe, _ = KeywordProbe.fit_images(features, [[text] for text in CAPTIONS], np.arange(12), "english")
    guide = KeywordGuide(probe)
    return model, guide, ImageTable(features, guide.compute_vectors(features)[0], factories.CPU, table.grids)


def generate_candidates(parts, **overrides):
    model, guide, table = parts
    return list(CaptionGenerator(model, guide, create_params(**overrides))(table, torch.arange(6), 100))


@pytest.mark.parametrize("prefix", [None, "red"])
def test_scored_sequences_get_the_values_that_search_gives_them(parts, prefix, monkeypatch):
    monkeypatch.setattr(proposals, "MAX_TOKENS_PER_PASS", 30)
    model, _, table = parts
    search = BeamSearch(model.vocabulary, create_params(prefix=prefix))
    image_indices = [4, 1, 2]
    expected = search(model.decoder, table.select_images(torch.tensor(image_indices)), 3)
    expected[1] = []
    sequences = [[hypothesis.token_ids for hypothesis in hypotheses] for hypotheses in expected]
    actual = proposals.score_sequences(model, search, table, image_indices, sequences)
    assert [[(item.token_ids, item.log_probability, item.cost) for item in row] for row in actual] == [
        [
            (item.token_ids, pytest.approx(item.log_probability, 1e-4), pytest.approx(item.cost, 1e-4))
            for item in row
        ]
        for row in expected
    ]


def test_nearest_training_caption_replaces_the_beam_of_an_untrained_decoder(parts):
    best_candidates = [candidates[0] for candidates in generate_candidates(parts)]
    assert [candidate.caption for candidate in best_candidates] == CAPTIONS[:6]
    assert all(candidate.is_proposal for candidate in best_candidates)


@pytest.mark.parametrize(
    ("overrides", "expected_captions"),
    [
        ({"proposals": 0}, set()),
        ({"rerank": 0}, set()),
        ({"beam": 1}, set()),
        ({"max_length": 3}, set()),
        ({"prefix": "blue"}, {"blue dog", "blue hat"}),
        ({"prefix": "red cat"}, {"red cat"}),
    ],
)
def test_proposals_obey_the_decode_parameters(parts, overrides, expected_captions):
    candidates = [item for row in generate_candidates(parts, **overrides) for item in row]
    assert {item.caption for item in candidates if item.is_proposal} == expected_captions


def test_decoder_with_context_gets_no_proposals(parts):
    model, guide, table = parts
    model = replace(model, vocabulary=replace(model.vocabulary, context_columns=["brand"]))
    assert not any(item.is_proposal for row in generate_candidates((model, guide, table)) for item in row)


def select_for_images(wrong_count, right_count, **overrides):
    """Select on images whose proposal outranks the searched caption, and is wrong or right."""
    searched = Candidate("red cat", -2.0, 0, 0, cosine=1.0, token_ids=(1, 2))
    proposal = Candidate("blue dog", -3.0, 0, 0, cosine=5.0, token_ids=(3, 4), is_proposal=True)
    references = [["red cat"]] * wrong_count + [["blue dog"]] * right_count
    candidate_lists = [[proposal, searched]] * len(references)
    vocabulary = Vocabulary([], 3, 1)
    return select_params(create_params(**overrides), candidate_lists, references, vocabulary, KeywordSpec())


@pytest.mark.parametrize(("wrong_count", "right_count"), [(0, 30), (17, 13), (3, 0), (1, 0)])
def test_defaults_are_kept_without_a_clear_gain(wrong_count, right_count):
    selection = select_for_images(wrong_count, right_count, proposals=3)
    assert selection.params == create_params().fill_nulls()
    assert {candidate.caption for candidate in selection.candidates} == {"blue dog"}


@pytest.mark.parametrize(("wrong_count", "right_count", "expected_count"), [(13, 17, 3), (17, 13, 0)])
def test_proposals_are_dropped_after_any_loss_on_val(wrong_count, right_count, expected_count):
    selection = select_for_images(wrong_count, right_count)
    assert selection.params == create_params(proposals=expected_count).fill_nulls()


def test_clear_gain_changes_only_null_parameters():
    assert select_for_images(27, 3).params == create_params(proposals=0).fill_nulls()
    selection = select_for_images(27, 3, proposals=2)
    assert selection.params == create_params(proposals=2, rerank=0).fill_nulls()
    assert {(candidate.caption, candidate.cosine) for candidate in selection.candidates} == {
        ("red cat", None)
    }
    assert select_for_images(27, 3, proposals=2, rerank=5).candidates[0].caption == "blue dog"


def test_equally_good_settings_rarely_replace_the_defaults():
    scores = np.random.default_rng(0).exponential(size=(200, 12, 30))
    switch_count = sum(find_significant_gain(trial - trial[0]) > 0 for trial in scores)
    assert 0 < switch_count <= 20
