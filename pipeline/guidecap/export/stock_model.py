"""A tuned checkpoint as transformers' own model."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from guidecap.export.source import ExportSource
from guidecap.pretrained import smolvlm
from guidecap.pretrained.auto_model import load_auto_model
from guidecap.pretrained.hub import CONFIG_FILE, TINY_RANDOM
from guidecap.pretrained.layers import LORA_SCALE
from guidecap.pretrained.loading import silence_transformers


def load_stock_model(source: ExportSource) -> Any:
    """Return the checkpoint's model in float32, without the adapters."""
    if source.checkpoint.name != TINY_RANDOM:
        return load_auto_model(source.checkpoint)
    model = smolvlm.load_model(source.checkpoint)
    # It has no image token, which its processor appends to the vocabulary.
    model.config.image_token_id = model.config.text_config.vocab_size
    model.resize_token_embeddings(model.config.image_token_id + 1, mean_resizing=False)
    return model


def save_model(model: Any, directory: Path) -> None:
    with silence_transformers():
        model.save_pretrained(directory)
    for weights_file in directory.glob("*.safetensors"):  # safetensors makes it readable by its owner only
        shutil.copymode(directory / CONFIG_FILE, weights_file)


def get_adapter_weights(source: ExportSource) -> dict[str, tuple[Tensor, Tensor]]:
    decoder: Any = source.model.members[0]
    return decoder.get_adapter_weights()


@torch.no_grad()
def load_merged_model(source: ExportSource) -> Any:
    """Return the model in float32, because bfloat16 would round away much of the adapters' update."""
    model = load_stock_model(source)
    for name, (down_projection, up_projection) in get_adapter_weights(source).items():
        model.get_submodule(name).weight.addmm_(up_projection, down_projection, alpha=LORA_SCALE)
    return model
