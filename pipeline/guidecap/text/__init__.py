"""Tokenizers, the vocabulary, decoding constraints and bags of words."""
