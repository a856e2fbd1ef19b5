"""Load any checkpoint of transformers' `AutoModelForImageTextToText`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from guidecap.base.errors import OUT_OF_MEMORY_MESSAGE, UserError
from guidecap.compute.device import fork_rng_state
from guidecap.pretrained.compact_linear import CompactLinear
from guidecap.pretrained.hub import Checkpoint
from guidecap.pretrained.loading import load_transformers_model, silence_transformers
from guidecap.pretrained.memory import get_memory_limit, require_memory
from guidecap.pretrained.remote_code import is_code_trusted, require_trusted_code

MAX_FLOAT32_MEMORY_SHARE = 1 / 3  # `export` holds two copies of a model, and training its activations
MAX_QUOTED_ERROR_LENGTH = 300


@contextmanager
def translate_model_errors(checkpoint: Checkpoint, cause: str) -> Iterator[None]:
    """Report any exception in transformers or in a checkpoint's code as a `UserError` with `cause`."""
    try:
        yield
    except UserError, MemoryError:
        raise
    except Exception as error:
        if OUT_OF_MEMORY_MESSAGE.search(str(error)):
            raise
        hint = (
            "Install the missing package." if isinstance(error, ImportError) else "Choose another checkpoint."
        )
        raise UserError(f"{cause} ({_quote_error(error)})", location=checkpoint.name, hint=hint) from error


def load_auto_class(auto_class: Any, checkpoint: Checkpoint, description: str) -> Any:
    """Call `from_pretrained` of a class that needs no weights. `description` names it in an error."""
    directory = checkpoint.download_metadata()
    is_trusted = is_code_trusted(directory)
    with (
        translate_model_errors(checkpoint, f"transformers cannot load its {description}"),
        silence_transformers(),
    ):
        try:
            return auto_class.from_pretrained(directory, trust_remote_code=is_trusted)
        except ValueError:  # the type of transformers' own refusal to run code
            require_trusted_code(directory)
            raise


def load_auto_model(checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> Any:
    """Return the stock model, frozen. The memory that it needs is checked before the download."""
    skeleton = _build_skeleton(checkpoint)
    require_memory(checkpoint.name, skeleton.num_parameters() * dtype.itemsize)
    return _load_weights(checkpoint, dtype)


def load_frozen_model(checkpoint: Checkpoint, prefer_compact: bool = False) -> Any:
    """Return the model for computing in float32.

    A 16-bit checkpoint gets `CompactLinear` layers if it is large for this machine, or with
    `prefer_compact`. They are slower for few tokens, and compute the same values.
    """
    skeleton = _build_skeleton(checkpoint)
    float32_size = 4 * skeleton.num_parameters()
    stored_dtype = _load_config(checkpoint).dtype
    is_large = float32_size > MAX_FLOAT32_MEMORY_SHARE * get_memory_limit()
    if stored_dtype not in (torch.bfloat16, torch.float16) or not (is_large or prefer_compact):
        require_memory(checkpoint.name, float32_size)
        return _load_weights(checkpoint, torch.float32)

    saved_size = sum(2 * layer.weight.numel() for layer in _list_compactable_layers(skeleton))
    require_memory(checkpoint.name, float32_size - saved_size)
    model = _load_weights(checkpoint, stored_dtype)
    for layer in _list_compactable_layers(model):
        if layer.weight.dtype == stored_dtype:  # transformers keeps some layers in float32
            CompactLinear.convert_layer(layer)
    model.float()
    # transformers has rounded the buffers that are computed rather than stored, such as an embedding's scale.
    for name, buffer in skeleton.named_non_persistent_buffers():
        model.get_buffer(name).copy_(buffer)
    return model


def _list_compactable_layers(model: Any) -> list[nn.Linear]:
    """Return the linear layers but the output layer, whose weight may be the embedding's."""
    output_layer = model.get_output_embeddings()
    embedding_ids = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    return [
        module
        for module in model.modules()
        if type(module) is nn.Linear and module is not output_layer and id(module.weight) not in embedding_ids
    ]


def _load_config(checkpoint: Checkpoint) -> Any:
    from transformers import AutoConfig

    return load_auto_class(AutoConfig, checkpoint, "configuration")


def _build_skeleton(checkpoint: Checkpoint) -> Any:
    """Return the float32 model with its parameters on the meta device. This downloads no weights."""
    from accelerate import init_empty_weights
    from transformers import AutoModelForImageTextToText

    config = _load_config(checkpoint)
    if getattr(config, "quantization_config", None):
        raise UserError(
            "this checkpoint is quantized", location=checkpoint.name, hint="Choose its unquantized original."
        )
    is_trusted = is_code_trusted(checkpoint.download_metadata())
    cause = f"AutoModelForImageTextToText cannot build this {config.model_type} model"
    with translate_model_errors(checkpoint, cause), silence_transformers(), fork_rng_state():
        with init_empty_weights(include_buffers=False):
            skeleton = AutoModelForImageTextToText.from_config(
                config, dtype=torch.float32, trust_remote_code=is_trusted
            )
        skeleton.tie_weights()
    return skeleton


def _load_weights(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForImageTextToText

    directory = checkpoint.download_weights()
    location = f"{checkpoint.name}@{checkpoint.revision}"
    with translate_model_errors(checkpoint, "transformers cannot load its weights"):
        model = load_transformers_model(
            AutoModelForImageTextToText, location, directory, dtype, is_code_trusted(directory)
        )
    return model.requires_grad_(False).eval()


def _quote_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0].removesuffix(".")
    return f"{type(error).__name__}: {first_line[:MAX_QUOTED_ERROR_LENGTH]}"
