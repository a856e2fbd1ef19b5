"""Continue one image's prompt with several captions, through the `forward` of a transformers model.

Prompts are never padded to a batch: each architecture derives its own masks and positions from padding.
"""

import inspect
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from guidecap.pretrained.chat_processor import ModelInputs, splice_tokens

# The `token_type_ids` of a caption where they differ from the prompt's, which PaliGemma attends to both ways.
CAPTION_TOKEN_TYPES = {"paligemma": 1}


class SoftToken(NamedTuple):
    position: int  # in the prompt
    embedding: Tensor  # (width,)


class Prompt(NamedTuple):
    inputs: ModelInputs
    soft_token: SoftToken | None = None


# What the next call of the embedding layer inserts. Search shares one model among threads.
_pending_soft_token: ContextVar[SoftToken | None] = ContextVar("pending_soft_token", default=None)


def enable_soft_tokens(network: Any) -> None:
    """Replace an output of the embedding layer. With `inputs_embeds`, a model may compute other positions."""

    def insert_soft_token(_layer: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
        if soft_token := _pending_soft_token.get():
            _pending_soft_token.set(None)
            embeddings = embeddings.clone()
            embeddings[0, soft_token.position] = soft_token.embedding
        return embeddings

    network.get_input_embeddings().register_forward_hook(insert_soft_token)


def append_caption(model: Any, inputs: ModelInputs, token_ids: Tensor) -> ModelInputs:
    """Return `inputs` with a caption. The last `len(token_ids) + 1` logits predict it and the next token."""
    if model.config.is_encoder_decoder:
        config = model.generation_config
        start_ids = [config.decoder_start_token_id, config.forced_bos_token_id]
        start_tensor = token_ids.new_tensor([token_id for token_id in start_ids if token_id is not None])
        return inputs | {"decoder_input_ids": torch.cat([start_tensor, token_ids])[None]}
    prompt_length = inputs["input_ids"].shape[1]
    inputs = splice_tokens(inputs, prompt_length, prompt_length, token_ids)
    if token_type := CAPTION_TOKEN_TYPES.get(model.config.model_type):
        inputs["token_type_ids"][:, prompt_length:] = token_type
    return inputs


class Continuation:
    """Runs the whole sequence again for each token, which any architecture allows."""

    def __init__(self, network: Any, prompt: Prompt) -> None:
        self.network = network
        self.prompt = prompt
        self.token_ids = prompt.inputs["input_ids"][:, :0]  # (rows, tokens) after the prompt
        self.parameter_names = inspect.signature(network.forward).parameters

    def run_prompt(self) -> Tensor:
        """Return the logits of a caption's first token, with shape (1, 1, vocabulary size)."""
        return self._run_rows(1)

    def extend_rows(self, parents: Tensor, token_ids: Tensor) -> Tensor:
        """Append `token_ids[i]` to row `parents[i]`, in place. Return the logits after each token."""
        self.token_ids = torch.cat([self.token_ids[parents], token_ids], 1)
        return self._run_rows(token_ids.shape[1])

    def score_captions(self, token_ids: Tensor) -> Tensor:
        """Return the logits after the prompt and after each of `token_ids`, (rows, tokens + 1, words)."""
        self.token_ids = token_ids
        return self._run_rows(token_ids.shape[1] + 1)

    def _run_rows(self, logit_count: int) -> Tensor:
        row_inputs = (append_caption(self.network, self.prompt.inputs, row) for row in self.token_ids)
        outputs = [
            self._call_network(inputs | {"use_cache": False}, logit_count, self.prompt.soft_token)
            for inputs in row_inputs
        ]
        return torch.cat([output.logits[:, -logit_count:] for output in outputs])

    def _call_network(
        self, inputs: ModelInputs, logit_count: int, soft_token: SoftToken | None = None
    ) -> Any:
        if "logits_to_keep" in self.parameter_names:
            inputs = inputs | {"logits_to_keep": logit_count}
        with _pending_soft_token.set(soft_token):
            outputs = self.network(**inputs, return_dict=True)
            if _pending_soft_token.get():
                raise NotImplementedError("guide=embedding needs a model that calls its embedding layer")
        return outputs


class CachedContinuation(Continuation):
    """Runs the prompt once, and keeps its keys and values, with the inputs that `generate` would pass."""

    def run_prompt(self) -> Tensor:
        self.arguments = self.prompt.inputs | {"use_cache": True}
        self.token_ids = self.arguments.pop("input_ids")  # here, with the prompt
        if "position_ids" in self.parameter_names:  # otherwise Qwen-VL keeps one image's offset in the model
            self.arguments["position_ids"] = self.network._prepare_position_ids_for_generation(
                self.token_ids, dict(self.arguments)
            )
        inputs = self.network.prepare_inputs_for_generation(
            self.token_ids, is_first_iteration=True, **self.arguments
        )
        self.outputs = self._call_network(inputs, 1, self.prompt.soft_token)
        return self.outputs.logits[:, -1:]

    def extend_rows(self, parents: Tensor, token_ids: Tensor) -> Tensor:
        row_count, token_count = token_ids.shape
        self.token_ids = torch.cat([self.token_ids[parents], token_ids], 1)
        self.arguments = self.network._update_model_kwargs_for_generation(
            self.outputs, self.arguments, num_new_tokens=token_count
        )
        self.outputs.cache.reorder_cache(parents)
        arguments = {name: _expand_rows(name, value, row_count) for name, value in self.arguments.items()}
        inputs = self.network.prepare_inputs_for_generation(
            self.token_ids, next_sequence_length=token_count, **arguments
        )
        self.outputs = self._call_network(inputs, token_count)
        return self.outputs.logits[:, -token_count:]

    def score_captions(self, token_ids: Tensor) -> Tensor:
        first_logits = self.run_prompt().expand(len(token_ids), -1, -1)
        if not token_ids.shape[1]:
            return first_logits
        return torch.cat([first_logits, self.extend_rows(token_ids.new_zeros(len(token_ids)), token_ids)], 1)

    def is_differentiable(self) -> bool:
        """Return whether gradients reach the prompt through the cache. A recurrent state is overwritten."""
        from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

        cache = getattr(self.outputs.cache, "self_attention_cache", self.outputs.cache)
        return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)


def _expand_rows(name: str, value: Any, row_count: int) -> Any:
    """Repeat a batch of one. Multimodal `position_ids` have shape (axes, batch, tokens)."""
    if not isinstance(value, Tensor):
        return value
    batch_dimension = value.dim() - 2 if name == "position_ids" else 0
    shape = list(value.shape)
    if shape[batch_dimension] == 1:
        shape[batch_dimension] = row_count
    return value.expand(shape)
