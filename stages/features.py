"""Embed every image with the frozen backbone, or copy the features if `grid` has already computed them."""

import os
import shutil

from guidecap.base import paths
from guidecap.images.params import FeaturesParams
from guidecap.pretrained.model_spec import ModelSpec


def main(params: FeaturesParams, *, embedding_fingerprint: str) -> None:
    is_grid_encoder = ModelSpec.load(paths.IMAGE_ENCODER_SPEC) == ModelSpec.load(paths.GRID_ENCODER_SPEC)
    if is_grid_encoder and paths.GRID_FEATURES.exists():
        if os.environ.get("LOCAL_RANK", "0") == "0":  # under torchrun, one process per machine
            shutil.copyfile(paths.GRID_FEATURES, paths.FEATURES)
        return

    # Imported lazily, so that copying the features does not import torch.
    import pandas as pd

    from guidecap.images.encoders import load_image_encoder
    from guidecap.images.extraction import OutputFiles, run_extraction_stage

    encoder = load_image_encoder(paths.IMAGE_ENCODER_SPEC)
    images = pd.read_parquet(paths.IMAGES)
    run_extraction_stage(images, encoder, params, OutputFiles(paths.FEATURES), embedding_fingerprint)
