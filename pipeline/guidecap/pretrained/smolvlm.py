"""SmolVLM (Marafioti et al., 2025): its configuration, its weights and its vision encoder."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as run_with_recompute

from guidecap.base.errors import Parameter, UserError
from guidecap.base.files import read_json
from guidecap.compute.device import fork_rng_state
from guidecap.pretrained.checkpoint_files import list_file_names, select_weight_files
from guidecap.pretrained.hub import CONFIG_FILE, TINY_RANDOM, Checkpoint
from guidecap.pretrained.layers import FusedLinear, LayerNorm
from guidecap.pretrained.llama import LlamaConfig
from guidecap.pretrained.loading import load_transformers_model
from guidecap.pretrained.memory import require_memory
from guidecap.pretrained.vision_transformer import EncoderConfig, PatchEmbedding, build_layers
from guidecap.pretrained.weights import WeightReader, open_weights

VISION_MODEL = "model.vision_model"
TEXT_MODEL = "model.text_model"
# Of the inputs of the tuned layers, for about 1.5 GB of activations. With more, the backward pass recomputes.
MAX_SAVED_ELEMENTS = 20_000_000


class SmolVlmConfig(BaseModel):
    vision_config: EncoderConfig
    text_config: LlamaConfig
    scale_factor: int = 2  # the connector concatenates this many patches along each side into one token
    tie_word_embeddings: bool = False

    def resolve_image_size(self, max_image_size: int | None) -> int:
        """Return the side of the tile, in pixels: the checkpoint's own, or `max_image_size` if it is less."""
        native_size = self.vision_config.image_size
        if max_image_size is None or max_image_size >= native_size:
            return native_size
        token_size = self.vision_config.patch_size * self.scale_factor
        if max_image_size % token_size:
            raise UserError(
                t"{Parameter('image_size')}={max_image_size} is not a multiple of {token_size}, "
                t"the side of one of this checkpoint's image tokens",
                location="params.yaml",
            )
        return max_image_size

    def estimate_parameter_count(self) -> int:
        """Count the embeddings and the layers, as if every attention head had keys and values of its own."""
        text = self.text_config
        vision = self.vision_config
        text_layer_size = text.hidden_size * (4 * text.hidden_size + 3 * text.intermediate_size)
        vision_layer_size = vision.hidden_size * (4 * vision.hidden_size + 2 * vision.intermediate_size)
        layers_size = text.num_hidden_layers * text_layer_size + vision.num_hidden_layers * vision_layer_size
        return 2 * text.vocab_size * text.hidden_size + layers_size

    def count_frozen_layers(self, tuned_layer_count: int) -> int:
        layer_count = self.vision_config.num_hidden_layers
        if tuned_layer_count > layer_count:
            raise UserError(
                t"{Parameter('encoder_layers')}={tuned_layer_count} exceeds the {layer_count} layers "
                t"of this checkpoint's vision encoder",
                location="params.yaml",
            )
        return layer_count - tuned_layer_count


@contextmanager
def open_checkpoint(checkpoint: Checkpoint) -> Iterator[tuple[SmolVlmConfig, WeightReader]]:
    checkpoint.require_smolvlm()
    if checkpoint.name == TINY_RANDOM:
        model = load_model(checkpoint)
        yield SmolVlmConfig(**model.config.to_dict()), WeightReader(model.state_dict())
        return
    location = f"{checkpoint.name}@{checkpoint.revision}"
    try:
        config = SmolVlmConfig(**read_json(checkpoint.fetch_file(CONFIG_FILE)))
    except ValidationError as error:
        details = error.errors()[0]
        key = ".".join(map(str, details["loc"]))
        raise UserError(
            f"`model: smolvlm` does not implement this {key}: {details['msg']}",
            location=location,
            hint="Use `model: huggingface`.",
        ) from None
    require_memory(location, torch.float32.itemsize * config.estimate_parameter_count())
    directory = checkpoint.download_weights()
    file_names = select_weight_files(list_file_names(directory))
    files = [directory / name for name in file_names if name.endswith(".safetensors")]
    with open_weights(location, files) as reader:
        yield config, reader


class EncoderHead(nn.Module):
    """The vision encoder's last `layer_count` layers, its final normalization, and the connector."""

    def __init__(self, reader: WeightReader, config: SmolVlmConfig, layer_count: int) -> None:
        super().__init__()
        vision_config = config.vision_config
        width = vision_config.hidden_size
        layer_indices = range(config.count_frozen_layers(layer_count), vision_config.num_hidden_layers)
        self.scale_factor = config.scale_factor
        self.layers = build_layers(reader, VISION_MODEL, vision_config, layer_indices)
        self.norm = LayerNorm(reader, f"{VISION_MODEL}.post_layernorm", width, vision_config.layer_norm_eps)
        output_widths = {"model.connector.modality_projection.proj": config.text_config.hidden_size}
        self.connector = FusedLinear(reader, width * config.scale_factor**2, output_widths)

    def forward(self, patches: Tensor) -> Tensor:
        """Convert the shape (batch_size, patches, encoder width) to (batch_size, tokens, decoder width)."""
        should_recompute = patches.numel() * len(self.layers) > MAX_SAVED_ELEMENTS and torch.is_grad_enabled()
        for layer in self.layers:
            if should_recompute:
                patches = run_with_recompute(layer, patches, use_reentrant=False)
            else:
                patches = layer(patches)
        side = math.isqrt(patches.shape[1]) // self.scale_factor
        blocks = self.norm(patches).reshape(len(patches), side, self.scale_factor, side, -1)
        return self.connector(blocks.transpose(2, 3).flatten(3).flatten(1, 2))


class VisionEncoder(nn.Module):
    """Encodes one square tile as the language model's image tokens, of shape (batch_size, tokens, width).

    With `encoder_layers`, it stops that many layers before the end, and returns one row per patch. The
    decoder then has the `EncoderHead`, and tunes it.
    """

    def __init__(
        self, checkpoint: Checkpoint, image_size: int | None = None, encoder_layers: int = 0
    ) -> None:
        super().__init__()
        with open_checkpoint(checkpoint) as (config, reader):
            vision_config = config.vision_config
            self.image_size = config.resolve_image_size(image_size)
            self.embedding = PatchEmbedding(
                reader, f"{VISION_MODEL}.embeddings", vision_config, self.image_size
            )
            layer_indices = range(config.count_frozen_layers(encoder_layers))
            self.layers = build_layers(reader, VISION_MODEL, vision_config, layer_indices)
            self.head = nn.Identity() if encoder_layers else EncoderHead(reader, config, layer_count=0)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(pixels)))


def load_model(checkpoint: Checkpoint) -> Any:
    """Return transformers' implementation of the model, frozen and in the checkpoint's dtype."""
    from transformers import AutoModelForImageTextToText

    checkpoint.require_smolvlm()
    if checkpoint.name == TINY_RANDOM:
        with fork_rng_state():
            model = _create_tiny_model()
    else:
        location = f"{checkpoint.name}@{checkpoint.revision}"
        model = load_transformers_model(AutoModelForImageTextToText, location, checkpoint.download_weights())
    return model.requires_grad_(False).eval()


def _create_tiny_model() -> Any:
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    shared_config: dict[str, Any] = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "initializer_range": 0.2,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = Idefics3Config(
        vision_config=shared_config | {"image_size": 32, "patch_size": 8},
        text_config=shared_config | {"model_type": "llama", "vocab_size": 260, "num_key_value_heads": 2},
        scale_factor=2,
    )
    torch.default_generator.manual_seed(0)
    return Idefics3ForConditionalGeneration(config)
