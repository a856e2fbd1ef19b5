"""The prompt of a pretrained decoder: the image's tokens, the instruction, the context and the guide.

Its text is tokenized in parts that start at a space, so the tokens equal those of one plain text:
`Write a short caption. brand: Puma. Likely words: Men Sandals`.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from guidecap.decoders.inputs import ImageInputs, Sizes
from guidecap.decoders.interface import Decoder, Setup
from guidecap.text.corpus import END

TERMS_LABEL = "Likely words:"
MAX_PROMPT_TERMS = 12
MAX_TERM_TOKENS = 64  # outside Latin script, a letter can take three tokens. A longer term is truncated.


class PromptTokenizer(Protocol):
    checkpoint_token_ids: list[int]  # the checkpoint's id of each token of the caption vocabulary

    def encode_captions(self, captions: list[str]) -> list[list[int]]:
        """Return the caption vocabulary's ids for a space followed by each text, without special tokens."""

    def encode_prompt(self, prompt: str) -> list[list[int]]:
        """Return the checkpoint's ids before the image, from there to the end of `prompt`, and after it."""


class Prompts(NamedTuple):
    """The concatenated prompts of all images. Each tensor but `end_indices` has one row per token."""

    embeddings: Tensor
    image_indices: Tensor
    positions: Tensor
    end_indices: Tensor  # (images,) the row of each prompt's last token
    max_length: int  # the position of each caption's first token


def concatenate_prompts(prompt_embeddings: list[Tensor]) -> Prompts:
    """Align the prompts at their ends. Rotary embeddings are relative, so the offset changes no logit."""
    embeddings = torch.cat(prompt_embeddings)
    lengths = list(map(len, prompt_embeddings))
    length_tensor = torch.tensor(lengths, device=embeddings.device)
    image_indices = torch.repeat_interleave(length_tensor, output_size=len(embeddings))
    end_offsets = length_tensor.cumsum(0)
    token_indices = torch.arange(len(embeddings), device=embeddings.device)
    positions = token_indices - end_offsets[image_indices] + max(lengths)
    return Prompts(embeddings, image_indices, positions, end_offsets - 1, max(lengths))


class TermPrompt(nn.Module):
    """Writes a guide whose columns are terms as text: the terms with a positive value, highest first."""

    token_ids: Tensor  # (term_count, MAX_TERM_TOKENS), padded with END

    def __init__(self, term_count: int) -> None:
        super().__init__()
        self.register_buffer("token_ids", torch.full((term_count, MAX_TERM_TOKENS), END))

    def set_terms(self, token_ids_by_term: list[list[int]]) -> None:
        for row, token_ids in zip(self.token_ids, token_ids_by_term, strict=True):
            row[: len(token_ids)] = torch.tensor(token_ids[:MAX_TERM_TOKENS])

    def forward(self, guides: Tensor) -> Tensor:
        """Return each image's token ids, (images, tokens), with END wherever there is no token."""
        values, columns = guides.sort(dim=1, descending=True, stable=True)
        token_ids = self.token_ids[columns[:, :MAX_PROMPT_TERMS]]
        return token_ids.where(values[:, :MAX_PROMPT_TERMS, None] > 0, END).flatten(1)


class VectorPrompt(nn.Module):
    """Projects a dense guide to one token."""

    def __init__(self, guide_width: int, embedding_width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(guide_width, embedding_width)

    def forward(self, guides: Tensor) -> Tensor:
        """Return float32 embeddings, (images, embedding_width), also under autocast."""
        return self.projection(guides).float()


class PromptedDecoder[Cache](Decoder[Cache]):
    """A pretrained decoder that continues a chat prompt.

    Its `__init__` calls `configure_prompt`, or only `configure_guide_prompt` if it embeds the tokens itself.
    """

    guide_prompt: TermPrompt | VectorPrompt | None
    label_ids: Tensor  # of `TERMS_LABEL` in the caption vocabulary; empty unless the guide has terms
    embedding_weight: Tensor  # (sizes.words, width) the input embeddings of the caption vocabulary
    prompt_before_image: Tensor
    prompt_after_image: Tensor
    prompt_after_guide: Tensor

    def configure_guide_prompt(
        self, encode_texts: Callable[[list[str]], list[list[int]]], guide: str, sizes: Sizes, width: int
    ) -> None:
        """`encode_texts` works like `PromptTokenizer.encode_captions`. `width` is that of an embedding."""
        self.encode_texts = encode_texts
        label_ids: list[int] = []
        if guide == "none":
            self.guide_prompt = None
        elif guide == "embedding":
            self.guide_prompt = VectorPrompt(sizes.guide, width)
        else:
            self.guide_prompt = TermPrompt(sizes.guide)
            (label_ids,) = encode_texts([TERMS_LABEL])
        self.register_buffer("label_ids", torch.tensor(label_ids, dtype=torch.long), persistent=False)

    def configure_prompt(
        self, tokenizer: PromptTokenizer, embedding_weight: Tensor, instruction: str, guide: str, sizes: Sizes
    ) -> None:
        """`embedding_weight` has a row for each of the checkpoint's token ids. `guide` names a kind."""
        self.configure_guide_prompt(tokenizer.encode_captions, guide, sizes, embedding_weight.shape[1])
        ids_before_image, ids_after_image, (*ids_after_guide, start_id) = tokenizer.encode_prompt(instruction)
        ids_by_buffer = {
            # As an input, END starts the caption, so it gets the embedding of the prompt's last token.
            "embedding_weight": [start_id, *tokenizer.checkpoint_token_ids[1:]],
            "prompt_before_image": ids_before_image,
            "prompt_after_image": ids_after_image,
            "prompt_after_guide": ids_after_guide,
        }
        for name, token_ids in ids_by_buffer.items():
            self.register_buffer(name, embedding_weight.detach()[token_ids].float(), persistent=False)

    def initialise(self, setup: Setup) -> None:
        if isinstance(self.guide_prompt, TermPrompt):
            self.guide_prompt.set_terms(self.encode_texts(setup.corpus.images.guide_terms))

    def select_prompt_ids(self, images: ImageInputs) -> list[Tensor]:
        """Return the caption vocabulary's ids that follow the instruction: each image's context and terms."""
        parts = [self.label_ids.expand(len(images.features), -1)]
        if images.context is not None:
            parts.insert(0, images.context.long())
        if isinstance(self.guide_prompt, TermPrompt):
            parts.append(self.guide_prompt(images.guides))
        token_ids = torch.cat(parts, 1)
        is_token = token_ids != END
        return list(token_ids[is_token].split(is_token.sum(1).tolist()))

    def embed_prompts(self, images: ImageInputs, image_tokens: Tensor) -> list[Tensor]:
        """Return each image's prompt, (tokens, width), without its last token, which END stands for.

        `image_tokens` has shape (images, tokens, width).
        """
        vectors = self.embedding_weight[:0].expand(len(image_tokens), -1, -1)
        if isinstance(self.guide_prompt, VectorPrompt):
            vectors = self.guide_prompt(images.guides)[:, None]
        return [
            torch.cat(
                [
                    self.prompt_before_image,
                    image,
                    self.prompt_after_image,
                    self.embedding_weight[token_ids],
                    vector,
                    self.prompt_after_guide,
                ]
            )
            for image, token_ids, vector in zip(
                image_tokens, self.select_prompt_ids(images), vectors, strict=True
            )
        ]
