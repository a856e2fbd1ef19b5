"""The `onnx` format: a graph from the image to the decoder's state, with the guide, and one for a step."""

from pathlib import Path

import torch

from guidecap.export.decoder_graphs import build_decoder_graphs
from guidecap.export.onnx_files import create_example_image, write_graph
from guidecap.export.script_files import describe_resizing, write_script
from guidecap.export.smolvlm_graphs import build_smolvlm_graphs
from guidecap.export.source import ExportSource
from guidecap.pretrained.hub import TOKENIZER_FILE
from guidecap.pretrained.tokenizer import ChatTokenizer
from guidecap.text.corpus import END


def write_onnx(directory: Path, source: ExportSource) -> None:
    graphs = build_smolvlm_graphs(source) if source.is_smolvlm else build_decoder_graphs(source)
    state_names = [f"state_{index}" for index in range(len(graphs.example_state))]
    inputs = {name: create_example_image(preprocessing) for name, preprocessing in graphs.images.items()}
    context_axes = None
    if source.model.vocabulary.context_columns:
        ChatTokenizer(source.checkpoint).tokenizer.save(str(directory / TOKENIZER_FILE), pretty=False)
        inputs["context_ids"] = torch.zeros(2, dtype=torch.long)
        context_axes = {"context_ids": {0: "context_length"}}
    write_graph(directory / "encoder.onnx", graphs.encoder, inputs, state_names, context_axes)

    inputs = {"token_id": torch.tensor([END]), **dict(zip(state_names, graphs.example_state, strict=True))}
    output_names = ["logits", *(f"next_{name}" for name in state_names)]
    state_axes = {name: axes for name, axes in zip(state_names, graphs.state_axes, strict=True) if axes}
    write_graph(directory / "decoder.onnx", graphs.decoder, inputs, output_names, state_axes)

    images = {name: describe_resizing(value) for name, value in graphs.images.items()}
    write_script(directory, "caption_onnx.py", source, {"images": images})
