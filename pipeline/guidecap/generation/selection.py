"""Select the null `decode` parameters on val, by ranking the candidates of one search under each setting."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from guidecap.generation.generator import Candidate
from guidecap.generation.lengths import compute_cost, compute_log_omega
from guidecap.generation.params import NULL_DEFAULTS, DecodeParams
from guidecap.scoring.cider import Cider, select_reward_sigma
from guidecap.scoring.keywords import KeywordSpec, KeywordWeights, compute_keyword_f1
from guidecap.semantic.keyword_reranker import MAX_CIDER
from guidecap.text.corpus import Vocabulary
from guidecap.text.tokens import tokenize_terms

ALTERNATIVES: dict[str, list[Any]] = {"length_norm": ["min-hinge"], "rerank": [0.5, 0.0], "proposals": [0]}
# The one-sided probability that the best of all the alternatives reaches a gain by chance.
MAX_P_VALUE = 0.05
PERMUTATION_COUNT = 2000


@dataclass(frozen=True)
class Selection:
    params: DecodeParams  # without null values
    candidates: list[Candidate]  # the best of each val image under `params`
    null_names: list[str]
    gain: float  # of the mean image score over that of the defaults; 0 if they are kept

    def format_summary(self) -> str:
        values = ", ".join(f"{name}={getattr(self.params, name)}" for name in self.null_names)
        if not self.gain:
            return f"keeping {values}: no other setting is clearly better on val."
        return f"selected {values} on val, where it adds {100 * self.gain:.1f} to keyword F1 + CIDEr / 10."


def select_params(
    params: DecodeParams,
    candidate_lists: list[list[Candidate]],
    references: list[list[str]],
    vocabulary: Vocabulary,
    keyword_spec: KeywordSpec,
) -> Selection:
    """Fill the nulls of `params` with the defaults, or with a setting that is better on val.

    `candidate_lists` has all candidates of each val image under the defaults.
    """
    null_names = [name for name in NULL_DEFAULTS if getattr(params, name) is None]
    value_lists = [[NULL_DEFAULTS[name], *ALTERNATIVES[name]] for name in null_names]
    settings = [  # the defaults are first
        params.model_copy(update=dict(zip(null_names, values, strict=True)))
        for values in itertools.product(*value_lists)
    ]
    winners_by_setting = [
        [_find_best_candidate(candidates, setting, vocabulary) for candidates in candidate_lists]
        for setting in settings
    ]
    scores = _score_candidates(winners_by_setting, references, keyword_spec)
    best_index = _select_setting(settings, scores)
    gain = float((scores[best_index] - scores[0]).mean())
    return Selection(settings[best_index], winners_by_setting[best_index], null_names, gain)


def _select_setting(settings: list[DecodeParams], scores: np.ndarray) -> int:
    """Return the index of the best setting. `scores` has shape (settings, images).

    A proposal copies the details of another image's caption, so any loss on val turns proposals off.
    """
    default_index = 0
    unproposed_params = settings[0].model_copy(update={"proposals": 0})
    if unproposed_params in settings:
        unproposed_index = settings.index(unproposed_params)
        if scores[unproposed_index].mean() > scores[0].mean():
            default_index = unproposed_index
    return find_significant_gain(scores - scores[default_index]) or default_index


def find_significant_gain(gains: np.ndarray) -> int:
    """Return the row of `gains`, (settings, images), with the largest significant mean, or else 0.

    This is a sign-flip test of the maximum over the settings, so it allows for their number and correlation.
    """
    standardized_gains = gains / np.linalg.norm(gains, axis=1, keepdims=True).clip(min=1e-9)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (gains.shape[1], PERMUTATION_COUNT))
    null_maxima = (standardized_gains @ signs).max(0)
    p_values = (null_maxima >= standardized_gains.sum(1, keepdims=True) - 1e-9).mean(1)
    return int(np.argmax(gains.mean(1) * (p_values <= MAX_P_VALUE)))


def _find_best_candidate(
    candidates: list[Candidate], params: DecodeParams, vocabulary: Vocabulary
) -> Candidate:
    def compute_reranked_cost(candidate: Candidate) -> float:
        length = len(candidate.token_ids) + 1
        log_omega = compute_log_omega(length, params, vocabulary.length_mean, vocabulary.length_deviation)
        return compute_cost(candidate.log_probability, log_omega) - (params.rerank or 0) * (
            candidate.cosine or 0
        )

    has_proposals = params.proposals and params.rerank
    eligible_candidates = [
        candidate for candidate in candidates if has_proposals or not candidate.is_proposal
    ]
    best_candidate = min(eligible_candidates, key=compute_reranked_cost)
    return best_candidate if params.rerank else replace(best_candidate, cosine=None)


def _score_candidates(
    candidates_by_setting: list[list[Candidate]], references: list[list[str]], keyword_spec: KeywordSpec
) -> np.ndarray:
    """Return shape (settings, images): keyword F1 plus CIDEr, each on a scale of 0 to 1."""
    reference_tokens = [list(map(tokenize_terms, texts)) for texts in references]
    lengths = [len(tokens) for token_lists in reference_tokens for tokens in token_lists]
    cider = Cider(reference_tokens, select_reward_sigma(lengths))
    fractions_by_image = list(map(keyword_spec.compute_fractions, references))
    keyword_weights = KeywordWeights(fractions_by_image)
    scores = []
    for image_index, candidates in enumerate(zip(*candidates_by_setting, strict=True)):
        captions, inverse_indices = np.unique(
            [candidate.caption for candidate in candidates], return_inverse=True
        )
        counts = [
            keyword_weights.compute_counts(
                keyword_spec.extract_keywords(caption), fractions_by_image[image_index]
            )
            for caption in captions.tolist()
        ]
        cider_scores = cider.score_captions(
            map(tokenize_terms, captions.tolist()), reference_tokens[image_index]
        )
        scores.append(
            (compute_keyword_f1(np.array(counts)) + np.array(cider_scores) / MAX_CIDER)[inverse_indices]
        )
    return np.stack(scores, 1)
