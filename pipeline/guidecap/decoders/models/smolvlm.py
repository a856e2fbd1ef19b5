"""SmolVLM's language model, fine-tuned with LoRA (Hu et al., 2021) to answer a prompt with a caption.

The `grid` stage runs the frozen part of the vision encoder. Only the adapters are trained.
"""

import torch
from pydantic import Field
from torch import Tensor, nn

from guidecap.compute.kernels import linear
from guidecap.decoders.inputs import Batch, ImageInputs, Sizes
from guidecap.decoders.prefix_attention import PREFIX_INDEX, AttentionLayout, KeyValueCache, build_step_layout
from guidecap.decoders.pretrained_decoder import PretrainedDecoder, TuningParams
from guidecap.decoders.prompts import Prompts, concatenate_prompts
from guidecap.pretrained.hub import Checkpoint
from guidecap.pretrained.layers import FusedLinear
from guidecap.pretrained.llama import Llama
from guidecap.pretrained.smolvlm import TEXT_MODEL, EncoderHead, open_checkpoint
from guidecap.pretrained.tokenizer import ChatTokenizer


class SmolVlmParams(TuningParams):
    image_size: int | None = Field(default=None, ge=16)  # None, or more than it, is the checkpoint's own
    encoder_layers: int = Field(default=0, ge=0)

    def get_encoder_options(self) -> dict[str, int]:
        return self.model_dump(include={"image_size", "encoder_layers"}, exclude_defaults=True)


class Model(PretrainedDecoder[KeyValueCache]):
    family = "smolvlm"
    schema = SmolVlmParams
    output_weight: Tensor
    max_search_batch_size = 8

    def __init__(self, params: SmolVlmParams, sizes: Sizes, checkpoint: Checkpoint) -> None:
        super().__init__(params, sizes)
        tokenizer = ChatTokenizer(checkpoint)
        with open_checkpoint(checkpoint) as (config, reader):
            shape = (config.text_config.vocab_size, config.text_config.hidden_size)
            embedding_weight = reader.read_tensor(f"{TEXT_MODEL}.embed_tokens.weight", *shape)
            is_tied = config.tie_word_embeddings
            output_weight = embedding_weight if is_tied else reader.read_tensor("lm_head.weight", *shape)
            self.language_model = Llama(reader, TEXT_MODEL, config.text_config)
            layer_count = params.encoder_layers
            self.encoder_head = EncoderHead(reader, config, layer_count) if layer_count else nn.Identity()
        self.configure_prompt(tokenizer, embedding_weight, params.prompt, params.guide, sizes)
        self.register_buffer("output_weight", output_weight[tokenizer.checkpoint_token_ids], persistent=False)
        self.float()
        for linear_layer in [module for module in self.modules() if isinstance(module, FusedLinear)]:
            for name, adapter in linear_layer.add_adapters(params.rank).items():
                _register_nested_module(self, name.removeprefix(f"{TEXT_MODEL}."), adapter)

    def start(self, images: ImageInputs) -> KeyValueCache:
        prompts = self._build_prompts(images)
        caption_indices = torch.full_like(prompts.positions, PREFIX_INDEX)
        layout = AttentionLayout(
            len(images.features), prompts.image_indices, caption_indices, prompts.positions
        )
        self.language_model(prompts.embeddings, layout)
        return layout.build_cache(prompts.max_length).select_rows(prompts.end_indices)

    def step(self, tokens: Tensor, parents: Tensor, cache: KeyValueCache) -> tuple[Tensor, KeyValueCache]:
        layout = build_step_layout(cache.select_rows(parents))
        hidden_states = self.language_model(self.embedding_weight[tokens], layout)
        return self._compute_logits(hidden_states), layout.build_cache(cache.sequence_length + 1)

    def forward(self, images: ImageInputs, batch: Batch) -> Tensor:
        prompts = self._build_prompts(images)
        layout = AttentionLayout(
            image_count=len(images.features),
            image_indices=torch.cat([prompts.image_indices, batch.image[batch.sentence]]),
            caption_indices=torch.cat([torch.full_like(prompts.positions, PREFIX_INDEX), batch.sentence]),
            positions=torch.cat([prompts.positions, batch.step + prompts.max_length]),
        )
        embeddings = torch.cat([prompts.embeddings, self.embedding_weight[batch.tokens]])
        hidden_states = self.language_model(embeddings, layout)
        return self._compute_logits(hidden_states[len(prompts.embeddings) :])

    def _build_prompts(self, images: ImageInputs) -> Prompts:
        return concatenate_prompts(self.embed_prompts(images, self.encoder_head(images.grid)))

    def _compute_logits(self, hidden_states: Tensor) -> Tensor:
        return linear(self.language_model.output_norm(hidden_states), self.output_weight)


def _register_nested_module(root: nn.Module, dotted_name: str, module: nn.Module) -> None:
    """Register `module` as `dotted_name`, creating empty parents, which determines its `state_dict` keys."""
    *parent_names, name = dotted_name.split(".")
    parent = root
    for parent_name in parent_names:
        if not hasattr(parent, parent_name):
            parent.add_module(parent_name, nn.Module())
        parent = parent.get_submodule(parent_name)
    parent.add_module(name, module)
