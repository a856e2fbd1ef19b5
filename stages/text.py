"""Fit a tokenizer, unless the decoder has a pretrained one, and encode the captions and contexts."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from guidecap.base import paths
from guidecap.base.progress import log_message
from guidecap.datasets.context import CONTEXT_COLUMNS_KEY
from guidecap.decoders.context import CONTEXT_FILE, pad_contexts
from guidecap.pretrained.model_spec import ModelSpec
from guidecap.text.corpus import Vocabulary, encode_captions
from guidecap.text.params import TextParams
from guidecap.text.tokenizers import TOKENIZER_FAMILIES, CaptionTokenizer


def main(params: TextParams) -> None:
    captions = pd.read_parquet(paths.CAPTIONS)
    train_captions = captions[captions.split == "train"]
    val_captions = captions[captions.split == "val"]
    if params.distinct:
        is_duplicate = train_captions.duplicated(["image", "text"])
        if is_duplicate.any():
            train_captions = train_captions[~is_duplicate]
            log_message(f"text: excluding {is_duplicate.sum():,} duplicate captions of the same image.")

    train_texts = train_captions.text.tolist()
    tokenizer_spec = ModelSpec.load(paths.TOKENIZER_SPEC)
    tokenizer = TOKENIZER_FAMILIES[tokenizer_spec.family](tokenizer_spec, params, train_texts)
    train_tokens = tokenizer.tokenize_captions(train_texts)
    vocabulary, encoded_train_captions = tokenizer.fit_vocabulary(train_tokens, train_captions.image)
    outlier_ids = [
        image_id
        for image_id, tokens in zip(train_captions.id, train_tokens, strict=True)
        if len(tokens) > vocabulary.max_length
    ]
    if outlier_ids:
        log_message(
            f"text: excluding {len(outlier_ids):,} unusually long captions, such as {outlier_ids[0]}'s."
        )
    if "context" in captions:
        context_columns = json.loads(pq.read_schema(paths.CAPTIONS).metadata[CONTEXT_COLUMNS_KEY])
        vocabulary = replace(vocabulary, context_columns=context_columns)
        paths.TEXT.mkdir(parents=True, exist_ok=True)
        np.save(paths.TEXT / CONTEXT_FILE, _encode_contexts(captions, tokenizer, vocabulary))
    vocabulary.save(paths.TEXT)
    encoded_train_captions.save(paths.TEXT / "train.npz")

    max_val_length = 2 * vocabulary.max_length  # otherwise one long caption could dominate the val loss
    val_tokens = [
        tokens[:max_val_length] for tokens in tokenizer.tokenize_captions(val_captions.text.tolist())
    ]
    encode_captions(val_tokens, val_captions.image, vocabulary.tokens).save(paths.TEXT / "val.npz")
    log_message(
        f"text: a vocabulary of {len(vocabulary.tokens) - 1:,} {tokenizer.description}. A caption has "
        f"{vocabulary.length_mean - 1:.1f} on average, and at most {vocabulary.max_length}."
    )


def _encode_contexts(
    captions: pd.DataFrame, tokenizer: CaptionTokenizer, vocabulary: Vocabulary
) -> np.ndarray:
    """Return the padded token ids of each image's context, for all splits."""
    texts = captions.groupby("image").context.first().reindex(range(captions.image.max() + 1)).fillna("")
    unique_texts = sorted(set(texts) - {""})
    id_by_token = {token: token_id for token_id, token in enumerate(vocabulary.tokens)}
    token_ids_by_text = {
        text: [id_by_token[token] for token in tokens]
        for text, tokens in zip(unique_texts, tokenizer.tokenize_continuations(unique_texts), strict=True)
    }
    return pad_contexts([token_ids_by_text.get(text, []) for text in texts])
