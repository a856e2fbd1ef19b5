"""Any checkpoint's tokenizer, with its tokens respelled as UTF-8 bytes for guidecap's vocabulary."""

import json
import re
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

# Each text is tokenized after one of these, so a tokenizer that adds a space at the start adds none to it.
WORD_ANCHOR = "a"
LINE_ANCHOR = "a\n"
BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's spelling of a byte


class CaptionTokenizer:
    """The caption vocabulary is the token that ends an answer, as END, followed by all non-special tokens.

    Tokens with one spelling, such as SentencePiece's `A` and `<0x41>`, are merged into the regular one.
    """

    def __init__(self, tokenizer: Any, end_token_id: int, starts_with_space: bool) -> None:
        """`tokenizer` is transformers'. `starts_with_space` is whether a space precedes an answer."""
        self.starts_with_space = starts_with_space
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        # Without its added tokens, the text of a special token in a caption stays plain text.
        overrides: dict[str, Any] = {"added_tokens": [], "truncation": None, "padding": None}
        self._tokenizer = Tokenizer.from_str(json.dumps(definition | overrides))
        special_ids = {token["id"] for token in definition["added_tokens"] if token["special"]}
        special_ids |= {end_token_id, *tokenizer.all_special_ids}
        is_byte_level = '"ByteLevel"' in json.dumps(definition["decoder"])
        regular_tokens = [
            (bool(BYTE_FALLBACK_TOKEN.fullmatch(token)), token_id, token)
            for token, token_id in self._tokenizer.get_vocab().items()
            if token_id not in special_ids
        ]

        self.checkpoint_token_ids = [end_token_id]
        self._id_by_checkpoint_id = {}
        id_by_spelling: dict[str, int] = {}
        for _, checkpoint_id, token in sorted(regular_tokens):
            if spelling := token if is_byte_level else self._spell_token(token):
                if spelling not in id_by_spelling:
                    id_by_spelling[spelling] = len(self.checkpoint_token_ids)
                    self.checkpoint_token_ids.append(checkpoint_id)
                self._id_by_checkpoint_id[checkpoint_id] = id_by_spelling[spelling]
        self.tokens = list(id_by_spelling)  # all but END. Each character of a token represents one byte.

    def _spell_token(self, token: str) -> str:
        """Return the bytes that `token` appends to a word, in the alphabet of byte-level tokenizers."""
        if match := BYTE_FALLBACK_TOKEN.fullmatch(token):
            return _BYTE_ALPHABET[int(match[1], 16)]
        decoder = self._tokenizer.decoder
        text = decoder.decode([WORD_ANCHOR, token]).removeprefix(WORD_ANCHOR) if decoder else f" {token}"
        return "".join(_BYTE_ALPHABET[byte] for byte in text.encode())

    def encode_answers(self, texts: list[str]) -> list[list[int]]:
        """Return the caption vocabulary's ids for each text at the start of the model's answer."""
        if self.starts_with_space:
            return self.encode_continuations(texts)
        return self._encode_after(LINE_ANCHOR, [text.lstrip() for text in texts])

    def encode_continuations(self, texts: list[str]) -> list[list[int]]:
        """Return the caption vocabulary's ids for a space followed by each text."""
        return self._encode_after(WORD_ANCHOR, [f" {text}" for text in texts])

    def _encode_after(self, anchor: str, texts: list[str]) -> list[list[int]]:
        """Tokenize each of `texts` after `anchor`. The token for an unknown character is dropped."""
        anchor_encoding, *encodings = self._tokenizer.encode_batch(
            [anchor + text for text in ["", *texts]], add_special_tokens=False
        )
        id_lists = (
            map(self._id_by_checkpoint_id.get, encoding.ids[len(anchor_encoding) :]) for encoding in encodings
        )
        return [[token_id for token_id in token_ids if token_id is not None] for token_ids in id_lists]


def _build_byte_alphabet() -> list[str]:
    """Return each byte's character: itself if it is in the alphabet, otherwise the next one from U+0100."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    substitutes = (character for character in alphabet if ord(character) > 0xFF)
    return [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]


_BYTE_ALPHABET = _build_byte_alphabet()
