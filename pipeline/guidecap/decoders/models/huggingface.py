"""Any checkpoint of transformers' `AutoModelForImageTextToText`, tuned with LoRA through its own `forward`.

The `grid` stage stores each image's tokens where the architecture allows it, and otherwise its pixels.
"""

from typing import NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as run_with_recompute

from guidecap.base.errors import UserError
from guidecap.base.progress import log_message
from guidecap.decoders.inputs import Batch, ImageInputs, Sizes
from guidecap.decoders.interface import Setup
from guidecap.decoders.pretrained_decoder import PretrainedDecoder, TuningParams
from guidecap.decoders.prompts import VectorPrompt
from guidecap.pretrained.auto_model import load_frozen_model
from guidecap.pretrained.chat_processor import ChatProcessor
from guidecap.pretrained.continuations import (
    CachedContinuation,
    Continuation,
    Prompt,
    SoftToken,
    enable_soft_tokens,
)
from guidecap.pretrained.hub import Checkpoint
from guidecap.pretrained.prompt_template import PromptTemplate
from guidecap.pretrained.tuned_layers import HookedAdapter, find_language_layers
from guidecap.pretrained.verification import Verifier
from guidecap.pretrained.vision_cache import create_vision_cache

# Of the inputs and outputs of the adapted layers, for about 2 GB of activations. With more, the backward
# pass recomputes them image by image.
MAX_SAVED_ELEMENTS = 400_000_000


class HuggingFaceParams(TuningParams):
    prompt: str | None = Field(default=None, max_length=2000)  # type: ignore[assignment]
    image_size: int | None = Field(default=None, ge=16, le=2048)

    def get_encoder_options(self) -> dict[str, int]:
        return {"image_size": self.image_size} if self.image_size else {}


class SearchCache(NamedTuple):
    continuations: list[Continuation]  # one per image
    locations: list[tuple[int, int]]  # for each row, its image and its row in that image's continuation
    first_logits: Tensor | None  # (images, words), until the first step has returned them


class Model(PretrainedDecoder[SearchCache]):
    family = "huggingface"
    schema = HuggingFaceParams
    max_search_batch_size = 1  # images run one at a time, and each beam has its own keys and values
    checkpoint_token_ids: Tensor  # (sizes.words,)

    def __init__(self, params: HuggingFaceParams, sizes: Sizes, checkpoint: Checkpoint) -> None:
        super().__init__(params, sizes)
        self.chat_processor = ChatProcessor(checkpoint, params.image_size)
        self.model = load_frozen_model(checkpoint)
        self.vision_cache = create_vision_cache(self.model, self.chat_processor)
        if not (self.vision_cache.skips_encoder or params.backbone):
            raise UserError(
                "this architecture has no stored image tokens for `backbone: null` to average",
                location=checkpoint.name,
                hint="Set the decoder's `backbone`.",
            )
        # BLIP's `generate` replaces the tokenizer's first token by this one.
        start_token_id = getattr(self.model, "decoder_input_ids", None)
        self.template = PromptTemplate(self.chat_processor, params.prompt, start_token_id)
        self.verifier = Verifier(self.vision_cache, self.template)
        self.continuation_classes = self.verifier.select_continuations()

        tokenizer = self.chat_processor.tokenizer
        self.register_buffer(
            "checkpoint_token_ids", torch.tensor(tokenizer.checkpoint_token_ids), persistent=False
        )
        embedding_width = self.model.get_input_embeddings().embedding_dim
        self.configure_guide_prompt(tokenizer.encode_continuations, params.guide, sizes, embedding_width)
        enable_soft_tokens(self.model)
        layers = find_language_layers(self.model)
        if not layers:
            raise UserError("its language model has no `nn.Linear` layer to adapt", location=checkpoint.name)
        self.adapters = nn.ModuleDict(
            {
                name.replace(".", "/"): HookedAdapter(name, layer, params.rank)
                for name, layer in layers.items()
            }
        )
        self.elements_per_token = sum(layer.in_features + layer.out_features for layer in layers.values())

    def initialise(self, setup: Setup) -> None:
        super().initialise(setup)
        self.verifier.require_stock_logits(self.continuation_classes)
        if not self.vision_cache.skips_encoder:
            log_message("train: this architecture runs its vision encoder again in each step, which is slow.")
        if self.continuation_classes.search is not CachedContinuation:
            log_message("train: this architecture is searched without a key-value cache, which is slow.")

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.eval()  # the checkpoint's dropout stays off
        return self

    def start(self, images: ImageInputs) -> SearchCache:
        search_class = self.continuation_classes.search
        continuations = [
            search_class(self.vision_cache.network, prompt) for prompt in self._build_prompts(images)
        ]
        logits = torch.cat([continuation.run_prompt()[0] for continuation in continuations])
        locations = [(image_index, 0) for image_index in range(len(continuations))]
        return SearchCache(continuations, locations, logits[:, self.checkpoint_token_ids])

    def step(self, tokens: Tensor, parents: Tensor, cache: SearchCache) -> tuple[Tensor, SearchCache]:
        """`cache` is updated in place. The first `tokens` are END, which the prompt stands for."""
        locations = [cache.locations[parent] for parent in parents.tolist()]
        if cache.first_logits is not None:
            return cache.first_logits[parents], SearchCache(cache.continuations, locations, None)

        rows_by_image: dict[int, list[int]] = {}
        for row, (image_index, _) in enumerate(locations):
            rows_by_image.setdefault(image_index, []).append(row)
        token_ids = self.checkpoint_token_ids[tokens, None]
        logits = torch.empty(len(tokens), len(self.checkpoint_token_ids), device=tokens.device)
        for image_index, rows in rows_by_image.items():
            image_parents = parents.new_tensor([locations[row][1] for row in rows])
            image_logits = cache.continuations[image_index].extend_rows(image_parents, token_ids[rows])
            logits[rows] = image_logits[:, 0, self.checkpoint_token_ids].float()
            for image_row, row in enumerate(rows):
                locations[row] = (image_index, image_row)
        return logits, SearchCache(cache.continuations, locations, None)

    def forward(self, images: ImageInputs, batch: Batch) -> Tensor:
        prompts = self._build_prompts(images)
        token_ids = self.checkpoint_token_ids[batch.padded()[:, 1:]]
        lengths = batch.sentence.bincount().tolist()
        # The captions of a group share one pass over their image's prompt.
        shares_prompt = self.continuation_classes.training is CachedContinuation
        groups: dict[tuple[int, int], list[int]] = {}
        for caption_index, image_index in enumerate(batch.image.tolist()):
            groups.setdefault((image_index, 0 if shares_prompt else caption_index), []).append(caption_index)
        token_count = len(batch.tokens) + sum(
            prompts[index].inputs["input_ids"].shape[1] for index, _ in groups
        )
        is_large = token_count * self.elements_per_token > MAX_SAVED_ELEMENTS
        should_recompute = is_large and len(groups) > 1 and torch.is_grad_enabled()

        caption_logits = {}
        for (image_index, _), caption_indices in groups.items():
            group_lengths = [lengths[index] for index in caption_indices]
            arguments = (prompts[image_index], token_ids[caption_indices, : max(group_lengths) - 1])
            if should_recompute:
                logits = run_with_recompute(self._score_captions, *arguments, use_reentrant=False)
            else:
                logits = self._score_captions(*arguments)
            for caption_index, row_logits, length in zip(caption_indices, logits, group_lengths, strict=True):
                caption_logits[caption_index] = row_logits[:length]
        length_tensor = batch.step.new_tensor(lengths)
        starts = length_tensor.cumsum(0) - length_tensor
        logits = torch.cat([caption_logits[index] for index in range(len(lengths))])
        return logits[starts[batch.sentence] + batch.step]

    def _score_captions(self, prompt: Prompt, token_ids: Tensor) -> Tensor:
        """Return logits of shape (captions, tokens + 1, words). Trailing padding affects no earlier token."""
        continuation = self.continuation_classes.training(self.vision_cache.network, prompt)
        return continuation.score_captions(token_ids).index_select(2, self.checkpoint_token_ids)

    def _build_prompts(self, images: ImageInputs) -> list[Prompt]:
        assert images.grid is not None
        vectors = self.guide_prompt(images.guides) if isinstance(self.guide_prompt, VectorPrompt) else None
        prompts = []
        for image_index, token_ids in enumerate(self.select_prompt_ids(images)):
            soft_token = None
            if vectors is not None:  # it replaces the embedding of an arbitrary regular token
                soft_token = SoftToken(self.template.insertion_index + len(token_ids), vectors[image_index])
                token_ids = torch.cat([token_ids, token_ids.new_ones(1)])
            inputs = self.template.insert_tokens(self.checkpoint_token_ids[token_ids])
            prompts.append(
                Prompt(self.vision_cache.restore_inputs(inputs, images.grid[image_index]), soft_token)
            )
        return prompts
