"""The peft and transformers exports give guidecap's greedy captions, and load with the libraries' calls."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from guidecap.base.files import read_json
from guidecap.decoders.architecture import Architecture
from guidecap.export.guide_files import write_keyword_probe
from guidecap.export.script_files import SCRIPT_DIRECTORY
from guidecap.export.scripts.caption_support import load_image
from guidecap.export.smolvlm_tile import set_tile_size
from guidecap.images.hdf5 import FeatureOrigin
from guidecap.pretrained.hub import Checkpoint
from guidecap.pretrained.vision_transformer import resize_positions
from guidecap.semantic.guides import KeywordGuide
from guidecap.semantic.keyword_probe import KeywordProbe
from tests.decoders.factories import create_architecture
from tests.defaults import load_config
from tests.export.factories import (
    assert_no_local_paths,
    assert_same_captions,
    export_and_load,
    load_script,
    write_captioner,
)
from tests.pretrained.tiny_checkpoints import save_checkpoint

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("format_name", "guide_kind"), [("peft", "keywords"), ("transformers", "retrieval")])
def test_export_gives_greedy_captions(format_name, guide_kind, captions_by_path, tmp_path):
    architecture = create_architecture(
        "smolvlm", guide=guide_kind, backbone="tiny-random", image_size=16, encoder_layers=1
    )
    captioner_directory = write_captioner(tmp_path / "captioner", architecture, captions_by_path)
    script_captioner = export_and_load(format_name, captioner_directory, tmp_path / "export")
    assert_same_captions(script_captioner, captioner_directory, captions_by_path)
    assert_no_local_paths(tmp_path / "export", tmp_path)


def test_merged_model_has_one_tile_as_its_native_size(captions_by_path, tmp_path):
    architecture = create_architecture("smolvlm", guide="none", backbone=None, image_size=16)
    captioner_directory = write_captioner(tmp_path / "captioner", architecture, captions_by_path)
    script_captioner = export_and_load("transformers", captioner_directory, tmp_path / "export")
    assert read_json(tmp_path / "export/config.json")["vision_config"]["image_size"] == 16
    assert len({file.stat().st_mode for file in (tmp_path / "export").iterdir()}) == 1
    model = script_captioner.model
    assert model.model.vision_model.embeddings.position_embedding.weight.shape == (4, 32)
    inputs = script_captioner.processor(Image.new("RGB", (300, 100)), "<image>", return_tensors="pt")
    assert inputs.pixel_values.shape == (1, 1, 3, 16, 16)
    assert torch.count_nonzero(inputs.input_ids == model.config.image_token_id) == 1


@pytest.mark.parametrize("image_size", [320, 384, 512])
def test_tile_gets_the_positions_of_training(image_size):
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    size_config = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = Idefics3ForConditionalGeneration(
        Idefics3Config(
            vision_config=size_config | {"image_size": 512, "patch_size": 16},
            text_config=size_config | {"model_type": "llama", "vocab_size": 8},
        )
    ).requires_grad_(False)
    vision_model = model.model.vision_model
    side = image_size // 16
    expected_positions = resize_positions(vision_model.embeddings.position_embedding.weight.clone(), side)
    set_tile_size(model, image_size)
    pixels = torch.zeros(1, 3, image_size, image_size)
    embeddings = vision_model.embeddings(pixels, torch.ones(1, side, side, dtype=torch.bool))[0]
    torch.testing.assert_close(embeddings - vision_model.embeddings.patch_embedding.bias, expected_positions)


@pytest.mark.parametrize(
    ("format_name", "family", "guide_kind"),
    [
        ("peft", "qwen2_5_vl", "none"),
        ("transformers", "gemma3", "none"),
        ("peft", "llava", "none"),
        ("transformers", "blip", "none"),
    ],
)
def test_any_checkpoint_gives_greedy_captions(format_name, family, guide_kind, captions_by_path, tmp_path):
    checkpoint_directory = tmp_path / "checkpoint"
    save_checkpoint(family, checkpoint_directory)
    block = {"checkpoint": str(checkpoint_directory), "guide": guide_kind, "backbone": "tiny-random"}
    architecture = Architecture.load(load_config().decoders["huggingface"] | block, None)
    architecture = architecture.attach_checkpoint(Checkpoint.resolve_reference(str(checkpoint_directory)))
    captioner_directory = write_captioner(
        tmp_path / "captioner", architecture, captions_by_path, context_columns=["brand"]
    )
    script_captioner = export_and_load(format_name, captioner_directory, tmp_path / "export")
    assert_same_captions(script_captioner, captioner_directory, captions_by_path, {"brand": "red"})
    assert_no_local_paths(tmp_path / "export", tmp_path)


def test_keyword_probe_step_equals_the_guide(captions_by_path, tmp_path, monkeypatch):
    """SigLIP is replaced by a small random one, whose features stand for the captioner's."""
    from transformers import SiglipVisionConfig, SiglipVisionModel

    torch.manual_seed(0)
    config = SiglipVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32
    )
    encoder = SiglipVisionModel(config).eval()
    encoder.save_pretrained(tmp_path / "siglip")
    images = np.stack([load_image(path, [32, 32], "bilinear") for path in captions_by_path])
    with torch.no_grad():
        features = encoder((torch.tensor(images).permute(0, 3, 1, 2) / 255 - 0.5) / 0.5).pooler_output.numpy()
    probe, _ = KeywordProbe.fit_images(features, list(captions_by_path.values()), np.arange(8), "english")
    guide = KeywordGuide(probe)

    probe_config = write_keyword_probe(tmp_path, guide, FeatureOrigin("siglip", "main", "", False))
    for name in "caption_support.py", "caption_transformers.py":
        shutil.copy(SCRIPT_DIRECTORY / name, tmp_path / name.replace("_transformers", ""))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda name, file, revision: tmp_path / name / file
    )
    script_probe = load_script(tmp_path)["KeywordProbe"](tmp_path, probe_config)
    expected_vectors, _ = guide.compute_vectors(features)
    assert 0 < np.count_nonzero(expected_vectors.values) < expected_vectors.values.size
    with torch.no_grad():
        np.testing.assert_allclose(list(map(script_probe, images)), expected_vectors.values, atol=1e-3)
