"""The script's image decoding and greedy search equal guidecap's, which it cannot import."""

from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from guidecap.export.script_files import describe_search, get_greedy_params
from guidecap.export.scripts.caption_support import GreedySearch, load_image
from guidecap.generation.search import Search
from guidecap.images.inputs import open_image
from guidecap.images.networks import Preprocessing
from guidecap.text.corpus import END, Vocabulary
from tests.defaults import REPOSITORY_ROOT, load_config

TOKENS = [" a", " A", " red", " dog", " on", "s", " 2", "."]


def fit_vocabulary(is_pretrained):
    rng = np.random.default_rng(0)
    captions = [
        [" on", *rng.choice(TOKENS, rng.integers(1, 9)).tolist(), " dog", *["."] * (index % 2)]
        for index in range(40)
    ]
    if is_pretrained:
        return Vocabulary.fit_byte_level(captions, range(40), TOKENS)[0]
    return Vocabulary.fit_captions(captions, range(40), "")[0]


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_banned_tokens_equal_the_constraints(is_pretrained):
    constraints = fit_vocabulary(is_pretrained).constraints
    config = {"forced_ids": [], "word_continuation_ids": [], "max_length": 99}
    search = GreedySearch(config | {"constraints": asdict(constraints)})
    rng = np.random.default_rng(1)
    banned_count = 0
    for _ in range(1500):
        history = rng.choice(rng.permutation(8)[: rng.integers(2, 6)] + 1, rng.integers(1, 14))
        _, expected_ids = constraints.find_banned_tokens(history[None])
        assert search.find_banned_tokens(history.tolist()) == set(expected_ids.tolist())
        banned_count += len(expected_ids)
    assert banned_count > 100


@pytest.mark.parametrize("overrides", [{}, {"prefix": "red dog"}, {"constrain": False, "max_length": 3}])
def test_selected_tokens_equal_the_search(overrides):
    vocabulary = fit_vocabulary(is_pretrained=False)
    params = load_config().decode.model_copy(update=overrides)
    source = SimpleNamespace(
        model=SimpleNamespace(vocabulary=vocabulary), manifest=SimpleNamespace(decode=params)
    )
    script_search = GreedySearch(describe_search(source))
    search = Search(vocabulary, get_greedy_params(params))
    generator = torch.Generator().manual_seed(0)
    for _ in range(50):
        history = []
        while END not in history:
            logits = torch.randn(1, len(vocabulary.tokens), generator=generator)
            log_probabilities = search.compute_next_log_probabilities(logits, torch.tensor([history]).long())
            history.append(script_search.select_token(logits[0].numpy(), history))
            assert history[-1] == log_probabilities.argmax()


def write_images(directory):
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(300, 500, 4), dtype=np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels[..., :3]).save(directory / "rotated.jpg", exif=exif)
    Image.fromarray(pixels).save(directory / "transparent.png")
    Image.fromarray(pixels[..., :3]).convert("P").save(directory / "palette.gif", transparency=0)
    Image.fromarray(pixels[..., :3]).convert("CMYK").save(directory / "cmyk.jpg")
    for max_value in 200, 2047, 65535:
        Image.fromarray(rng.integers(max_value, size=(40, 50), dtype=np.uint16)).save(
            directory / f"{max_value}.png"
        )


def test_loaded_images_equal_those_of_training(tmp_path, monkeypatch):
    for name in (
        "ID",
        "OPEN",
        "EXTENSION",
        "MIME",
        "SAVE",
        "SAVE_ALL",
    ):  # the script registers HEIC with Pillow
        Image.init()
        monkeypatch.setattr(Image, name, getattr(Image, name).copy())
    write_images(tmp_path)
    preprocessing = Preprocessing((64, 48), "lanczos")
    for path in *tmp_path.iterdir(), REPOSITORY_ROOT / "tests/images/sideways.heic":
        with open_image(path, 64) as image:
            expected_pixels = preprocessing.resize_image(image)
        np.testing.assert_array_equal(load_image(path, [64, 48], "lanczos"), expected_pixels, path.name)
