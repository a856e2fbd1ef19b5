"""The tokenizer of a SmolVLM checkpoint, and the mapping from guidecap's token ids to the checkpoint's."""

from functools import cached_property
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from guidecap.pretrained.hub import TINY_RANDOM, TOKENIZER_FILE, Checkpoint

END_OF_TURN = "<end_of_utterance>"
# The checkpoints' chat template for an image of one tile. `apply_chat_template` cannot replace it: a bundled
# checkpoint has no template file, and the `text` stage would have to import transformers and torch.
TEMPLATE_BEFORE_IMAGE = "<|im_start|>User:<fake_token_around_image><global-img>"
TEMPLATE_AFTER_IMAGE = "<fake_token_around_image>{}"
TEMPLATE_AFTER_GUIDE = END_OF_TURN + "\nAssistant:"


class ChatTokenizer:
    """The caption vocabulary is `END_OF_TURN`, which serves as END, followed by all non-special tokens."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.require_smolvlm()
        self.tokenizer: Any
        if checkpoint.name == TINY_RANDOM:
            self.tokenizer = _create_tiny_tokenizer()
        else:
            self.tokenizer = Tokenizer.from_file(str(checkpoint.fetch_file(TOKENIZER_FILE)))
        special_ids = self.tokenizer.get_added_tokens_decoder().keys()
        regular_ids = set(self.tokenizer.get_vocab().values()) - special_ids
        self.checkpoint_token_ids = [self.tokenizer.token_to_id(END_OF_TURN), *sorted(regular_ids)]

    def list_tokens(self) -> list[str]:
        """Return all tokens except END. Each character of a token represents one byte."""
        return list(map(self.tokenizer.id_to_token, self.checkpoint_token_ids[1:]))

    def tokenize_captions(self, captions: list[str]) -> list[list[str]]:
        """Tokenize without matching special tokens, so that their text in a caption stays plain text."""
        split_words = self.tokenizer.pre_tokenizer.pre_tokenize_str
        tokenize_word = self.tokenizer.model.tokenize
        return [
            [token.value for word, _ in split_words(f" {caption}") for token in tokenize_word(word)]
            for caption in captions
        ]

    def encode_captions(self, captions: list[str]) -> list[list[int]]:
        """Return the ids of each caption's tokens in the caption vocabulary."""
        return [[self._id_by_token[token] for token in tokens] for tokens in self.tokenize_captions(captions)]

    @cached_property
    def _id_by_token(self) -> dict[str, int]:
        return {token: token_id for token_id, token in enumerate(self.list_tokens(), 1)}

    def encode_prompt(self, prompt: str) -> list[list[int]]:
        """Return the checkpoint's token ids before the image, after the image, and after the guide."""
        texts = [TEMPLATE_BEFORE_IMAGE, TEMPLATE_AFTER_IMAGE.format(prompt), TEMPLATE_AFTER_GUIDE]
        return [self.tokenizer.encode(text, add_special_tokens=False).ids for text in texts]


def _create_tiny_tokenizer() -> Tokenizer:
    """Return a tokenizer with one token per byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: token_id for token_id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<|im_start|>", "<fake_token_around_image>", "<global-img>", END_OF_TURN])
    return tokenizer
