"""Attention for captions that share an image, whose tokens are a common prefix or a cross-attention input.

An image has far more tokens than a caption, so its captions in training, and its beams in search, all attend
to one copy of them. The layers process the tokens of a batch as one flat sequence without padding. Only
attention groups them by image, into slots, where a mask restricts each token to the prefix and its caption.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

# Special values of a caption index.
PREFIX_INDEX = -1
PADDING_INDEX = -2
PRUNE_INTERVAL_STEPS = 2

# The keys and values of each layer index, both with shape (images, slots, heads, head width).
type LayerCaches = dict[int, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class KeyValueCache:
    """The keys and values of earlier tokens. Reordering beams permutes only `attention_mask`."""

    layer_caches: LayerCaches
    image_indices: Tensor  # (rows,)
    attention_mask: Tensor  # (rows, slots) the slots of its image that each row attends to
    sequence_length: int  # of every row, including the prefix

    @property
    def image_count(self) -> int:
        keys, _ = self.layer_caches[0]
        return len(keys)

    def select_rows(self, row_indices: Tensor) -> KeyValueCache:
        cache = KeyValueCache(
            self.layer_caches,
            self.image_indices[row_indices],
            self.attention_mask[row_indices],
            self.sequence_length,
        )
        return cache._prune_slots() if self.sequence_length % PRUNE_INTERVAL_STEPS == 0 else cache

    def _prune_slots(self) -> KeyValueCache:
        """Return a cache without the slots of discarded beams. Active beams share most of their slots."""
        device = self.attention_mask.device
        slot_count = self.attention_mask.shape[1]
        reference_counts = torch.zeros(self.image_count, slot_count, device=device)
        is_used = reference_counts.index_add_(0, self.image_indices, self.attention_mask.float()) > 0
        max_used_count = int(is_used.sum(1).max())
        retained_slots = is_used.byte().argsort(dim=1, descending=True, stable=True)[:, :max_used_count]
        image_offsets = slot_count * torch.arange(self.image_count, device=device)
        flat_indices = (retained_slots + image_offsets[:, None]).flatten()

        def select_slots(tensor: Tensor) -> Tensor:
            return tensor.flatten(0, 1).index_select(0, flat_indices).unflatten(0, retained_slots.shape)

        layers = {
            layer_index: (select_slots(keys), select_slots(values))
            for layer_index, (keys, values) in self.layer_caches.items()
        }
        attention_mask = self.attention_mask.gather(1, retained_slots[self.image_indices])
        return KeyValueCache(layers, self.image_indices, attention_mask, self.sequence_length)


class AttentionLayout:
    """The slots and the attention mask of one forward pass, and the keys and values that it produces.

    `image_indices`, `caption_indices` and `positions` have shape (tokens,). If there is a `kv_cache`, token i
    continues its row i.
    """

    def __init__(
        self,
        image_count: int,
        image_indices: Tensor,
        caption_indices: Tensor,
        positions: Tensor,
        *,
        kv_cache: KeyValueCache | None = None,
    ) -> None:
        self.image_indices = image_indices
        self.positions = positions
        self.kv_cache = kv_cache
        cumulative_counts = F.one_hot(image_indices, image_count).cumsum(0)
        slot_indices = cumulative_counts.gather(1, image_indices[:, None])[:, 0] - 1
        slot_count = int(slot_indices.max()) + 1
        self.slot_shape = (image_count, slot_count)
        self.flat_slot_indices = image_indices * slot_count + slot_indices

        slot_caption_indices = self.group_by_image(caption_indices, PADDING_INDEX)
        slot_positions = self.group_by_image(positions, 0)
        is_same_caption = slot_caption_indices[:, None] == slot_caption_indices[:, :, None]
        is_prefix = slot_caption_indices[:, None] == PREFIX_INDEX
        is_causal = slot_positions[:, None] <= slot_positions[:, :, None]
        self.attention_mask = (is_same_caption | is_prefix) & is_causal  # (images, queries, keys)
        if kv_cache:
            cached_mask = self.group_by_image(kv_cache.attention_mask, False)
            self.attention_mask = torch.cat([cached_mask, self.attention_mask], 2)
        self.layer_caches: LayerCaches = {}

    def group_by_image(self, tensor: Tensor, fill_value: float) -> Tensor:
        """Convert the shape (tokens, ...) to (images, slots, ...), with `fill_value` in the unused slots."""
        grouped = tensor.new_full((math.prod(self.slot_shape), *tensor.shape[1:]), fill_value)
        return grouped.index_copy_(0, self.flat_slot_indices, tensor).unflatten(0, self.slot_shape)

    def flatten_slots(self, tensor: Tensor) -> Tensor:
        """Convert the shape (images, slots, ...) to (tokens, ...). This inverts `group_by_image`."""
        return tensor.flatten(0, 1).index_select(0, self.flat_slot_indices)

    def compute_self_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """Attend to the cached and the new tokens. Inputs and result are (tokens, heads, head width)."""
        queries = self.group_by_image(query.to(value.dtype), 0)
        keys = self.group_by_image(key.to(value.dtype), 0)
        values = self.group_by_image(value, 0)
        if self.kv_cache:
            cached_keys, cached_values = self.kv_cache.layer_caches[layer_index]
            keys = torch.cat([cached_keys, keys], 1)
            values = torch.cat([cached_values, values], 1)
        self.layer_caches[layer_index] = (keys, values)
        output = F.scaled_dot_product_attention(
            queries.transpose(1, 2),
            keys.transpose(1, 2),
            values.transpose(1, 2),
            self.attention_mask[:, None],
            scale=scale,
            enable_gqa=True,
        )
        return self.flatten_slots(output.transpose(1, 2))

    def compute_cross_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Attend to `keys` and `values`, both with shape (images, heads, grid tokens, head width).

        Return the output, (tokens, heads, head width), and the weights, (images, heads, slots, grid tokens).
        """
        queries = self.group_by_image(query * scale, 0).transpose(1, 2)
        weights = (queries @ keys.mT).softmax(3)
        return self.flatten_slots((weights @ values).transpose(1, 2)), weights

    def build_cache(self, sequence_length: int) -> KeyValueCache:
        """Return the cache after this forward pass, with one row for each of its tokens."""
        attention_mask = self.flatten_slots(self.attention_mask)
        return KeyValueCache(self.layer_caches, self.image_indices, attention_mask, sequence_length)


def build_step_layout(kv_cache: KeyValueCache) -> AttentionLayout:
    """Return the layout of a decoding step that appends one token to each row of `kv_cache`."""
    row_indices = torch.arange(len(kv_cache.image_indices), device=kv_cache.image_indices.device)
    positions = torch.full_like(row_indices, kv_cache.sequence_length)
    return AttentionLayout(
        kv_cache.image_count, kv_cache.image_indices, row_indices, positions, kv_cache=kv_cache
    )
