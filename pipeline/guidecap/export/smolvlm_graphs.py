"""SmolVLM as an encoder graph and a step graph, traced from transformers' model with merged adapters.

The state is (prompt ids, soft tokens, key-value cache). The first step consumes the prompt ids, so only the
step graph contains the language model. An id past the embedding table is the index of a soft token: an image
token, or the vector of an embedding guide.
"""

from typing import Any

import torch
from torch import Tensor

from guidecap.decoders.prompts import MAX_PROMPT_TERMS, TERMS_LABEL, TermPrompt, VectorPrompt
from guidecap.decoders.recurrent import State
from guidecap.export.decoder_graphs import CACHE_AXES, Graphs, StackedCache
from guidecap.export.image_graphs import ImageInputsGraph, PixelNormalization
from guidecap.export.onnx_files import create_example_image
from guidecap.export.smolvlm_tile import compute_patch_positions, resolve_tile
from guidecap.export.source import ExportSource
from guidecap.export.stock_model import load_merged_model
from guidecap.pretrained.layers import FrozenModule
from guidecap.pretrained.tokenizer import ChatTokenizer
from guidecap.text.corpus import END


class EncoderGraph(FrozenModule):
    positions: Tensor
    checkpoint_token_ids: Tensor
    ids_to_instruction: Tensor
    label_ids: Tensor
    ids_after_guide: Tensor

    def __init__(self, source: ExportSource, model: Any, tokenizer: ChatTokenizer) -> None:
        super().__init__()
        decoder: Any = source.model.members[0]
        params: Any = source.model.architecture.params
        preprocessing, image_token_count = resolve_tile(source)
        self.normalization = PixelNormalization(preprocessing)
        self.vision_model = model.model.vision_model
        self.connector = model.model.connector
        self.guide_prompt = decoder.guide_prompt
        self.images = {"image": preprocessing}
        if self.guide_prompt:
            self.guide_graph = ImageInputsGraph(source)
            self.images["guide_image"] = self.guide_graph.preprocessing
        text_config = model.config.text_config
        self.cache_shape = (
            text_config.num_hidden_layers,
            2,
            text_config.num_key_value_heads,
            0,
            text_config.head_dim,
        )
        first_soft_id = model.get_input_embeddings().num_embeddings
        self.guide_token_id = first_soft_id + image_token_count
        ids_before_image, ids_after_image, ids_after_guide = tokenizer.encode_prompt(params.prompt)
        image_ids = range(first_soft_id, self.guide_token_id)
        self.register_frozen(
            positions=compute_patch_positions(self.vision_model.embeddings, preprocessing.size[0]),
            checkpoint_token_ids=torch.tensor(tokenizer.checkpoint_token_ids),
            ids_to_instruction=torch.tensor([*ids_before_image, *image_ids, *ids_after_image]),
            label_ids=torch.tensor(tokenizer.encode_captions([TERMS_LABEL])[0]),
            ids_after_guide=torch.tensor(ids_after_guide[:-1]),
        )

    def forward(self, *inputs: Tensor) -> State:
        """`inputs` has a tensor for each of `images`, followed by any context's ids."""
        soft_tokens = self._encode_tile(inputs[0])
        prompt_ids = [self.ids_to_instruction, *inputs[len(self.images) :]]
        if isinstance(self.guide_prompt, TermPrompt):
            term_ids = _select_term_ids(self.guide_graph(inputs[1]).guides[0], self.guide_prompt.token_ids)
            prompt_ids.append(self.checkpoint_token_ids[torch.cat([self.label_ids, term_ids])])
        elif isinstance(self.guide_prompt, VectorPrompt):
            guide_token = self.guide_prompt.projection(self.guide_graph(inputs[1]).guides)
            soft_tokens = torch.cat([soft_tokens, guide_token])
            prompt_ids.append(torch.tensor([self.guide_token_id]))
        return torch.cat([*prompt_ids, self.ids_after_guide]), soft_tokens, torch.zeros(self.cache_shape)

    def _encode_tile(self, image: Tensor) -> Tensor:
        feature_map = self.vision_model.embeddings.patch_embedding(self.normalization(image))
        hidden_states = feature_map.flatten(2).mT + self.positions
        for layer in self.vision_model.encoder.layers:
            hidden_states = layer(hidden_states, None)
        return self.connector(self.vision_model.post_layernorm(hidden_states))[0]


def _select_term_ids(guide: Tensor, token_ids_by_term: Tensor) -> Tensor:
    """Select as `TermPrompt` does. ONNX's TopK breaks ties by index, like a stable sort."""
    values, columns = guide.topk(min(MAX_PROMPT_TERMS, len(guide)))
    token_ids = token_ids_by_term[columns]
    return token_ids.flatten()[((values[:, None] > 0) & (token_ids != END)).flatten()]


class StepGraph(FrozenModule):
    input_ids: Tensor  # the checkpoint's id of each input token
    output_weight: Tensor

    def __init__(self, model: Any, tokenizer: ChatTokenizer) -> None:
        super().__init__()
        self.text_model = model.model.text_model
        start_id = tokenizer.encode_prompt("")[-1][-1]  # END, as an input, is the prompt's last token
        self.register_frozen(
            input_ids=torch.tensor([start_id, *tokenizer.checkpoint_token_ids[1:]]),
            output_weight=model.lm_head.weight[tokenizer.checkpoint_token_ids],
        )

    def forward(
        self, token_id: Tensor, prompt_ids: Tensor, soft_tokens: Tensor, cache_tensor: Tensor
    ) -> State:
        token_ids = torch.cat([prompt_ids, self.input_ids[token_id]])
        table = self.text_model.embed_tokens
        soft_indices = token_ids - table.num_embeddings
        hidden_states = torch.where(
            soft_indices[:, None] < 0,
            table(token_ids.clamp_max(table.num_embeddings - 1)),
            soft_tokens[soft_indices.clamp_min(0)],
        )[None]
        cache_length = cache_tensor.shape[3]
        positions = torch.arange(token_ids.shape[0]) + cache_length
        is_future = torch.arange(cache_length + token_ids.shape[0]) > positions[:, None]
        cache = StackedCache(cache_tensor)
        layer_arguments = {
            "attention_mask": torch.where(is_future, -torch.inf, 0.0)[None, None],
            "position_embeddings": self.text_model.rotary_emb(hidden_states, positions[None]),
            "cache": cache,
        }
        for layer in self.text_model.layers:
            hidden_states = layer(hidden_states, **layer_arguments)
        logits = self.text_model.norm(hidden_states[:, -1]) @ self.output_weight.T
        return logits[0], prompt_ids[:0], soft_tokens.clone(), torch.stack(cache.updated_layers)


@torch.no_grad()
def build_smolvlm_graphs(source: ExportSource) -> Graphs:
    tokenizer = ChatTokenizer(source.checkpoint)
    model = load_merged_model(source)
    model.set_attn_implementation("eager")
    encoder = EncoderGraph(source, model, tokenizer).eval()
    decoder = StepGraph(model, tokenizer)
    prompt_ids, soft_tokens, cache = encoder(*map(create_example_image, encoder.images.values()))
    *_, cache = decoder(torch.tensor([END]), prompt_ids[:2], soft_tokens, cache)
    state_axes = [{0: "prompt_length"}, {}, CACHE_AXES]
    return Graphs(encoder, decoder, encoder.images, (prompt_ids, soft_tokens, cache), state_axes)
