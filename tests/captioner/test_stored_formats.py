"""Captioners exported by each release still load. Never export these fixtures again."""

from pathlib import Path

import pytest

from guidecap import Captioner
from guidecap.base.files import read_json
from guidecap.captioner.manifest import FORMAT_VERSION
from guidecap.compute import device
from tests.project import draw_shape

FIXTURE_DIRECTORY = Path(__file__).parent
EXPECTED_CAPTIONS = read_json(FIXTURE_DIRECTORY / "expected_captions.json")


def test_every_format_has_a_fixture():
    formats = {read_json(FIXTURE_DIRECTORY / name / "captioner.json")["format"] for name in EXPECTED_CAPTIONS}
    assert formats == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("name", EXPECTED_CAPTIONS)
def test_stored_captioner_gives_its_recorded_captions(name, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "AVX512", False)  # the captions were recorded in float32
    image_files = [tmp_path / "first.png", tmp_path / "second.png"]
    draw_shape(image_files[0], 0)
    draw_shape(image_files[1], 6)
    captioner = Captioner.load(FIXTURE_DIRECTORY / name, trust_code=True)
    for result, expected in zip(captioner.stream(image_files), EXPECTED_CAPTIONS[name], strict=True):
        assert result.candidates[0].caption == expected["caption"]
        assert result.candidates[0].log_probability == pytest.approx(expected["log_probability"], abs=0.01)
        assert result.out_of_distribution is None
