"""The HTML that a notebook shows for a `CaptionResult`."""

import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from guidecap import Captioner
from tests.captioner.factories import STORED_CAPTIONER
from tests.images.factories import encode_image

RED = (255, 0, 0)
BLUE = (0, 0, 255)


@pytest.fixture(scope="module")
def captioner():
    return Captioner.load(STORED_CAPTIONER)


def assert_thumbnail(result, expected_color, expected_size):
    (data,) = re.findall(r'<img src="data:image/webp;base64,([^"]+)"', result._repr_html_())
    thumbnail = Image.open(io.BytesIO(base64.b64decode(data)))
    assert thumbnail.size == expected_size
    assert thumbnail.getpixel((0, 0)) == pytest.approx(expected_color, abs=8)


def test_every_kind_of_input_is_shown(captioner, tmp_path):
    image = Image.new("RGB", (1024, 512), RED)
    path = tmp_path / "red.png"
    image.save(path)
    content = path.read_bytes()
    with path.open("rb") as file:
        results = list(
            captioner.stream([path, str(path), content, memoryview(content), file, image, np.array(image)])
        )
    for result in results:
        assert_thumbnail(result, RED, (256, 128))
        assert (
            f"{result.candidates[0].caption}</b> <small>confidence {result.confidence:.2f}"
            in result._repr_html_()
        )
    assert image.size == (1024, 512)


def test_frames_of_a_reused_array_keep_their_own_thumbnails(captioner):
    def yield_frames():
        frame = np.zeros((20, 30, 3), np.uint8)
        for color in RED, BLUE:
            frame[:] = color
            yield frame

    for result, color in zip(list(captioner.stream(yield_frames())), [RED, BLUE], strict=True):
        assert_thumbnail(result, color, (30, 20))


def test_caption_path_and_error_are_escaped(captioner):
    valid_result, failed_result = captioner.stream(
        [encode_image(Image.new("RGB", (9, 9)), "PNG"), "<i>\udcff.png"]
    )
    candidate = replace(valid_result.candidates[0], caption="<script>", confidence=None)
    assert "<b>&lt;script&gt;</b></div>" in replace(valid_result, candidates=[candidate])._repr_html_()
    page = replace(failed_result, error=f"{failed_result.error} <u>")._repr_html_()
    assert b"&lt;i&gt;\\udcff.png" in page.encode()
    assert re.search("cannot be read.*&lt;u&gt;", page)
    assert "<img" not in page


def test_caption_is_shown_after_its_file_is_deleted(captioner, tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "black.png")
    (result,) = captioner.stream(tmp_path / "black.png")
    (tmp_path / "black.png").unlink()
    assert result.candidates[0].caption in result._repr_html_()
