"""The content score: how well a decoder predicts the informative tokens of the val captions.

The loss of a fine-tuned decoder is dominated by tokens that no model can predict, such as an illegible brand.
This score is bounded for each token, and needs no search.
"""

import numpy as np
from torch import Tensor

from guidecap.text.corpus import EncodedCaptions
from guidecap.training.epochs import History

MIN_CLEAR_GAIN = 0.04  # per epoch


def compute_token_weights(captions: EncodedCaptions, vocabulary_size: int) -> np.ndarray:
    """Return each token's smoothed inverse document frequency, which is low for function words."""
    caption_indices = np.arange(len(captions)).repeat(captions.lengths)
    unique_token_ids = np.unique(caption_indices * vocabulary_size + captions.token_ids) % vocabulary_size
    caption_counts = np.bincount(unique_token_ids, minlength=vocabulary_size)
    return np.log((len(captions) + 2) / (caption_counts + 1), dtype=np.float32)


def score_tokens(logits: Tensor, targets: Tensor) -> Tensor:
    """Return 1 minus each row's Brier score: 1 if certain and right, about 0 if uniform, and at least -1."""
    probabilities = logits.float().softmax(1)
    return 2 * probabilities.gather(1, targets[:, None])[:, 0] - probabilities.square().sum(1)


def has_clear_gain(history: History) -> bool:
    """Return whether the last epoch's content score exceeds all earlier ones by `MIN_CLEAR_GAIN`."""
    *earlier_scores, last_score = (metrics["val_content"] for metrics in history)
    return bool(earlier_scores) and last_score >= max(earlier_scores) + MIN_CLEAR_GAIN
