"""Write a stage's synthetic inputs to the working directory, for benchmarks/scale.py."""

import csv
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from ruamel.yaml import YAML

from benchmarks.synthetic_data import FEATURE_WIDTH, TOPIC_COUNT, generate_token_sequences
from guidecap.base import paths
from guidecap.base.files import read_yaml
from guidecap.images.hdf5 import FeatureOrigin, write_features
from guidecap.images.params import VGG16
from guidecap.pretrained.hub import PINNED_COMMITS, TINY_RANDOM
from guidecap.studies.definition import apply_overrides
from guidecap.text.corpus import EncodedCaptions

VOCABULARY_SIZE = 10_000
TRAIN_CAPTION_COUNT = 12_000  # the size of the epoch that `train` is timed on
PARAMS_OVERRIDES = {
    "dataset.path": "photos",
    "features.backbone": TINY_RANDOM,
    "text.min_count": 1,
    "bow.size": 5000,
    "cca.dim": 500,
    "decoders.ret-glstm.hidden": 512,
    "train.epochs": 1,
}


def write_dataset(image_count: int) -> None:
    """Write images, captions and params.yaml. Val and test each get COCO's fraction, 5,000 in 123,287."""
    rng = np.random.default_rng(0)
    Path("photos").mkdir()
    for index in range(image_count):
        pixels = rng.integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"photos/{index:07}.jpg")

    image_indices = np.arange(image_count).repeat(5)
    token_ids, lengths = generate_token_sequences(image_indices % TOPIC_COUNT, VOCABULARY_SIZE, rng)
    tokens = np.array([f"w{token_id}" for token_id in range(VOCABULARY_SIZE + 1)], object)
    captions = np.split(tokens[token_ids], lengths.cumsum()[:-1])
    held_out_count = image_count * 5000 // 123_287
    train_count = image_count - 2 * held_out_count
    splits = ["val"] * held_out_count + ["test"] * held_out_count + ["train"] * train_count
    with Path("photos/captions.csv").open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["image", "split", "caption"])
        for index, caption_tokens in zip(image_indices.tolist(), captions, strict=True):
            writer.writerow([f"{index:07}.jpg", splits[index], " ".join(caption_tokens[:-1])])
    YAML(typ="safe").dump(apply_overrides(read_yaml(paths.PARAMS), PARAMS_OVERRIDES), paths.PARAMS)
    paths.DATA.mkdir()


def replace_features(image_count: int) -> None:
    """Replace the tiny backbone's features with synthetic features of VGG's width."""
    rng = np.random.default_rng(0)
    topic_centers = rng.standard_normal((TOPIC_COUNT, FEATURE_WIDTH), np.float32)
    feature_rows = (
        np.maximum(topic_centers[index % TOPIC_COUNT] + rng.standard_normal(FEATURE_WIDTH, np.float32), 0)
        for index in range(image_count)
    )
    image_ids = pd.read_parquet(paths.IMAGES).id.tolist()
    origin = FeatureOrigin(VGG16, PINNED_COMMITS[f"timm/{VGG16}"], "float32", pyramid=False)
    write_features(paths.FEATURES, image_ids, feature_rows, origin)


def subsample_captions(train_count: int) -> None:
    """Keep `train_count` train captions, and a tenth as many for val, spread evenly over the images."""
    for file_name, caption_count in ("train.npz", train_count), ("val.npz", train_count // 10):
        captions = EncodedCaptions.load(paths.TEXT / file_name)
        lengths = captions.lengths[:caption_count]
        caption_indices = np.linspace(0, len(captions) - 1, len(lengths), dtype=int)
        subsample = EncodedCaptions(captions.token_ids, lengths, captions.image_indices[caption_indices])
        subsample.save(paths.TEXT / file_name)


def main(stage_name: str, image_count: int) -> None:
    match stage_name:
        case "dataset":
            write_dataset(image_count)
        case "text":
            replace_features(image_count)
        case "train":
            subsample_captions(TRAIN_CAPTION_COUNT)
        case _:
            raise ValueError(f"Stage {stage_name} has no synthetic inputs.")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
