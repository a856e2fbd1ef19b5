"""LoRA adapters on the linear layers of any transformers model's language model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guidecap.pretrained.compact_linear import CompactLinear
from guidecap.pretrained.layers import LORA_SCALE, Adapter


def find_language_layers(model: Any) -> dict[str, nn.Linear]:
    """Return the language model's linear layers by name, except the output layer."""
    language_model = model.get_decoder()
    excluded_modules = {language_model.get_output_embeddings(), model.get_output_embeddings()}
    vision_config = getattr(model.config, "vision_config", None)
    for module in language_model.modules():  # GIT's decoder contains its vision encoder
        if vision_config and getattr(module, "config", None) is vision_config:
            excluded_modules.update(module.modules())
    layers = set(language_model.modules()) - excluded_modules
    return {
        name: module
        for name, module in model.named_modules()
        if module in layers and type(module) in (nn.Linear, CompactLinear)
    }


def release_language_model(model: Any) -> None:
    """Free the layers that encoding an image does not use."""
    if model.get_decoder() is not model:
        for name in find_language_layers(model):
            model.set_submodule(name, nn.Identity())


class HookedAdapter(Adapter):
    """Adds its update to a layer's output from a hook, so the model keeps its stock modules."""

    def __init__(self, layer_name: str, layer: nn.Linear, rank: int) -> None:
        super().__init__(layer.in_features, layer.out_features, rank)
        self.layer_name = layer_name
        self.unmerged_layers = [layer]  # in a list, so that it is not registered as a submodule
        self.hook_handle = layer.register_forward_hook(self._add_update)

    def _add_update(self, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        down_projection, up_projection = self.get_factors()
        return output + F.linear(LORA_SCALE * F.linear(inputs[0], down_projection), up_projection)

    def get_adapter_weights(self) -> dict[str, tuple[Tensor, Tensor]]:
        return {self.layer_name: self.get_factors()} if self.unmerged_layers else {}

    @torch.no_grad()
    def merge_adapters(self) -> None:
        """Add the update to the layer's weight, unless that has 16 bits, which would round it away."""
        if self.unmerged_layers and not isinstance(self.unmerged_layers[0], CompactLinear):
            down_projection, up_projection = self.get_factors()
            self.unmerged_layers.pop().weight.addmm_(up_projection, down_projection, alpha=LORA_SCALE)
            self.hook_handle.remove()
