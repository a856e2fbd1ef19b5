"""Select the metric that ranks runs and captions, from the references alone."""

from collections.abc import Iterable, Sequence
from typing import Literal

from guidecap.scoring.cider import has_long_references
from guidecap.scoring.statistics import ScoredImage
from guidecap.text.tokens import tokenize_terms

type RankingMetric = Literal["cider", "rouge_l"]


def select_ranking_metric(images: Sequence[ScoredImage]) -> RankingMetric:
    return select_metric_for_references(image.references for image in images)


def select_metric_for_references(corpus: Iterable[Sequence[str]]) -> RankingMetric:
    """Return CIDEr, or ROUGE-L if the references are so long that CIDEr's length penalty dominates."""
    lengths = [len(tokenize_terms(reference)) for references in corpus for reference in references]
    return "rouge_l" if has_long_references(lengths) else "cider"


def get_image_score(image: ScoredImage, metric: RankingMetric) -> float:
    return image.cider if metric == "cider" else image.rouge_l
