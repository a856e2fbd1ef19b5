"""Backbone features and grids, compared with those of the reference implementations."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps
from safetensors.torch import save_file

from guidecap.base.errors import UserError
from guidecap.images.backbone import Backbone
from guidecap.images.encoders import BackboneEncoder
from guidecap.images.networks import TimmNetwork
from guidecap.images.params import VGG16
from guidecap.images.vgg import Vgg
from guidecap.pretrained.hub import SIGLIP, SIGLIP_MODELS, TINY_RANDOM
from tests.images.factories import create_smooth_images

CPU = torch.device("cpu")


def create_backbone(name=TINY_RANDOM, dtype=torch.float32, **options):
    return Backbone(BackboneEncoder.resolve(name), CPU, dtype, **options)


def compute_embeddings(backbone, images):
    return [embedding for _, embedding in backbone.embed_images(images, lambda image, min_side: image)]


def compute_features(backbone, images):
    return np.stack([embedding.features for embedding in compute_embeddings(backbone, images)])


def compute_timm_features(model, images):
    config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0, "crop_mode": "squash"}
    transform = timm.data.create_transform(**config)
    return model(torch.stack([transform(image) for image in images]))


def save_random_timm_model(name, output_directory):
    """Return a seeded model without its classifier, and an encoder for its saved weights."""
    torch.manual_seed(0)
    model = timm.create_model(name).eval()
    weights_file = output_directory / "model.safetensors"
    save_file({key: value.clone() for key, value in model.state_dict().items()}, weights_file)
    model.reset_classifier(0)
    return model, BackboneEncoder(name, "local", weights_file)


@torch.no_grad()
def test_vgg_matches_timm():
    torch.manual_seed(0)
    config = [size if size == "M" else 8 for size in timm.models.vgg.cfgs["vgg16"]]
    reference = timm.models.vgg.VGG(config, num_classes=0).eval()
    pixels = torch.randn(2, 3, 224, 224)
    for name, weight in reference.named_parameters():
        torch.nn.init.normal_(weight, std=0.1 if name.endswith("bias") else (2 / weight[0].numel()) ** 0.5)
    model = Vgg(reference.state_dict())
    torch.testing.assert_close(model.apply_head(model(pixels)[0]), reference(pixels), atol=1e-4, rtol=1e-4)

    model = Vgg(reference.state_dict(), pyramid=True)
    head = reference.pre_logits
    vectors = [reference.features[:end](pixels).mean((2, 3)).sqrt() for end in (17, 24, 31)]
    vectors.append(head.fc2(head.fc1(reference.features(pixels)).relu()).flatten(1))
    expected = torch.cat([vector / vector.norm(dim=1, keepdim=True) for vector in vectors], dim=1)
    torch.testing.assert_close(model.apply_head(model(pixels)[0]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [TINY_RANDOM, pytest.param(VGG16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_features_are_independent_of_the_batch(name, dtype):
    backbone = create_backbone(name, dtype)
    images = create_smooth_images(19)
    thread_count = torch.get_num_threads()
    features = compute_features(backbone, images)
    np.testing.assert_array_equal(compute_features(backbone, images[::-1]), features[::-1])
    np.testing.assert_array_equal(compute_features(backbone, images[6:7]), features[6:7])
    assert len(np.unique(features, axis=0)) == 19
    assert torch.get_num_threads() == thread_count


@pytest.mark.slow
@pytest.mark.parametrize("name", [VGG16, "resnet18.a1_in1k"])
@torch.no_grad()
def test_pretrained_backbone_matches_timm_in_both_precisions(name):
    images = create_smooth_images(3)
    expected = compute_timm_features(timm.create_model(name, pretrained=True, num_classes=0).eval(), images)
    for dtype, min_cosine in [(torch.float32, 0.99999), (torch.bfloat16, 0.999)]:
        features = torch.from_numpy(compute_features(create_backbone(name, dtype), images))
        assert torch.cosine_similarity(features, expected).min() > min_cosine


def test_flip_averages_original_and_mirrored_features():
    backbone = create_backbone()
    images = [image.resize((64, 64)) for image in create_smooth_images(5)]
    features = compute_features(backbone, images)
    mirrored_features = compute_features(backbone, map(ImageOps.mirror, images))
    assert not np.allclose(features, mirrored_features, atol=0.01)
    expected = np.mean([features, mirrored_features], axis=0)
    np.testing.assert_allclose(compute_features(create_backbone(flip=True), images), expected, atol=1e-5)


def test_unknown_backbone_error_lists_the_closest_names():
    with pytest.raises(UserError, match=f"features.backbone=.* closest names are {SIGLIP}"):
        BackboneEncoder.resolve("google/siglip-base-patch16")


def test_out_of_memory_error_halves_the_chunk_size(monkeypatch):
    backbone = create_backbone()
    images = create_smooth_images(6)
    expected = compute_features(backbone, images)
    original_forward = Vgg.forward

    def forward_single_image(self, pixels):
        if len(pixels) > 1:
            raise torch.OutOfMemoryError
        return original_forward(self, pixels)

    monkeypatch.setattr(Vgg, "forward", forward_single_image)
    np.testing.assert_allclose(compute_features(backbone, images), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "coat_tiny.in1k",  # `forward_features` returns a list
        "crossvit_tiny_240.in1k",
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",  # the original weights are an .npz file
        "levit_128s.fb_dist_in1k",  # caches tensors in its dtype
    ],
)
@torch.no_grad()
def test_nonstandard_timm_model_matches_timm_and_preserves_rng_state(name, tmp_path):
    model, encoder = save_random_timm_model(name, tmp_path)
    images = create_smooth_images(1)
    expected = compute_timm_features(model, images)
    rng_state = torch.get_rng_state()
    backbone = Backbone(encoder, CPU, torch.bfloat16, probe_image=images[0])
    np.testing.assert_allclose(backbone.probe_embedding.features, expected[0], atol=1e-4)
    assert torch.cosine_similarity(torch.from_numpy(compute_features(backbone, images)), expected) > 0.99
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_token_outputs_are_averaged():
    backbone = create_backbone()
    # One token per pixel.
    backbone.network = TimmNetwork(lambda pixels: pixels.flatten(2).mT, backbone.preprocessing)
    (features,) = compute_features(backbone, [Image.new("RGB", (9, 9))])
    np.testing.assert_allclose(features, -backbone.mean / backbone.std, rtol=1e-4)


def test_timm_model_without_hub_weights_is_rejected():
    with pytest.raises(UserError, match='backbone="gcvit_tiny" has no weights on huggingface'):
        BackboneEncoder.resolve("gcvit_tiny")


def test_probe_embedding_is_float32_in_any_precision():
    images = create_smooth_images(1)
    with torch.autocast("cpu"):
        backbone = create_backbone(dtype=torch.bfloat16, flip=True, probe_image=images[0])
    float32_features = compute_features(create_backbone(dtype=torch.float32, flip=True), images)
    bfloat16_features = compute_features(create_backbone(dtype=torch.bfloat16, flip=True), images)
    np.testing.assert_allclose(backbone.probe_embedding.features, float32_features[0], atol=1e-4, strict=True)
    np.testing.assert_array_equal(compute_features(backbone, images), bfloat16_features)
    assert not np.allclose(float32_features, bfloat16_features, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", SIGLIP_MODELS)
@torch.no_grad()
def test_siglip_loads_silently_from_one_file_and_matches_transformers(name, tmp_path, capfd, recwarn):
    from transformers import SiglipImageProcessor, SiglipVisionModel

    hub_encoder = BackboneEncoder.resolve(name)
    (image,) = create_smooth_images(1)
    bundled_encoder = BackboneEncoder(name, hub_encoder.revision, tmp_path / "backbone.safetensors")
    bundled_encoder.file.symlink_to(hub_encoder.file)
    rng_state = torch.get_rng_state()
    capfd.readouterr()
    recwarn.clear()
    embedding = Backbone(bundled_encoder, CPU, torch.float32, probe_image=image, grid_side=14).probe_embedding
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert tuple(capfd.readouterr()) == ("", "")
    assert recwarn.list == []

    processor = SiglipImageProcessor.from_pretrained(name, revision=hub_encoder.revision)
    model = SiglipVisionModel.from_pretrained(name, revision=hub_encoder.revision)
    expected = model(**processor([image.resize((224, 224), processor.resample)], return_tensors="pt"))
    np.testing.assert_allclose(embedding.features, expected.pooler_output[0], atol=1e-3)
    np.testing.assert_allclose(embedding.grid, expected.last_hidden_state[0], atol=0.01, rtol=0.002)


def test_grid_is_the_pooled_last_feature_map_and_does_not_change_features():
    def embed_probe(**options):
        return create_backbone(probe_image=create_smooth_images(1)[0], **options).probe_embedding

    without_grid = embed_probe()
    unpooled = embed_probe(grid_side=7)
    pooled = embed_probe(grid_side=1)
    assert without_grid.grid is None
    assert unpooled.grid.shape == (4, 16)
    assert unpooled.grid.dtype == np.float16
    np.testing.assert_array_equal(without_grid.features, unpooled.features)
    np.testing.assert_allclose(pooled.grid[0], unpooled.grid.mean(0), rtol=0.002)
    np.testing.assert_array_equal(embed_probe(grid_side=7, flip=True).grid, unpooled.grid)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("resnet10t.c3_in1k", 512),
        ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 192),  # has a class token
        ("mambaout_femto.in1k", 288),  # channels last
    ],
)
def test_timm_grid_preserves_the_spatial_layout(name, width, tmp_path):
    _, encoder = save_random_timm_model(name, tmp_path)
    backbone = Backbone(encoder, CPU, torch.float32, grid_side=2)
    (image,) = create_smooth_images(1)
    edited_image = image.copy()
    edited_image.paste("white", (200, 0, 300, 80))  # the top right corner
    original, edited = compute_embeddings(backbone, [image, edited_image])
    assert original.grid.shape == (4, width)
    assert np.abs(edited.grid - original.grid).mean(1).argmax() == 1


@pytest.mark.slow
def test_grid_is_rejected_for_a_timm_model_without_a_single_feature_map(tmp_path):
    _, encoder = save_random_timm_model("crossvit_tiny_240.in1k", tmp_path)
    with pytest.raises(UserError, match="has no single feature map"):
        Backbone(encoder, CPU, torch.float32, grid_side=7)
