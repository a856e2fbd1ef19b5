"""Draw solid, antialiased shapes."""

import cmath
import math
from collections.abc import Iterable
from typing import NamedTuple

from PIL import Image, ImageDraw

IMAGE_SIDE = 224
OVERSAMPLING_FACTOR = 4


def _compute_radial_vertices(radii: list[float], phase: float = 0) -> list[complex]:
    """Return one vertex per radius, at equal angles. The first is `phase` steps clockwise from the top."""
    return [
        cmath.rect(radius, math.tau * ((index + phase) / len(radii) - 0.25))
        for index, radius in enumerate(radii)
    ]


def _compute_heart_vertex(t: float) -> complex:
    height = 13 * math.cos(t) - 5 * math.cos(2 * t) - 2 * math.cos(3 * t) - math.cos(4 * t)
    return complex(16 * math.sin(t) ** 3, -height - 2) / 17


# Polygons of approximately unit radius, as x + yj with y pointing down.
OUTLINES = {
    "circle": _compute_radial_vertices([0.92] * 120),
    "square": _compute_radial_vertices([1.1] * 4, phase=0.5),
    "triangle": [vertex + 0.2j for vertex in _compute_radial_vertices([1.12] * 3)],
    "star": [vertex + 0.08j for vertex in _compute_radial_vertices([1.06, 0.46] * 5)],
    "cross": [vertex * 1j**arm for arm in range(4) for vertex in (0.95 - 0.3j, 0.95 + 0.3j, 0.3 + 0.3j)],
    "heart": [_compute_heart_vertex(math.tau * step / 120) for step in range(120)],
}


class Figure(NamedTuple):
    shape: str
    color: str
    center: complex  # as a fraction of the image side
    radius: float  # as a fraction of the image side
    rotation: float  # radians


def draw_figures(figures: Iterable[Figure], background_color: str) -> Image.Image:
    image = Image.new("RGB", (IMAGE_SIDE, IMAGE_SIDE), background_color)
    mask_side = IMAGE_SIDE * OVERSAMPLING_FACTOR
    for figure in figures:
        transform = cmath.rect(figure.radius, figure.rotation)
        vertices = [(figure.center + transform * vertex) * mask_side for vertex in OUTLINES[figure.shape]]
        points = [(round(vertex.real), round(vertex.imag)) for vertex in vertices]
        mask = Image.new("L", (mask_side, mask_side))
        ImageDraw.Draw(mask).polygon(points, fill=255)
        image.paste(figure.color, mask=mask.reduce(OVERSAMPLING_FACTOR))
    return image
