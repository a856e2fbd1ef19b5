"""Set transformers' SmolVLM model and processor to the one tile that training saw."""

import copy
from typing import Any

import torch
from torch import Tensor

from guidecap.export.source import ExportSource
from guidecap.images.networks import SIGLIP_MEAN, SIGLIP_STD, Preprocessing
from guidecap.pretrained.smolvlm import open_checkpoint
from guidecap.pretrained.tokenizer import END_OF_TURN, ChatTokenizer
from guidecap.pretrained.vision_transformer import resize_positions

# SmolVLM's chat format. A captioner's bundled checkpoint may have no template file.
CHAT_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message['role'] | capitalize }}:"
    "{% if message['content'] is string %} {{ message['content'] }}{% else %}"
    "{% if message['content'][0]['type'] != 'image' %} {% endif %}"
    "{% for part in message['content'] %}{{ '<image>' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}{% endif %}<end_of_utterance>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def resolve_tile(source: ExportSource) -> tuple[Preprocessing, int]:
    """Return the tile's preprocessing, and its number of image tokens."""
    params: Any = source.model.architecture.params
    with open_checkpoint(source.checkpoint) as (config, _):
        side = config.resolve_image_size(params.image_size)
    token_count = (side // (config.vision_config.patch_size * config.scale_factor)) ** 2
    return Preprocessing((side, side), "lanczos", SIGLIP_MEAN, SIGLIP_STD), token_count


def compute_patch_positions(embeddings: Any, image_size: int) -> Tensor:
    """Return the position embeddings, (patches, width), that training added to a tile of `image_size`."""
    return resize_positions(embeddings.position_embedding.weight.data, image_size // embeddings.patch_size)


def compute_position_table(embeddings: Any, image_size: int) -> Tensor:
    """Return the table of `embeddings`, with training's vectors in the rows that a smaller tile reads."""
    table = embeddings.position_embedding.weight.data.clone()
    table[_find_position_rows(embeddings, image_size)] = compute_patch_positions(embeddings, image_size)
    return table


def set_tile_size(model: Any, image_size: int) -> None:
    """Give `model` training's positions, and make `image_size` its native size, which llama.cpp requires.

    The size stays if transformers' rounding would misread the smaller table, as at 20 patches a side.
    """
    embeddings = model.model.vision_model.embeddings
    config = copy.deepcopy(model.config.vision_config)
    config.image_size = image_size
    resized_embeddings = type(embeddings)(config)
    rows = _find_position_rows(resized_embeddings, image_size)
    if torch.equal(rows, torch.arange(len(rows))):
        resized_embeddings.patch_embedding = embeddings.patch_embedding
        resized_embeddings.position_embedding.weight.data = compute_patch_positions(embeddings, image_size)
        model.model.vision_model.embeddings = resized_embeddings
        model.config.vision_config.image_size = image_size
    else:
        embeddings.position_embedding.weight.data = compute_position_table(embeddings, image_size)


@torch.no_grad()
def _find_position_rows(embeddings: Any, image_size: int) -> Tensor:
    """Return the row of the position table that transformers selects for each patch of a tile."""
    side = image_size // embeddings.patch_size
    rows = []
    with embeddings.position_embedding.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0])):
        embeddings(torch.zeros(1, 3, image_size, image_size), torch.ones(1, side, side, dtype=torch.bool))
    return rows[0].flatten()


def build_tile_processor(tokenizer: ChatTokenizer, preprocessing: Preprocessing, token_count: int) -> Any:
    from transformers import Idefics3ImageProcessor, Idefics3Processor, TokenizersBackend

    side, _ = preprocessing.size
    image_processor = Idefics3ImageProcessor(
        do_resize=False,
        do_image_splitting=False,
        max_image_size={"longest_edge": side},
        size={"longest_edge": side},  # only llama.cpp reads it
        image_mean=list(preprocessing.mean),
        image_std=list(preprocessing.std),
    )
    backend = TokenizersBackend(
        tokenizer_object=copy.deepcopy(tokenizer.tokenizer),
        bos_token="<|im_start|>",
        eos_token=END_OF_TURN,
        pad_token=END_OF_TURN,
        chat_template=CHAT_TEMPLATE,
    )
    return Idefics3Processor(image_processor, backend, token_count, CHAT_TEMPLATE)
