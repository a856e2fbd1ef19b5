"""The `transformers` format: a complete checkpoint with the adapters merged into its weights."""

from pathlib import Path

from guidecap.export.processor_files import write_processor_files
from guidecap.export.smolvlm_tile import resolve_tile, set_tile_size
from guidecap.export.source import ExportSource
from guidecap.export.stock_model import load_merged_model, save_model


def write_transformers(directory: Path, source: ExportSource) -> None:
    model = load_merged_model(source)
    if source.is_smolvlm:
        preprocessing, _ = resolve_tile(source)
        set_tile_size(model, preprocessing.size[0])
    save_model(model, directory)
    write_processor_files(directory, source, {})
