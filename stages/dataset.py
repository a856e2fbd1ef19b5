"""Convert a directory of images and captions into an image table and a caption table."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq

from guidecap.base import paths
from guidecap.base.files import write_json
from guidecap.base.progress import log_message
from guidecap.datasets.context import CONTEXT_COLUMNS_KEY
from guidecap.datasets.loading import load_dataset
from guidecap.datasets.params import DatasetParams


def main(params: DatasetParams) -> None:
    shutil.rmtree(paths.EXTRACTED_IMAGES, ignore_errors=True)
    paths.EXTRACTED_IMAGES.mkdir(parents=True)
    # DVC prints a warning for an empty output directory on every command.
    (paths.EXTRACTED_IMAGES / ".keep").touch()
    dataset = load_dataset(params, paths.EXTRACTED_IMAGES)

    pq.write_table(pa.table(dataset.build_image_columns()), paths.IMAGES)
    columns = dataset.build_caption_columns()
    metadata = {CONTEXT_COLUMNS_KEY: json.dumps(params.context_columns)} if "context" in columns else None
    pq.write_table(pa.table(columns, metadata=metadata), paths.CAPTIONS)
    write_json(paths.METRICS / "dataset.json", dataset.build_metrics())
    log_message(dataset.format_summary())
