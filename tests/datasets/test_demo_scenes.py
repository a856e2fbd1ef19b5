"""The demo dataset is deterministic, and its captions match its images."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor
from ruamel.yaml import YAML

SCENES_YAML = (Path(__file__).parents[2] / "data/demo/scenes.yaml").read_text()


def write_scenes_file(dataset_builder, scene_count, content=SCENES_YAML):
    dataset_builder.write_text("scenes.yaml", re.sub(r"(?m)^scenes: \d+", f"scenes: {scene_count}", content))


def test_captions_match_the_pixels(dataset_builder):
    write_scenes_file(dataset_builder, 30)
    output = dataset_builder.load()
    scene_params = YAML(typ="safe").load(SCENES_YAML)
    colors = scene_params["colours"] | scene_params["backgrounds"]
    for image_id, captions in output.captions.items():
        pixels = np.asarray(Image.open(output.paths[image_id]))
        masks = {name: (pixels == ImageColor.getrgb(code)).all(axis=2) for name, code in colors.items()}
        mean_rows = {name: mask.nonzero()[0].mean() for name, mask in masks.items() if mask.sum() > 500}
        text = " ".join(captions)
        assert pixels.shape == (224, 224, 3)
        assert len(set(captions)) == 5
        assert set(text.split()) & colors.keys() == mean_rows.keys()
        for upper_color, lower_color in re.findall(r"(\w+) \w+ (?:above|sits over) a (\w+)", text):
            assert mean_rows[upper_color] < mean_rows[lower_color]


def test_scenes_are_determined_by_the_seed(dataset_builder):
    write_scenes_file(dataset_builder, 12)
    first_output = dataset_builder.load()
    second_output = dataset_builder.load()
    assert first_output.image_bytes == second_output.image_bytes
    assert first_output.caption_bytes == second_output.caption_bytes
    assert first_output.paths["scene_0001.png"] == "data/out/drawn/scene_0001.png"
    write_scenes_file(dataset_builder, 12, SCENES_YAML.replace("seed: 0", "seed: 1"))
    assert dataset_builder.load().captions != first_output.captions


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "expected_message"),
    [
        ("circle,", "blob,", '"blob" is unknown. Choose circle'),
        ("{first}", "{frist}", "frist"),
        ("seed:", "sede:", "sede"),
    ],
)
def test_invalid_scene_field_is_named_in_error(dataset_builder, valid_text, invalid_text, expected_message):
    write_scenes_file(dataset_builder, 12, SCENES_YAML.replace(valid_text, invalid_text))
    assert expected_message in dataset_builder.get_load_error()
