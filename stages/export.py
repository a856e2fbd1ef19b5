"""Export the model with everything that it needs to caption a new image."""

import shutil

import numpy as np
import pandas as pd

from guidecap.base import paths
from guidecap.base.progress import log_message
from guidecap.captioner.bundle import Bundle, write_bundle
from guidecap.captioner.manifest import CALIBRATION_FILE
from guidecap.captioner.outliers import OutlierDetector, sample_indices
from guidecap.captioner.params import ExportParams
from guidecap.captioner.training_sketches import SKETCH_FILES, ImageSketches
from guidecap.captioner.trust import mark_as_trusted
from guidecap.compute.device import find_device
from guidecap.decoders.trained import CUSTOM_DECODER_FILE, TrainedModel
from guidecap.generation.params import DecodeParams
from guidecap.images.hdf5 import read_features, read_origin
from guidecap.semantic.guides import load_guide


def main(params: ExportParams) -> None:
    model = TrainedModel.load(paths.MODEL, find_device())
    guide = load_guide(paths.GUIDE)
    feature_origin = read_origin(paths.FEATURES)
    reranker_origin = read_origin(paths.RERANK) if paths.RERANK.exists() else None
    paths.CAPTIONER.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(paths.CALIBRATION, paths.CAPTIONER / CALIBRATION_FILE)
    captions = pd.read_parquet(paths.CAPTIONS, columns=["image", "split", "group_label"])
    images = pd.read_parquet(paths.IMAGES).join(captions.drop_duplicates("image").set_index("image"))
    for split in SKETCH_FILES:
        signatures = images.signature[images.split == split].tolist()
        ImageSketches.from_signatures(signatures).save(paths.CAPTIONER, split)
    _export_outlier_detector(images)
    grid_origin = read_origin(paths.GRID) if model.architecture.requirements.grid_encoder else None
    write_bundle(
        paths.CAPTIONER,
        model,
        guide,
        feature_origin,
        DecodeParams.load_selected(),
        params.bundle_backbone,
        reranker_origin,
        grid_origin,
    )
    Bundle.load_directory(paths.CAPTIONER, trust_code=True)  # verify that the captioner loads
    if model.architecture.source:
        decoder_file = paths.CAPTIONER / CUSTOM_DECODER_FILE
        mark_as_trusted(decoder_file, paths.get_workspace_directory() / decoder_file)


def _export_outlier_detector(images: pd.DataFrame) -> None:
    """Fit the detector to a sample of the train and val rows of `images`."""
    indices = np.concatenate(
        [sample_indices(np.flatnonzero(images.split == split)) for split in ("train", "val")]
    )
    sample = images.iloc[indices]
    features = read_features(paths.FEATURES)[indices]
    is_train = (sample.split == "train").to_numpy()
    if detector := OutlierDetector.fit_features(features, is_train, sample.group_label.tolist()):
        detector.save(paths.CAPTIONER)
    else:
        log_message("export: there are too few distinct training images to flag out-of-distribution ones.")
