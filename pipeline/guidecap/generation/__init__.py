"""Decoding captions from a model: beam search, sampling, length normalization and reranking."""
