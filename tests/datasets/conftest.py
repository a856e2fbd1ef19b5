import json
import random
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.datasets.params import DatasetParams
from stages import dataset

DEFAULT_PARAMS = {
    "path": "set",
    "captions": ".",
    "caption_column": None,
    "sidecars_only": False,
    "encoding": "utf-8",
    "skip_bad_images": False,
    "restval": False,
    "val_share": 0.1,
    "test_share": 0.1,
    "seed": 0,
}


class StageOutput:
    """The outputs of the `dataset` stage."""

    def __init__(self):
        images = pd.read_parquet(paths.IMAGES)
        captions = pd.read_parquet(paths.CAPTIONS)
        assert images.id[captions.image].tolist() == captions.id.tolist()
        self.images = images
        self.paths = dict(zip(images.id, images.path, strict=True))
        self.splits = dict(zip(captions.id, captions.split, strict=True))
        self.captions = captions.groupby("id").text.agg(list).to_dict()
        self.metrics = json.loads((paths.METRICS / "dataset.json").read_bytes())
        self.left_out = {reason: count for reason, count in self.metrics["left_out"].items() if count}
        self.image_bytes = paths.IMAGES.read_bytes()
        self.caption_bytes = paths.CAPTIONS.read_bytes()


class DatasetBuilder:
    """Writes a dataset to `set/` in the working directory, and runs the `dataset` stage on it."""

    def __init__(self):
        self.image_names = [f"{number}.jpg" for number in range(10, 16)]
        self.captions = {
            name: [f"Picture {name[:2]} .", f"Number {name[:2]} , again"] for name in self.image_names
        }
        self.splits = dict(zip(self.image_names, ["train"] * 4 + ["val", "test"], strict=True))
        self.caption_pairs = [(name, text) for name, texts in self.captions.items() for text in texts]

    def create_path(self, name):
        """Return the path of `name` in the dataset, after creating its parent directories."""
        path = Path("set", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write_image(self, name, content=None):
        """Write noise that is seeded by `content`, which defaults to `name`."""
        pixels = random.Random(content or name).randbytes(768)
        Image.frombytes("RGB", (16, 16), pixels).save(self.create_path(name))

    def write_images(self, directory="."):
        for name in self.image_names:
            self.write_image(f"{directory}/{name}", content=name)

    def write_text(self, name, content, encoding="utf-8"):
        """Write `content`, which is a string or an iterable of lines."""
        text = content if isinstance(content, str) else "".join(f"{line}\n" for line in content)
        self.create_path(name).write_bytes(text.encode(encoding))

    def write_files(self, contents_by_name):
        """Write bytes unchanged, a string as UTF-8, and any other value as JSON."""
        for name, content in contents_by_name.items():
            data = content if isinstance(content, str | bytes) else json.dumps(content)
            self.create_path(name).write_bytes(data if isinstance(data, bytes) else data.encode())

    def write_table(self, name="captions.csv", extra_rows=()):
        rows = [f'{image},"{text}"' for image, text in self.caption_pairs]
        self.write_text(name, ["image,caption", *rows, *extra_rows])

    def create_params(self, **overrides):
        return DatasetParams(**DEFAULT_PARAMS | overrides)

    def load(self, **overrides):
        dataset.main(self.create_params(**overrides))
        return StageOutput()

    def get_load_error(self, **overrides):
        with pytest.raises(UserError) as raised:
            self.load(**overrides)
        return str(raised.value)


@pytest.fixture
def dataset_builder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return DatasetBuilder()
