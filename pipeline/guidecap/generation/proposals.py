"""Score captions that search did not generate, so that they can be ranked together with its hypotheses."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional as F

from guidecap.compute.device import autocast
from guidecap.compute.workers import raise_if_cancelled
from guidecap.decoders.inputs import ImageTable, pack_batch
from guidecap.decoders.trained import TrainedModel
from guidecap.generation.lengths import compute_cost
from guidecap.generation.search import Hypothesis, Search
from guidecap.text.corpus import EncodedCaptions

MAX_TOKENS_PER_PASS = 500  # the logits of one token take 0.4 MB


@torch.inference_mode()
def score_sequences(
    model: TrainedModel,
    search: Search,
    images: ImageTable,
    image_indices: Sequence[int],
    sequences_by_image: list[list[list[int]]],
) -> list[list[Hypothesis]]:
    """Return the hypothesis that `search` would have for each token sequence of each image.

    An image's sequences share the computation on its prompt. Each must satisfy `is_reachable`.
    """
    sequences = list(itertools.chain.from_iterable(sequences_by_image))
    captions = EncodedCaptions.pack_sequences(
        sequences, np.repeat(image_indices, list(map(len, sequences_by_image)))
    )
    log_probabilities = np.zeros(len(captions))
    pass_indices = captions.starts // MAX_TOKENS_PER_PASS
    for pass_index in np.unique(pass_indices):
        raise_if_cancelled()
        inputs, batch = pack_batch(images, captions, np.flatnonzero(pass_indices == pass_index))
        with autocast(images.device, torch.float32):
            losses = F.cross_entropy(model.decoder(inputs, batch).float(), batch.targets, reduction="none")
        losses.masked_fill_(batch.step < len(search.forced_ids), 0)  # a forced token has probability 1
        loss_sums = np.bincount(batch.sentence.cpu().numpy(), losses.cpu().numpy())
        log_probabilities[batch.caption_indices] = -loss_sums
    hypotheses = (
        Hypothesis(sequence, value, compute_cost(value, search.log_omega[len(sequence)]))
        for sequence, value in zip(sequences, log_probabilities.tolist(), strict=True)
    )
    return [list(itertools.islice(hypotheses, len(sequences))) for sequences in sequences_by_image]


def is_reachable(token_ids: list[int], search: Search) -> bool:
    """Return whether `token_ids` has the forced prefix of `search`, as whole words, and a valid length."""
    prefix_length = len(search.forced_ids)
    next_ids = token_ids[prefix_length : prefix_length + 1]
    return (
        0 < len(token_ids) < len(search.log_omega)
        and token_ids[:prefix_length] == search.forced_ids
        and not any(token_id in search.word_continuation_ids for token_id in next_ids)
    )
