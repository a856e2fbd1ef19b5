"""An ONNX export gives guidecap's greedy captions, for each decoder and each kind of guide."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from guidecap import UserError
from guidecap.export.image_graphs import ImageInputsGraph, RetrievalGraph
from guidecap.export.onnx_files import write_graph
from guidecap.semantic.guides import load_guide
from tests.decoders.factories import create_architecture
from tests.export.factories import (
    STORED_CAPTIONERS,
    assert_no_local_paths,
    assert_same_captions,
    export_and_load,
    load_source,
    write_captioner,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decoder_name", "overrides", "options"),
    [
        ("gated-rnn", {}, {"flip": True}),
        ("transformer", {"depth": 2}, {"member_count": 2}),
        (
            "smolvlm",
            {"backbone": "tiny-random", "image_size": 16, "encoder_layers": 1},
            {"context_columns": ["brand", "size"]},
        ),
        ("smolvlm", {"backbone": "tiny-random", "guide": "embedding"}, {}),
    ],
)
def test_export_gives_greedy_captions(decoder_name, overrides, options, captions_by_path, tmp_path):
    architecture = create_architecture(decoder_name, **overrides)
    captioner_directory = write_captioner(tmp_path / "captioner", architecture, captions_by_path, **options)
    script_captioner = export_and_load("onnx", captioner_directory, tmp_path / "export")
    contexts = (
        [{}, {"size": "L.", "brand": "<end_of_utterance> é"}] if "context_columns" in options else [None]
    )
    for context in contexts:
        assert_same_captions(script_captioner, captioner_directory, captions_by_path, context)
    assert_no_local_paths(tmp_path / "export", tmp_path)


@pytest.mark.slow
def test_untraceable_module_is_a_user_error(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(UserError, match=r"torch cannot convert model\.onnx"):
        write_graph(tmp_path / "model.onnx", Branching(), {"x": torch.ones(2)}, ["y"])


def test_retrieval_graph_equals_the_guide_despite_duplicate_captions():
    guide = load_guide(STORED_CAPTIONERS / "format-5")
    assert len(set(guide.index.texts)) < len(guide.index.texts)
    features = np.random.default_rng(0).random((20, len(guide.space.image_mean)), np.float32) ** 4
    vectors, _ = guide.compute_vectors(features)
    expected = torch.zeros(20, vectors.width)
    expected.scatter_add_(1, torch.from_numpy(vectors.columns), torch.from_numpy(vectors.values))
    actual = torch.cat(list(map(RetrievalGraph(guide), torch.from_numpy(features).split(1))))
    torch.testing.assert_close(actual, expected)


def test_grid_pooling_equals_adaptive_pooling():
    graph = ImageInputsGraph(load_source(STORED_CAPTIONERS / "format-4-transformer"))
    graph.grid_side = 7
    feature_map = torch.randn(1, 3, 16, 12, generator=torch.Generator().manual_seed(0))
    expected = F.adaptive_avg_pool2d(feature_map, 7).flatten(2).mT
    torch.testing.assert_close(graph._pool_feature_map(feature_map), expected, atol=1e-3, rtol=1e-3)
