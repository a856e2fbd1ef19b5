"""`decoder=transformer`: its layers, its attention maps, and the migration of its stored keys."""

import base64
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from guidecap.decoders.architecture import Architecture
from guidecap.decoders.inputs import Corpus, ImageTable
from guidecap.decoders.prefix_attention import AttentionLayout
from guidecap.decoders.trained import WEIGHTS_FILE, TrainedModel
from guidecap.generation.attention import compute_attention_maps
from guidecap.semantic.guide_vectors import GuideVectors
from guidecap.text.corpus import EncodedCaptions, Vocabulary
from guidecap.training.checkpoints import TrainingCheckpoint
from guidecap.training.trainer import Trainer
from tests.decoders import factories
from tests.defaults import load_config

ARCHITECTURE = factories.create_architecture("transformer")
SUBCLASS_SOURCE = """
from torch import nn

from guidecap.decoders.models import transformer


class Model(transformer.Model):
    def __init__(self, params, sizes):
        super().__init__(params, sizes)
        self.norm = nn.LayerNorm(params.hidden)
"""


def create_torch_layer(layer):
    """Return an `nn.TransformerDecoderLayer` with the weights of `layer`."""
    modules = {
        "self_attn.out_proj": layer.self_attention_output,
        "multihead_attn.out_proj": layer.cross_attention_output,
        "linear1": layer.up_projection,
        "linear2": layer.down_projection,
        "norm1": layer.norms[0],
        "norm2": layer.norms[1],
        "norm3": layer.norms[2],
    }
    state_dict = {}
    for key in "weight", "bias":
        state_dict |= {f"{name}.{key}": getattr(module, key) for name, module in modules.items()}
        state_dict[f"self_attn.in_proj_{key}"] = getattr(layer.self_attention_qkv, key)
        state_dict[f"multihead_attn.in_proj_{key}"] = torch.cat(
            [getattr(layer.cross_attention_query, key), getattr(layer.cross_attention_key_value, key)]
        )
    torch_layer = nn.TransformerDecoderLayer(8, 4, 512, 0, "gelu", batch_first=True, norm_first=True)
    torch_layer.load_state_dict(state_dict)
    return torch_layer


@torch.no_grad()
def test_layer_matches_torch_layer_on_separate_captions():
    layer = factories.create_model(ARCHITECTURE, vocabulary_size=5).members[0].layers[0]
    torch_layer = create_torch_layer(layer)
    hidden_states = torch.randn(3, 4, 8)
    grids = torch.randn(2, 5, 8)
    image_indices = torch.tensor([1, 0, 1])
    caption_indices = torch.arange(12) // 4
    layout = AttentionLayout(2, image_indices[caption_indices], caption_indices, torch.arange(12) % 4)
    actual, _ = layer(hidden_states.flatten(0, 1), layout, layer.project_keys_and_values(grids))
    causal_mask = nn.Transformer.generate_square_subsequent_mask(4)
    expected = torch_layer(hidden_states, grids[image_indices], causal_mask)
    torch.testing.assert_close(actual.view_as(hidden_states), expected, atol=1e-3, rtol=1e-4)


def test_trained_model_attends_to_informative_grid_token(tmp_path):
    """The caption depends only on the one grid token whose last channel is 1."""
    rng = np.random.default_rng(0)
    image_count = 600
    train_count = 580
    categories = rng.integers(3, size=(image_count, 4))
    flagged_positions = rng.integers(4, size=image_count)
    flags = np.eye(4)[flagged_positions][:, :, None]
    grids = np.concatenate([np.eye(3)[categories], flags], 2).astype(np.float16)
    sequences = (1 + categories[np.arange(image_count), flagged_positions, None]).tolist()
    features = np.zeros((image_count, 2), np.float32)
    image_table = ImageTable(features, GuideVectors.create_empty(image_count), factories.CPU, grids)
    train = EncodedCaptions.pack_sequences(sequences[:train_count], range(train_count))
    val = EncodedCaptions.pack_sequences(sequences[train_count:], range(train_count, image_count))
    corpus = Corpus(image_table, train, val, vocabulary_size=4)
    architecture = factories.create_architecture("transformer", guide="none", hidden=32, depth=1, heads=1)
    overrides = {
        "train.epochs": 6,
        "train.batch": 20,
        "train.lr": 0.005,
        "train.dropout": 0,
        "train.label_smoothing": 0,
    }
    trainer = Trainer(corpus, architecture, load_config(overrides).train)
    history = trainer.fit_decoder(TrainingCheckpoint(tmp_path / "checkpoint"))
    assert history[-1]["val_loss"] < 0.05

    vocabulary = Vocabulary(list("_abc"), 2, 1)
    model = TrainedModel("toy", architecture, corpus.sizes, vocabulary, [trainer.decoder] * 2)
    attention_maps = compute_attention_maps(model, image_table, range(image_count), sequences)
    peak_positions = [base64.b64decode(weights).index(255) for ((_, weights),) in attention_maps]
    assert peak_positions == flagged_positions.tolist()


@pytest.mark.parametrize(
    ("tokens", "separator", "expected_words"),
    [
        ([" A", " retr", "iever", "'", "s", " ball", "."], "", ["A", " retriever's", " ball."]),
        ([" Retr", "iever"], "", ["Retriever"]),
        ([" 강아", "지가", " 뛴다"], "", ["강아지가", " 뛴다"]),
        (["a", "dog"], " ", ["a", " dog"]),
        ([" ", "赤い", "円", " 2", "つ"], "", ["赤い", "円", " 2", "つ"]),
    ],
)
def test_attention_maps_split_caption_into_words(tokens, separator, expected_words):
    vocabulary = Vocabulary(["<end>", *tokens], 3, 1, separator)
    model = replace(factories.create_model(ARCHITECTURE, vocabulary_size=8), vocabulary=vocabulary)
    image_table = factories.create_image_table(ARCHITECTURE, 1)
    (attention_maps,) = compute_attention_maps(model, image_table, [0], [range(1, len(tokens) + 1)])
    assert [word for word, _ in attention_maps] == expected_words


def test_load_migrates_former_keys_but_not_attributes_of_subclass(tmp_path):
    (tmp_path / "subclass.py").write_text(SUBCLASS_SOURCE)
    block = ARCHITECTURE.params.model_dump() | {"model": "subclass"}
    model = factories.create_model(Architecture.resolve_block(block, tmp_path), 7, member_count=2)
    model.save(tmp_path)
    former_weights = {
        key.replace("cross_attention_query", "picture_in").replace(
            "grid_position_embedding", "places"
        ): weight
        for key, weight in load_file(tmp_path / WEIGHTS_FILE).items()
    }
    assert {"1.places", "1.layers.0.picture_in.weight", "1.norm.weight"} <= former_weights.keys()
    save_file({key: weight.clone() for key, weight in former_weights.items()}, tmp_path / WEIGHTS_FILE)
    loaded_model = TrainedModel.load(tmp_path, factories.CPU)
    torch.testing.assert_close(loaded_model.decoder.state_dict(), model.decoder.state_dict(), atol=0, rtol=0)
