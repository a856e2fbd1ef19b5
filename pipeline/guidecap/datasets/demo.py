"""The demo dataset: seeded scenes of colored shapes, drawn and captioned as scenes.yaml specifies."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field

from guidecap.base.errors import UserError, format_choices
from guidecap.base.files import read_yaml
from guidecap.base.schema import Params, parse_params
from guidecap.compute.process import get_core_count
from guidecap.datasets.drawing import OUTLINES, Figure, draw_figures
from guidecap.datasets.readers.annotations import AnnotationFile

SCENES_FILE_NAME = "scenes.yaml"
MAX_ROTATION = 0.15  # radians; small enough that a square does not resemble a diamond
PLACEHOLDER_PATTERN = re.compile(r"\{(.*?)\}")

Arrangement = Literal["alone", "stacked", "side_by_side"]
HexColor = Annotated[str, Field(pattern="^#[0-9a-fA-F]{6}$")]


class Layout(NamedTuple):
    centers: list[complex]
    radius_range: tuple[float, float]
    max_jitter: float  # of a center, along each axis


LAYOUTS: dict[Arrangement, Layout] = {
    "alone": Layout([0.5 + 0.5j], (0.28, 0.38), 0.07),
    "stacked": Layout([0.5 + 0.26j, 0.5 + 0.74j], (0.19, 0.22), 0.015),
    "side_by_side": Layout([0.26 + 0.5j, 0.74 + 0.5j], (0.19, 0.22), 0.015),
}


def _validate_shape(shape: str) -> str:
    if shape not in OUTLINES:
        raise ValueError(f'shape "{shape}" is unknown. Choose {format_choices(OUTLINES)}')
    return shape


class ArrangementParams(Params):
    share: float = Field(gt=0)
    wordings: list[str] = Field(min_length=1)  # caption templates


class SceneParams(Params):
    """The schema of scenes.yaml."""

    scenes: int = Field(gt=0)
    seed: int
    shapes: list[Annotated[str, AfterValidator(_validate_shape)]] = Field(min_length=2)
    colours: dict[str, HexColor] = Field(min_length=2)
    backgrounds: dict[str, HexColor] = Field(min_length=1)
    arrangements: dict[Arrangement, ArrangementParams] = Field(min_length=1)


class Scene(NamedTuple):
    figures: list[Figure]
    background_color: str
    captions: list[str]


def generate_scenes(scenes_file: Path, output_directory: Path) -> AnnotationFile:
    """Draw the scenes into the empty `output_directory`, and return their captions.

    Each scene has a separate seed, so increasing `scenes` does not change the existing ones.
    """
    params = parse_params(SceneParams, read_yaml(scenes_file), location=scenes_file)
    annotations = AnnotationFile(scenes_file.as_posix())
    scenes = []
    image_paths = []
    for number in range(1, params.scenes + 1):
        scene = _sample_scene(params, random.Random(f"{params.seed}:{number}"), scenes_file)
        image_name = f"scene_{number:04}.png"
        annotations.add_entry(number, image_name, scene.captions)
        scenes.append(scene)
        image_paths.append(output_directory / image_name)
    with ThreadPoolExecutor(get_core_count()) as executor:
        list(executor.map(_save_scene, scenes, image_paths))
    return annotations


def _sample_scene(params: SceneParams, rng: random.Random, scenes_file: Path) -> Scene:
    shares = [arrangement.share for arrangement in params.arrangements.values()]
    [arrangement] = rng.choices(list(params.arrangements), shares)
    layout = LAYOUTS[arrangement]
    shapes = rng.sample(params.shapes, len(layout.centers))
    color_names = rng.sample(list(params.colours), len(layout.centers))
    background_name = rng.choice(list(params.backgrounds))

    figures = []
    noun_phrases = []
    for shape, color_name, center in zip(shapes, color_names, layout.centers, strict=True):
        jitter = layout.max_jitter * complex(rng.uniform(-1, 1), rng.uniform(-1, 1))
        radius = rng.uniform(*layout.radius_range)
        rotation = rng.uniform(-MAX_ROTATION, MAX_ROTATION)
        figures.append(Figure(shape, params.colours[color_name], center + jitter, radius, rotation))
        noun_phrases.append(f"{color_name} {shape}")

    values = dict(zip(["first", "second"], noun_phrases, strict=False), background=background_name)
    templates = params.arrangements[arrangement].wordings
    captions = [_render_caption(template, values, scenes_file) for template in templates]
    return Scene(figures, params.backgrounds[background_name], captions)


def _save_scene(scene: Scene, image_path: Path) -> None:
    draw_figures(scene.figures, scene.background_color).save(image_path, compress_level=3)


def _render_caption(template: str, values: dict[str, str], scenes_file: Path) -> str:
    """Replace the placeholders of `template` with `values`, and "a" with "an" before a vowel."""
    try:
        caption = PLACEHOLDER_PATTERN.sub(lambda match: values[match[1]], template)
    except KeyError as error:
        raise UserError(
            f'"{template}" has the unknown placeholder {error}',
            location=scenes_file,
            hint=f"Choose {format_choices(values)}.",
        ) from None
    return re.sub(r"\b([Aa]) (?=[aeiou])", r"\1n ", caption)
