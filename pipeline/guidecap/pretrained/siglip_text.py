"""Tokenize and embed texts with SigLIP or SigLIP 2."""

import bisect
import re
from collections.abc import Sequence

import torch
from tokenizers import Encoding, Tokenizer
from torch import Tensor
from torch.nn import functional as F

from guidecap.compute.device import autocast
from guidecap.pretrained import siglip
from guidecap.pretrained.hub import SIGLIP, SIGLIP2, TOKENIZER_FILE, WEIGHTS_FILE, Checkpoint

MAX_TOKEN_COUNT = siglip.SEQUENCE_LENGTH - 1  # excluding the end token
END_TOKEN_ID = 1
PAD_TOKEN_IDS = {SIGLIP: 1, SIGLIP2: 0}
BATCH_SIZE = 8  # texts
# The end of a sentence, then the end of a word.
BOUNDARY_PATTERNS = (re.compile(r"[.!?;]\s|[\n\u3002\uff01\uff1f]"), re.compile(r"\S(?=\s)"))

type TokenIds = tuple[int, ...]


class SiglipTokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tokenizer = Tokenizer.from_file(str(checkpoint.fetch_file(TOKENIZER_FILE)))
        self.tokenizer.no_padding()
        self.unknown_token_id = self.tokenizer.token_to_id("<unk>")

    def encode_truncated(self, text: str) -> TokenIds:
        return tuple(self._encode_text(text).ids[:MAX_TOKEN_COUNT])

    def encode_chunks(self, text: str) -> list[TokenIds]:
        """Return all tokens of `text`, in chunks of at most `MAX_TOKEN_COUNT`. An empty text has none."""
        encoding = self._encode_text(text)
        token_ids = encoding.ids
        token_ends = [end for _, end in encoding.offsets]
        boundary_lists = [
            [bisect.bisect_right(token_ends, match.start() + 1) for match in pattern.finditer(text.lower())]
            for pattern in BOUNDARY_PATTERNS
        ]
        chunks = []
        start = 0
        while start < len(token_ids):
            end = start + MAX_TOKEN_COUNT
            if end < len(token_ids):
                end = _find_last_boundary(boundary_lists, start, end)
            chunks.append(tuple(token_ids[start:end]))
            start = end
        return chunks

    def _encode_text(self, text: str) -> Encoding:
        # JSON can contain a lone surrogate, which the tokenizer rejects.
        valid_text = text.lower().encode(errors="replace").decode()
        return self.tokenizer.encode(valid_text, add_special_tokens=False)


def _find_last_boundary(boundary_lists: list[list[int]], start: int, end: int) -> int:
    """Return the last index in (`start`, `end`] of the first list that has one, or else `end`."""
    for boundaries in boundary_lists:
        boundary_count = bisect.bisect_right(boundaries, end)
        if boundary_count and boundaries[boundary_count - 1] > start:
            return boundaries[boundary_count - 1]
    return end


class SiglipTextEncoder:
    def __init__(self, checkpoint: Checkpoint, tokenizer: SiglipTokenizer, device: torch.device) -> None:
        self.device = device
        self.pad_token_id = PAD_TOKEN_IDS[checkpoint.name]
        vocabulary_size = tokenizer.tokenizer.get_vocab_size()
        self.network = siglip.TextEncoder(checkpoint.fetch_file(WEIGHTS_FILE), vocabulary_size).to(device)
        self.embedding_size = self.network.width

    @torch.inference_mode()
    def embed_sequences(self, sequences: Sequence[TokenIds]) -> Tensor:
        """Return a float32 unit vector for each of `sequences`, of at most `MAX_TOKEN_COUNT` tokens."""
        padded_sequences = [
            [*token_ids, END_TOKEN_ID, *[self.pad_token_id] * (MAX_TOKEN_COUNT - len(token_ids))]
            for token_ids in sequences
        ]
        input_ids = torch.tensor(padded_sequences, device=self.device)
        unique_input_ids, inverse_indices = input_ids.unique(dim=0, return_inverse=True)
        with autocast(self.device, torch.float32):
            embeddings = [self.network(batch) for batch in unique_input_ids.split(BATCH_SIZE)]
        return F.normalize(torch.cat(embeddings))[inverse_indices]
