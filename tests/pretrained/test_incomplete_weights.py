"""A checkpoint with a missing weight or a wrong shape is rejected, and the error names the weight."""

from functools import partial

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from guidecap.base.errors import UserError
from guidecap.decoders.inputs import Sizes
from guidecap.decoders.trained import TrainedModel
from guidecap.images.encoders import BackboneEncoder
from guidecap.pretrained import siglip
from guidecap.pretrained.hub import SIGLIP, TINY_RANDOM, Checkpoint
from guidecap.pretrained.smolvlm import load_model
from guidecap.pretrained.tokenizer import ChatTokenizer
from tests.decoders import factories


@pytest.fixture(params=["Missing weights", "Wrong shapes"])
def error_category(request):
    return request.param


def corrupt_weight(file, name_suffix, error_category):
    state_dict = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = next(name for name in state_dict if name.endswith(name_suffix))
    if error_category == "Missing weights":
        del state_dict[name]
    else:
        state_dict[name] = state_dict[name][:-1]
    save_file(state_dict, file)


@pytest.mark.parametrize(
    ("name", "weight_name"),
    [
        ("test_resnet.r160_in1k", "layer1.0.conv1.weight"),
        ("test_resnet.r160_in1k", "layer2.0.bn1.running_var"),
        ("test_vit.r160_in1k", "blocks.0.attn.qkv.weight"),
    ],
)
def test_incomplete_timm_backbone_is_rejected(name, weight_name, error_category, tmp_path):
    encoder = BackboneEncoder(name, "local", tmp_path / "model.safetensors")
    state_dict = timm.create_model(name).state_dict()
    save_file({key: value for key, value in state_dict.items() if "num_batches" not in key}, encoder.file)
    encoder.build_network(pyramid=False, needs_map=False)

    corrupt_weight(encoder.file, weight_name, error_category)
    with pytest.raises(UserError, match=f"{error_category}: {weight_name}"):
        encoder.build_network(pyramid=False, needs_map=False)


def test_incomplete_vgg_backbone_is_rejected(tmp_path):
    encoder = BackboneEncoder("vgg16.tv_in1k", "local", tmp_path / "model.safetensors")
    save_file({"features.0.bias": torch.zeros(3)}, encoder.file)
    expected_message = (
        r"Missing weights: features.0.weight; .* 24 more. Wrong shapes: features.0.bias is \(3,\)"
    )
    with pytest.raises(UserError, match=expected_message):
        encoder.build_network(pyramid=False, needs_map=False)


@pytest.mark.parametrize("name", ["vgg16.tv_in1k", "test_resnet.r160_in1k", SIGLIP])
def test_truncated_file_is_rejected(name, tmp_path):
    encoder = BackboneEncoder(name, "local", tmp_path / "model.safetensors")
    save_file({"weight": torch.zeros(100)}, encoder.file)
    encoder.file.write_bytes(encoder.file.read_bytes()[:-1])
    with pytest.raises(UserError, match=r"model\.safetensors could not be read"):
        encoder.build_network(pyramid=False, needs_map=False)


@pytest.mark.parametrize(
    ("load_encoder", "prefix"),
    [
        (siglip.VisionEncoder, "vision_model"),
        (lambda file: siglip.TextEncoder(file, 10), "text_model"),
    ],
)
def test_incomplete_siglip_encoder_is_rejected(load_encoder, prefix, tmp_path):
    weight_name = f"{prefix}.encoder.layers.0.mlp.fc2.bias"
    save_file({weight_name: torch.zeros(3)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=f"Missing weights: {prefix}.*Wrong shapes: {weight_name} is"):
        load_encoder(tmp_path / "model.safetensors")


@pytest.mark.parametrize("max_shard_size", ["1GB", "100kB"])
@pytest.mark.parametrize("weight_name", ["modality_projection.proj.weight", "lm_head.weight"])
def test_incomplete_smolvlm_checkpoint_is_rejected(weight_name, max_shard_size, error_category, tmp_path):
    load_model(Checkpoint.resolve_reference(TINY_RANDOM)).save_pretrained(
        tmp_path, max_shard_size=max_shard_size
    )
    checkpoint = Checkpoint("owner/name", "local", tmp_path)
    ChatTokenizer(Checkpoint.resolve_reference(TINY_RANDOM)).tokenizer.save(str(tmp_path / "tokenizer.json"))
    architecture = factories.create_architecture("smolvlm", encoder_layers=1).attach_checkpoint(checkpoint)
    loaders = [partial(load_model, checkpoint), partial(architecture.build_decoder, Sizes(0, 0, 0))]
    for load_checkpoint in loaders:
        load_checkpoint()

    files = tmp_path.glob("*.safetensors")
    (file,) = (file for file in files if any(name.endswith(weight_name) for name in load_file(file)))
    corrupt_weight(file, weight_name, error_category)
    for load_checkpoint in loaders:
        with pytest.raises(UserError, match=rf"owner/name@local .* {error_category}: \S*{weight_name}"):
            load_checkpoint()


def test_incomplete_adapters_are_rejected(error_category, tmp_path):
    factories.create_model(factories.create_architecture("smolvlm"), vocabulary_size=7).save(tmp_path)
    corrupt_weight(tmp_path / "model.safetensors", "q_proj.lora_A.default.weight", error_category)
    with pytest.raises(UserError, match=rf"{error_category}: \S*q_proj.lora_A"):
        TrainedModel.load(tmp_path, factories.CPU)


def test_load_state_dict_requires_the_adapters():
    decoder = factories.create_model(factories.create_architecture("smolvlm"), vocabulary_size=7).decoder
    state_dict = decoder.state_dict()
    decoder.load_state_dict(state_dict)
    weight_name, _ = state_dict.popitem()
    with pytest.raises(RuntimeError, match=weight_name):
        decoder.load_state_dict(state_dict)
