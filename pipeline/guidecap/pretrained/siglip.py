"""The vision and text encoders of SigLIP (Zhai et al., 2023) and SigLIP 2 (Tschannen et al., 2025)."""

from pathlib import Path

from torch import Tensor
from torch.nn import functional as F

from guidecap.compute.kernels import linear
from guidecap.pretrained.layers import FrozenModule, FusedLinear, LayerNorm
from guidecap.pretrained.vision_transformer import (
    EncoderConfig,
    FeedForward,
    PatchEmbedding,
    build_layers,
    compute_attention,
)
from guidecap.pretrained.weights import WeightReader, open_weights

# Both encoders of both supported checkpoints have this size.
CONFIG = EncoderConfig(hidden_size=768, num_attention_heads=12, patch_size=16)
WIDTH = CONFIG.hidden_size
LAYER_INDICES = range(CONFIG.num_hidden_layers)
SEQUENCE_LENGTH = 64  # SigLIP was trained on lowercase texts padded to this length, with no attention mask


class AttentionPooling(FrozenModule):
    query_token: Tensor
    weight: Tensor  # of the query, key and value projections
    bias: Tensor

    def __init__(self, reader: WeightReader, name: str) -> None:
        super().__init__()
        self.register_frozen(
            query_token=reader.read_tensor(f"{name}.probe", 1, 1, WIDTH),
            weight=reader.read_tensor(f"{name}.attention.in_proj_weight", 3 * WIDTH, WIDTH),
            bias=reader.read_tensor(f"{name}.attention.in_proj_bias", 3 * WIDTH),
        )
        self.output = FusedLinear(reader, WIDTH, {f"{name}.attention.out_proj": WIDTH}, has_bias=True)
        self.norm = LayerNorm(reader, f"{name}.layernorm", WIDTH, CONFIG.layer_norm_eps)
        self.feed_forward = FeedForward(reader, f"{name}.mlp", CONFIG)

    def forward(self, tokens: Tensor) -> Tensor:
        query = F.linear(self.query_token, self.weight[:WIDTH], self.bias[:WIDTH]).repeat(len(tokens), 1, 1)
        key, value = linear(tokens, self.weight[WIDTH:], self.bias[WIDTH:]).chunk(2, 2)
        pooled = self.output(compute_attention(query, key, value, CONFIG.num_attention_heads)[:, 0])
        return pooled + self.feed_forward(self.norm(pooled))


class VisionEncoder(FrozenModule):
    def __init__(self, file: Path) -> None:
        super().__init__()
        with open_weights(str(file), [file]) as reader:
            self.embedding = PatchEmbedding(reader, "vision_model.embeddings", CONFIG, CONFIG.image_size)
            self.layers = build_layers(reader, "vision_model", CONFIG, LAYER_INDICES)
            self.norm = LayerNorm(reader, "vision_model.post_layernorm", WIDTH, CONFIG.layer_norm_eps)
            self.pooling = AttentionPooling(reader, "vision_model.head")

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings, (batch_size, WIDTH), and the tokens, (batch_size, patches, WIDTH)."""
        tokens = self.norm(self.layers(self.embedding(pixels)))
        return self.pooling(tokens), tokens


class TextEncoder(FrozenModule):
    width = WIDTH
    token_table: Tensor
    positions: Tensor

    def __init__(self, file: Path, vocabulary_size: int) -> None:
        super().__init__()
        name = "text_model.embeddings"
        with open_weights(str(file), [file]) as reader:
            self.register_frozen(
                token_table=reader.read_tensor(f"{name}.token_embedding.weight", vocabulary_size, WIDTH),
                positions=reader.read_tensor(f"{name}.position_embedding.weight", SEQUENCE_LENGTH, WIDTH),
            )
            self.layers = build_layers(reader, "text_model", CONFIG, LAYER_INDICES)
            self.norm = LayerNorm(reader, "text_model.final_layer_norm", WIDTH, CONFIG.layer_norm_eps)
            self.head = FusedLinear(reader, WIDTH, {"text_model.head": WIDTH}, has_bias=True)

    def forward(self, input_ids: Tensor) -> Tensor:
        """Convert the shape (batch_size, SEQUENCE_LENGTH) to (batch_size, WIDTH)."""
        hidden_states = self.layers(self.token_table[input_ids] + self.positions)
        return self.head(self.norm(hidden_states[:, -1]))
