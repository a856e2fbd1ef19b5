"""Feature extraction embeds only the images that are missing from the store."""

import hashlib

import numpy as np
import pandas as pd
import pytest
import torch

from guidecap.base.errors import UserError
from guidecap.images.encoders import BackboneEncoder
from guidecap.images.extraction import OutputFiles, extract_features
from guidecap.images.hdf5 import read_features, read_origin
from guidecap.images.params import FeaturesParams
from guidecap.pretrained.hub import TINY_RANDOM
from tests.images.factories import create_smooth_images


@pytest.fixture
def image_table(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(20)]
    for path, image in zip(paths, create_smooth_images(20), strict=True):
        image.save(path, compress_level=1)
    hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    return pd.DataFrame({"id": [path.name for path in paths], "path": map(str, paths), "sha256": hashes})


def run_extraction(
    image_table, output_directory, precision="float32", flip=False, code_fingerprint="first", grid_side=0
):
    grid_file = output_directory / "grid.h5" if grid_side else None
    output_files = OutputFiles(output_directory / "features.h5", grid_file, grid_side)
    extract_features(
        image_table,
        BackboneEncoder.resolve(TINY_RANDOM),
        FeaturesParams(backbone=TINY_RANDOM, pyramid=False, flip=flip, precision=precision),
        torch.device("cpu"),
        output_directory / "store",
        output_files,
        code_fingerprint,
    )
    return read_features(output_files.features).copy()


def parse_embedded_counts(log):
    return [int(line.split()[1]) for line in log.splitlines()]


def test_store_is_keyed_by_content_precision_flip_and_code(image_table, tmp_path, capsys):
    subset_features = run_extraction(image_table[:15], tmp_path)
    duplicate_row = image_table[:1].assign(id="copy", path="nonexistent")
    all_features = run_extraction(pd.concat([image_table, duplicate_row]), tmp_path)
    run_extraction(image_table, tmp_path, precision="bfloat16")
    run_extraction(image_table, tmp_path, flip=True)
    run_extraction(image_table, tmp_path, code_fingerprint="edited")
    assert parse_embedded_counts(capsys.readouterr().err) == [15, 5, 20, 20, 20]
    np.testing.assert_array_equal(all_features[[*range(15), 20]], subset_features[[*range(15), 0]])


def test_image_modified_after_hashing_is_rejected(image_table, tmp_path, capsys):
    image_path = tmp_path / "17.png"
    original_content = image_path.read_bytes()
    create_smooth_images(1)[0].save(image_path)
    with pytest.raises(UserError, match=r"17\.png: the file has changed .* Run `dvc repro` again"):
        run_extraction(image_table, tmp_path)
    image_path.write_bytes(original_content)
    run_extraction(image_table, tmp_path)
    assert "4 images to embed, 16 in the store" in capsys.readouterr().err


def test_row_with_a_flipped_bit_is_recomputed(image_table, tmp_path, capsys):
    expected = run_extraction(image_table, tmp_path)
    (store_file,) = (tmp_path / "store").glob("*.sqlite")
    row = expected[3].tobytes()
    corrupt_row = bytearray(row)
    corrupt_row[100] ^= 1
    # Every occurrence: without secure_delete, SQLite leaves stale copies of a row in a page that it splits.
    store_file.write_bytes(store_file.read_bytes().replace(row, corrupt_row))
    np.testing.assert_array_equal(run_extraction(image_table, tmp_path), expected)
    assert "1 images to embed, 19 in the store" in capsys.readouterr().err
    assert read_origin(tmp_path / "features.h5").device == "cpu"


def test_grid_extraction_also_caches_the_features(image_table, tmp_path, capsys):
    expected = run_extraction(image_table, tmp_path, grid_side=2)
    np.testing.assert_array_equal(run_extraction(image_table, tmp_path), expected)
    run_extraction(image_table, tmp_path, grid_side=2)
    run_extraction(image_table, tmp_path, grid_side=1)
    assert parse_embedded_counts(capsys.readouterr().err) == [20, 0, 0, 20]
    assert read_features(tmp_path / "grid.h5").shape == (20, 1, 16)
