import pytest

from guidecap.compute import device
from tests.export.factories import write_dataset


@pytest.fixture(autouse=True)
def _float32_reference(monkeypatch):
    monkeypatch.setattr(device, "AVX512", False)  # otherwise a stored captioner may run in bfloat16


@pytest.fixture
def captions_by_path(tmp_path):
    return write_dataset(tmp_path / "photos")
