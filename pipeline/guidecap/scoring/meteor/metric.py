"""METEOR 1.5 for English (Denkowski and Lavie, 2014), as `meteor-1.5.jar -l en -norm` computes it."""

from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from guidecap.scoring.meteor.align import align_matches, count_chunks
from guidecap.scoring.meteor.matches import MATCH_KINDS, Match, Matcher, Sentence
from guidecap.scoring.meteor.normalization import normalize_text
from guidecap.scoring.meteor.thesaurus import Thesaurus
from guidecap.scoring.ngrams import Tokens

ALPHA = 0.85  # the weight of recall in the harmonic mean
BETA = 0.2  # the exponent of the fragmentation penalty
GAMMA = 0.6  # the maximum fragmentation penalty
DELTA = 0.75  # the weight of a content word; a function word has weight 1 - DELTA
MATCH_KIND_WEIGHTS = (1.0, 0.6, 0.8, 0.6)  # exact, stem, synonym, paraphrase


class MeteorCounts(NamedTuple):
    """Sufficient statistics, whose sum over images gives the corpus score. They are stored in this order."""

    caption_matched_weight: float
    caption_weight: float
    reference_matched_weight: float
    reference_weight: float
    chunk_count: int
    match_count: float  # matched words, averaged over the two sentences


def compute_meteor_counts(
    caption: Tokens, references: Sequence[Tokens], thesaurus: Thesaurus, should_normalize: bool = True
) -> MeteorCounts:
    """Return the counts for the best-scoring reference.

    `should_normalize` applies `-norm`, which splits the words of most scripts into characters.
    """

    def build_sentence(tokens: Tokens) -> Sentence:
        words = (
            normalize_text(" ".join(tokens), thesaurus.abbreviations) if should_normalize else list(tokens)
        )
        return Sentence(words, thesaurus)

    caption_sentence = build_sentence(caption)
    matcher = Matcher(caption_sentence, thesaurus)
    counts = [
        _count_alignment(caption_sentence, reference, align_matches(matcher.find_matches(reference)))
        for reference in map(build_sentence, references)
    ]
    return max(counts, key=compute_meteor)


def compute_meteor(counts: Sequence[float]) -> float:
    """Return the score, 0 to 1, of `counts` in the order of `MeteorCounts`."""
    caption_matched, caption_weight, reference_matched, reference_weight, chunk_count, match_count = counts
    if not match_count:
        return 0.0
    precision = caption_matched / caption_weight
    recall = reference_matched / reference_weight
    harmonic_mean = precision * recall / (ALPHA * precision + (1 - ALPHA) * recall)
    return harmonic_mean * (1 - GAMMA * (chunk_count / match_count) ** BETA)


def _count_alignment(caption: Sentence, reference: Sentence, alignment: list[Match]) -> MeteorCounts:
    caption_weights = [0.0] * len(MATCH_KINDS)
    reference_weights = [0.0] * len(MATCH_KINDS)
    matched_word_count = 0
    for kind, reference_start, reference_length, caption_start, caption_length in alignment:
        caption_span = caption.is_function_word[caption_start : caption_start + caption_length]
        reference_span = reference.is_function_word[reference_start : reference_start + reference_length]
        caption_weights[kind] += _sum_word_weights(caption_span)
        reference_weights[kind] += _sum_word_weights(reference_span)
        matched_word_count += reference_length + caption_length
    chunk_count = count_chunks(alignment)
    is_full_match = chunk_count == 1 and matched_word_count == len(caption.words) + len(reference.words)
    return MeteorCounts(
        caption_matched_weight=sum(map(mul, MATCH_KIND_WEIGHTS, caption_weights, strict=True)),
        caption_weight=_sum_word_weights(caption.is_function_word),
        reference_matched_weight=sum(map(mul, MATCH_KIND_WEIGHTS, reference_weights, strict=True)),
        reference_weight=_sum_word_weights(reference.is_function_word),
        chunk_count=0 if is_full_match else chunk_count,
        match_count=matched_word_count / 2,
    )


def _sum_word_weights(is_function_word: list[bool]) -> float:
    return DELTA * len(is_function_word) + (1 - 2 * DELTA) * sum(is_function_word)
