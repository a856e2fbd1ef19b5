"""Attention maps: the grid tokens that the decoder attended to at each word of a caption."""

import base64
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from guidecap.decoders.inputs import ImageTable, pack_batch
from guidecap.decoders.trained import TrainedModel
from guidecap.text.corpus import EncodedCaptions, Vocabulary
from guidecap.text.tokens import tokenize_terms

BATCH_SIZE = 64  # captions

# One (word, map) pair per word. A map is base64, with one byte per grid token and a maximum of 255.
type AttentionMaps = list[tuple[str, str]]


@torch.no_grad()
def compute_attention_maps(
    model: TrainedModel, images: ImageTable, image_indices: Sequence[int], captions: Sequence[Sequence[int]]
) -> Iterator[AttentionMaps]:
    """Yield the maps of each caption, or nothing if the decoder does not expose its attention weights.

    `captions[n]` holds the token ids of the caption of image `image_indices[n]`.
    """
    encoded_captions = EncodedCaptions.pack_sequences(captions, image_indices)
    caption_count = len(image_indices)
    for caption_indices in np.split(np.arange(caption_count), range(BATCH_SIZE, caption_count, BATCH_SIZE)):
        inputs, batch = pack_batch(images, encoded_captions, caption_indices)
        weights = model.decoder.attention(inputs, batch)
        if weights is None:
            return
        quantized_weights = (255 * weights / weights.amax(1, keepdim=True)).round().byte().cpu().numpy()
        token_caption_indices = batch.caption_indices[batch.sentence.cpu().numpy()]
        for caption_index in caption_indices.tolist():
            token_maps = quantized_weights[token_caption_indices == caption_index]
            yield [
                (word, base64.b64encode(token_maps[token_index].tobytes()).decode())
                for word, token_index in _split_words(captions[caption_index], model.vocabulary)
            ]


def _split_words(token_ids: Sequence[int], vocabulary: Vocabulary) -> list[tuple[str, int]]:
    """Return each word, with its leading space, and the index of its first token, which selected the word.

    In a script without spaces, each token counts as a word.
    """
    caption = vocabulary.decode_tokens(token_ids)
    token_index_by_offset = {0: 0}
    for token_index in range(1, len(token_ids)):
        offset = len(vocabulary.decode_tokens(token_ids[:token_index]))
        adjacent_characters = caption[max(offset - 1, 0) : offset + 1]
        if caption[offset : offset + 1] == " " or len(tokenize_terms(adjacent_characters)) > 1:
            token_index_by_offset.setdefault(offset, token_index)
    spans = itertools.pairwise([*token_index_by_offset, len(caption)])
    return [(caption[start:end], token_index_by_offset[start]) for start, end in spans if start < end]
