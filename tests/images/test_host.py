"""Embedding images through guidecap does not change the settings of a host program."""

import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from guidecap.captioner.images import embed_with_backbones
from guidecap.compute import process
from guidecap.images.backbone import Backbone
from guidecap.images.encoders import BackboneEncoder
from guidecap.images.inputs import open_image
from guidecap.pretrained.hub import TINY_RANDOM

IMAGES = [Image.new("RGB", (9, 9), (5 * index, 99, 0)) for index in range(40)]


def create_backbone(dtype=torch.float32):
    return Backbone(BackboneEncoder.resolve(TINY_RANDOM), torch.device("cpu"), dtype)


def record_thread_counts(backbone):
    """Return a set that receives torch's thread count at each call of the network."""
    thread_counts = set()
    backbone.network.register_forward_hook(lambda *_: thread_counts.add(torch.get_num_threads()))
    return thread_counts


def record_chunk_sizes(backbone):
    """Return a list that receives the number of images in each call of the network."""
    chunk_sizes = []
    backbone.network.register_forward_pre_hook(lambda _, inputs: chunk_sizes.append(len(inputs[0])))
    return chunk_sizes


def compute_features(backbone):
    return np.stack([embedding.features for _, embedding in backbone.embed_images(IMAGES, open_image)])


def test_concurrent_calls_are_serialized_and_preserve_thread_count_and_rng_state(
    two_torch_threads, monkeypatch
):
    network_lock = threading.Lock()
    rng_state = torch.get_rng_state()

    def assert_exclusive_access(*_):
        assert network_lock.acquire(blocking=False)
        threading.Event().wait(0.002)
        network_lock.release()

    def compute_under_autocast(is_enabled):
        with torch.autocast("cpu", enabled=is_enabled):
            return compute_features(backbone)

    with monkeypatch.context() as patch, ThreadPoolExecutor(3) as executor:
        patch.setattr(process, "is_standalone", False)
        patch.delattr(torch, "set_num_threads")
        backbone = create_backbone()
        backbone.network.register_forward_hook(assert_exclusive_access)
        thread_counts = record_thread_counts(backbone)
        first_result, *other_results = executor.map(compute_under_autocast, [False, True, False])
    assert all(np.array_equal(first_result, result) for result in other_results)
    assert thread_counts == {2}
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_standalone_process_uses_one_thread_per_worker(two_torch_threads, monkeypatch):
    monkeypatch.setattr(process, "is_standalone", True)
    backbone = create_backbone()
    thread_counts = record_thread_counts(backbone)
    compute_features(backbone)
    assert thread_counts == {1}
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("image_count", [1, 5, 17])
def test_small_input_uses_all_threads_and_is_not_padded(image_count, two_torch_threads, monkeypatch):
    monkeypatch.setattr(process, "is_standalone", True)
    torch.set_num_threads(4)
    backbone = create_backbone()
    expected = compute_features(backbone)[:image_count]
    thread_counts = record_thread_counts(backbone)
    chunk_sizes = record_chunk_sizes(backbone)
    results = embed_with_backbones([backbone], IMAGES[:image_count])
    features = [embedding.features for *_, (embedding,) in results]
    assert thread_counts == {4}
    assert sum(chunk_sizes) == image_count
    np.testing.assert_allclose(features, expected, atol=1e-4, rtol=1e-4)


def test_single_image_is_padded_in_bfloat16(two_torch_threads):
    backbone = create_backbone(torch.bfloat16)
    chunk_sizes = record_chunk_sizes(backbone)
    list(backbone.embed_images(IMAGES[:1], open_image, image_count=1))
    assert chunk_sizes == [backbone.chunk_size]


def test_import_adds_no_warning_filter(pytestconfig):
    script = (
        "import warnings, numpy, PIL.Image; original_filters = list(warnings.filters);"
        "import guidecap.images.decoding; assert warnings.filters == original_filters"
    )
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath / "pipeline", check=True)


def test_standalone_process_decodes_a_large_image_without_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "is_standalone", False)
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 80)
    IMAGES[0].save(tmp_path / "large.png")
    with warnings.catch_warnings(action="error"):
        process.configure_process()
        with open_image(tmp_path / "large.png", 9) as image:
            assert image.size == (9, 9)


def test_unloaded_pil_image_can_be_shared_between_threads(tmp_path):
    Image.effect_noise((900, 900), 60).convert("RGB").save(tmp_path / "noise.jpg")

    def create_thumbnail(image):
        with open_image(image, 9) as rgb_image:
            return rgb_image.resize((9, 9)).tobytes()

    with ThreadPoolExecutor(4) as executor:
        assert len(set(executor.map(create_thumbnail, [Image.open(tmp_path / "noise.jpg")] * 4))) == 1
