"""Encode each image as a grid of tokens if the decoder requires one. Otherwise write an empty directory."""

from guidecap.base import paths
from guidecap.base.files import prepare_optional_output, read_json
from guidecap.images.params import FeaturesParams


def main(params: FeaturesParams, *, embedding_fingerprint: str) -> None:
    for output_file in paths.GRID, paths.GRID_FEATURES:
        prepare_optional_output(output_file)
    grid_side = read_json(paths.GRID_SIDE)
    if not grid_side:
        return

    # Imported lazily, so that a decoder without a grid does not import torch.
    import pandas as pd

    from guidecap.images.encoders import load_image_encoder
    from guidecap.images.extraction import OutputFiles, run_extraction_stage

    encoder = load_image_encoder(paths.GRID_ENCODER_SPEC)
    images = pd.read_parquet(paths.IMAGES)
    output_files = OutputFiles(paths.GRID_FEATURES, paths.GRID, grid_side)
    run_extraction_stage(images, encoder, params, output_files, embedding_fingerprint)
