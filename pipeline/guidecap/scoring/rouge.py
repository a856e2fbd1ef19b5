"""ROUGE-L (Lin, 2004) as coco-caption computes it: maximum precision and maximum recall over references."""

from collections import defaultdict
from collections.abc import Sequence

from guidecap.scoring.ngrams import Tokens

BETA = 1.2


def compute_lcs_length(first: Tokens, second: Tokens) -> int:
    """Return the length of the longest common subsequence, by the bit-parallel method of Hyyrö (2004)."""
    position_masks: dict[str, int] = defaultdict(int)
    for position, token in enumerate(first):
        position_masks[token] |= 1 << position
    full_mask = (1 << len(first)) - 1
    row = full_mask  # a row of the dynamic programming table; a zero bit marks where the length increases
    for token in second:
        if match_mask := row & position_masks.get(token, 0):
            row = ((row + match_mask) | (row - match_mask)) & full_mask
    return len(first) - row.bit_count()


def compute_rouge_l(caption: Tokens, references: Sequence[Tokens]) -> float:
    precision = 0.0
    recall = 0.0
    for reference in references:
        if lcs_length := compute_lcs_length(caption, reference):
            precision = max(precision, lcs_length / len(caption))
            recall = max(recall, lcs_length / len(reference))
    if not precision:
        return 0.0
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision)
