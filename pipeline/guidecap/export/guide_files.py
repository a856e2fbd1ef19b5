"""Write a guide of terms as a step before the prompt, for the formats whose weights cannot contain it."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save
from torch import Tensor

from guidecap.decoders.prompts import MAX_PROMPT_TERMS, TERMS_LABEL
from guidecap.export.image_graphs import ImageInputsGraph
from guidecap.export.onnx_files import create_example_image, write_graph
from guidecap.export.script_files import describe_resizing
from guidecap.export.source import ExportSource, StoredCaptioner
from guidecap.images.hdf5 import FeatureOrigin
from guidecap.pretrained.hub import CONFIG_FILE, SIGLIP_MODELS, WEIGHTS_FILE
from guidecap.semantic.guides import MIN_KEYWORD_PROBABILITY, Guide, KeywordGuide
from guidecap.text.corpus import END


class TermWeightGraph(ImageInputsGraph):
    def forward(self, image: Tensor) -> Any:
        return super().forward(image).guides[0]


def needs_onnx_guide(captioner: StoredCaptioner, guide: Guide) -> bool:
    """Return whether the guide is anything but a probe on a SigLIP that the script can download."""
    has_siglip = captioner.manifest.features.backbone in SIGLIP_MODELS and not captioner.has_bundled_weights
    return guide.kind != "none" and not (isinstance(guide, KeywordGuide) and has_siglip)


def write_guide(directory: Path, source: ExportSource) -> dict[str, Any] | None:
    """Write the guide's file, and return its part of the script's configuration."""
    if source.guide.kind == "none":
        return None
    decoder: Any = source.model.members[0]
    config = {
        "image": describe_resizing(source.manifest.preprocessing),
        "label": TERMS_LABEL,
        "max_term_count": MAX_PROMPT_TERMS,
        "terms": [
            source.model.vocabulary.decode_tokens(token_ids[token_ids != END].tolist())
            for token_ids in decoder.guide_prompt.token_ids
        ],
    }
    if needs_onnx_guide(source, source.guide):
        graph = TermWeightGraph(source)
        inputs = {"image": create_example_image(graph.preprocessing)}
        write_graph(directory / "guide.onnx", graph, inputs, ["term_weights"])
        return config
    assert isinstance(source.guide, KeywordGuide)
    return config | write_keyword_probe(directory, source.guide, source.manifest.features)


def write_keyword_probe(directory: Path, guide: KeywordGuide, origin: FeatureOrigin) -> dict[str, Any]:
    """Write the weights of the script's `KeywordProbe`, and return its configuration."""
    probe = guide.probe
    weights = {
        "feature_mean": probe.feature_mean,
        "weight": np.ascontiguousarray(probe.coefficients[:-1].T),
        "bias": probe.coefficients[-1],
    }
    (directory / "guide.safetensors").write_bytes(save(weights))
    return {
        "backbone": {
            "name": origin.backbone,
            "revision": origin.revision,
            "files": [CONFIG_FILE, WEIGHTS_FILE],
        },
        "flip": origin.flip,
        "min_probability": MIN_KEYWORD_PROBABILITY,
    }
