"""Embed the val and test images with the reranking model, if one is configured."""

from guidecap.base import paths
from guidecap.base.files import prepare_optional_output
from guidecap.base.schema import Precision
from guidecap.pretrained.model_spec import ModelSpec


def main(precision: Precision, *, embedding_fingerprint: str) -> None:
    prepare_optional_output(paths.RERANK)
    model_reference = ModelSpec.load(paths.RERANKER_SPEC).pinned_reference
    if not model_reference:
        return

    # Imported lazily, so that a run without a reranker does not import torch.
    import pandas as pd

    from guidecap.images.encoders import load_image_encoder
    from guidecap.images.extraction import OutputFiles, run_extraction_stage
    from guidecap.images.params import FeaturesParams

    held_out_indices = pd.read_parquet(paths.CAPTIONS).query("split != 'train'").image.unique()
    params = FeaturesParams(backbone=model_reference, pyramid=False, precision=precision)
    images = pd.read_parquet(paths.IMAGES).iloc[held_out_indices]
    encoder = load_image_encoder(paths.RERANKER_SPEC)
    run_extraction_stage(images, encoder, params, OutputFiles(paths.RERANK), embedding_fingerprint)
