"""Member selection and corruption in tar shards, and memory use for Arrow and Parquet tables."""

import io
import tarfile
import tracemalloc

import pyarrow as pa
import pytest

from guidecap.base.errors import UserError
from tests.datasets.bird_samples import (
    ONE_CAPTION,
    SAMPLES,
    TABLE,
    create_images,
    encode_shard,
    index_by_bird,
    read_files,
)
from tests.datasets.file_encoders import encode_table


def test_shard_members_are_selected_by_extension(dataset_builder):
    files = {"0.tar": encode_shard(SAMPLES, ("gif", b"?"), ("de.txt", "Vogel"))}
    dataset = read_files(dataset_builder, files, image_column="png", caption_column="txt")
    assert index_by_bird(dataset, "captions") == ONE_CAPTION


@pytest.mark.parametrize("offset", [0, 1, 200, 511, 520])
def test_truncated_shard_is_rejected(dataset_builder, offset):
    shard = encode_shard(SAMPLES)
    with tarfile.open(fileobj=io.BytesIO(shard)) as archive:
        header_offset = archive.getmember("6.png").offset
    with pytest.raises(UserError, match=r"0\.tar: the file cannot be read"):
        read_files(dataset_builder, {"0.tar": shard[: header_offset + offset]})


def test_corrupt_shard_header_is_rejected(dataset_builder):
    with pytest.raises(UserError, match="bad checksum at byte"):
        read_files(dataset_builder, {"0.tar": encode_shard(SAMPLES).replace(b"6.png", b"6.pnx")})


@pytest.mark.parametrize("table_format", ["parquet", "arrow", "file.arrow"])
def test_unrelated_table_is_not_loaded(dataset_builder, table_format):
    row_count = 200_000
    table = pa.table({"id": range(row_count), "text": ["Words of some log entry"] * row_count})
    dataset_builder.create_path(f"events.{table_format}").write_bytes(encode_table(table, table_format))
    read_files(dataset_builder, TABLE)  # imports are not measured
    tracemalloc.start()
    dataset = read_files(dataset_builder, TABLE)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert index_by_bird(dataset, "captions") == ONE_CAPTION
    assert peak_bytes < 10 * row_count


def test_large_related_table_is_read_completely(dataset_builder):
    table = pa.Table.from_pylist(
        [{"image": sample.name, "caption": sample.caption} for sample in SAMPLES] * 100
    )
    dataset = read_files(dataset_builder, create_images() | {"c.parquet": encode_table(table, "parquet")})
    assert index_by_bird(dataset, "captions") == {sample.bird: [sample.caption] * 100 for sample in SAMPLES}
