"""Per-image sufficient statistics, and the corpus scores of any weighted sum of them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from guidecap.base.progress import log_message, track_progress
from guidecap.scoring.bleu import compute_bleu, compute_bleu_counts
from guidecap.scoring.cider import Cider, TfidfVector
from guidecap.scoring.keywords import DEFAULT_KEYWORD_SPEC, KeywordSpec, KeywordWeights, compute_keyword_f1
from guidecap.scoring.meteor.metric import compute_meteor, compute_meteor_counts
from guidecap.scoring.meteor.tables import open_index
from guidecap.scoring.meteor.thesaurus import Thesaurus
from guidecap.scoring.ngrams import Tokens
from guidecap.scoring.rouge import compute_rouge_l
from guidecap.scoring.tokens import PTB, TOKENIZERS, select_tokenizer_name

type ImageId = int | str

METRICS = {
    **{f"bleu{order}": f"BLEU-{order}" for order in range(1, 5)},
    "meteor": "METEOR",
    "rouge_l": "ROUGE-L",
    "cider": "CIDEr",
    "keyword_f1": "Keyword F1",
}
FAST_METRICS = ("rouge_l", "cider", "keyword_f1")  # those of `Scorer`, for many captions per image
CAPTION_CACHE_SIZE = 1024
DECIMALS = 3
MIN_RELIABLE_IMAGE_COUNT = 50  # below it, CIDEr's document frequencies are too coarse to compare datasets


@dataclass(frozen=True)
class ScoredImage:
    """The field names are the keys of the stored scores/<split>.jsonl."""

    image_id: ImageId
    caption: str
    references: list[str]
    cider: float  # multiplied by 100
    rouge_l: float  # multiplied by 100
    bleu_counts: list[int]
    meteor_counts: list[float]
    # Absent from version 1 of the record:
    keyword_counts: list[float] = field(default_factory=list)
    keyword_signature: str = ""
    group_label: int | None = None  # equal for images that are not independent; None is a group of one


class Scorer:
    """Scores captions against `references`, which determine the tokenizer and all weights."""

    def __init__(self, references: Mapping[ImageId, Sequence[str]], keyword_spec: KeywordSpec) -> None:
        self.keyword_spec = keyword_spec
        self.tokenizer_name = select_tokenizer_name(references.values())
        self.tokenize = TOKENIZERS[self.tokenizer_name]
        self.reference_tokens = {
            image_id: list(map(self.tokenize, texts)) for image_id, texts in references.items()
        }
        self._cider = Cider(list(map(_split_words, tokens)) for tokens in self.reference_tokens.values())
        self._keyword_fractions = {
            image_id: keyword_spec.compute_fractions(texts) for image_id, texts in references.items()
        }
        self._keyword_weights = KeywordWeights(self._keyword_fractions.values())
        self._parse_caption = lru_cache(CAPTION_CACHE_SIZE)(self._parse_caption_uncached)

    def score_captions(self, image_id: ImageId, captions: Iterable[str]) -> list[list[float]]:
        """Return each caption's row of `compute_fast_scores`: ROUGE-L, CIDEr, the keyword counts, and 1."""
        reference_tokens = self.reference_tokens[image_id]
        reference_vectors = [self._cider.compute_vector(_split_words(tokens)) for tokens in reference_tokens]
        return [
            [
                100 * compute_rouge_l(tokens, reference_tokens),
                100 * self._cider.score_vector(vector, reference_vectors),
                *self._keyword_weights.compute_counts(keywords, self._keyword_fractions[image_id]),
                1,
            ]
            for tokens, vector, keywords in map(self._parse_caption, captions)
        ]

    def _parse_caption_uncached(self, caption: str) -> tuple[Tokens, TfidfVector, Iterable[str]]:
        tokens = self.tokenize(caption)
        vector = self._cider.compute_vector(_split_words(tokens))
        return tokens, vector, self.keyword_spec.extract_keywords(caption)


def get_scorer(references: Mapping[ImageId, list[str]], keyword_spec: KeywordSpec) -> Scorer:
    """Return a cached `Scorer`, since a run's baselines and other runs use the same references."""
    return _create_scorer(tuple((key, tuple(texts)) for key, texts in references.items()), keyword_spec)


@lru_cache(4)  # val and test, with and without their leaked images
def _create_scorer(references: tuple[tuple[ImageId, tuple[str, ...]], ...], spec: KeywordSpec) -> Scorer:
    return Scorer(dict(references), spec)


def score_images(
    captions: Mapping[ImageId, str],
    references: Mapping[ImageId, list[str]],
    keyword_spec: KeywordSpec = DEFAULT_KEYWORD_SPEC,
    group_labels: Mapping[ImageId, int | None] | None = None,
) -> list[ScoredImage]:
    """Score untokenized `captions`. As in coco-caption, the references of other images are ignored."""
    scorer = get_scorer({image_id: references[image_id] for image_id in captions}, keyword_spec)
    scored_images = []
    with closing(open_index()) as index, track_progress("Scoring", len(captions), "images") as advance:
        thesaurus = Thesaurus(index)
        for image_id, caption in captions.items():
            caption_tokens = scorer.tokenize(caption)
            reference_tokens = scorer.reference_tokens[image_id]
            reference_words = list(map(_split_words, reference_tokens))
            meteor_counts = compute_meteor_counts(
                caption_tokens, reference_tokens, thesaurus, should_normalize=scorer.tokenizer_name == PTB
            )
            ((rouge_l, cider, *keyword_counts, _),) = scorer.score_captions(image_id, [caption])
            scored_images.append(
                ScoredImage(
                    image_id,
                    caption,
                    references[image_id],
                    cider=cider,
                    rouge_l=rouge_l,
                    bleu_counts=compute_bleu_counts(_split_words(caption_tokens), reference_words),
                    meteor_counts=list(meteor_counts),
                    keyword_counts=keyword_counts,
                    keyword_signature=keyword_spec.signature,
                    group_label=(group_labels or {}).get(image_id),
                )
            )
            advance(1)
    return scored_images


def _split_words(tokens: Tokens) -> list[str]:
    """Split tokens at no-break spaces. PTB emits `1 1/2` as one token, which only ROUGE-L keeps whole."""
    return " ".join(tokens).split()


def warn_if_few_images(image_count: int, location: str) -> None:
    if image_count == 1:
        log_message(f"{location}: CIDEr is 0, because its document frequencies need more than one image.")
    elif image_count < MIN_RELIABLE_IMAGE_COUNT:
        log_message(
            f"{location}: {image_count} images are too few for CIDEr's document frequencies, "
            "so that score is unreliable."
        )


def stack_statistics(images: Sequence[ScoredImage]) -> np.ndarray:
    """Return shape (image_count, 22). Any sum of rows is a valid input row of `compute_scores`."""
    counts = [[*image.bleu_counts, *image.meteor_counts] for image in images]
    return np.hstack([counts, stack_fast_statistics(images)])


def stack_fast_statistics(images: Sequence[ScoredImage]) -> np.ndarray:
    return np.array([[image.rouge_l, image.cider, *image.keyword_counts, 1] for image in images])


def compute_scores(summed_statistics: np.ndarray) -> np.ndarray:
    """Map shape (corpus_count, 22) to scores (corpus_count, 8), times 100 and in the order of `METRICS`."""
    bleu_counts, meteor_counts, fast_statistics = np.split(summed_statistics, [9, 15], axis=1)
    meteor_scores = np.array([compute_meteor(counts) for counts in meteor_counts.tolist()])
    return np.column_stack(
        [100 * compute_bleu(bleu_counts), 100 * meteor_scores, compute_fast_scores(fast_statistics)]
    )


def compute_fast_scores(summed_statistics: np.ndarray) -> np.ndarray:
    """Map shape (corpus_count, 7) to scores (corpus_count, 3), in the order of `FAST_METRICS`."""
    score_sums, keyword_counts, image_counts = np.split(summed_statistics, [2, 6], axis=1)
    return np.column_stack([score_sums / image_counts, 100 * compute_keyword_f1(keyword_counts)])


def compute_corpus_scores(images: Sequence[ScoredImage]) -> dict[str, float]:
    (scores,) = compute_scores(stack_statistics(images).sum(axis=0, keepdims=True))
    return dict(zip(METRICS, scores.round(DECIMALS).tolist(), strict=True))
