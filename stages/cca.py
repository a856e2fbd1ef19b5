"""Fit the CCA space, embed every image in it, and measure cross-modal recall on val and test."""

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from guidecap.base import paths
from guidecap.base.files import write_csv, write_json
from guidecap.base.progress import log_message
from guidecap.compute.device import find_device
from guidecap.images.hdf5 import read_features
from guidecap.semantic.cca import Cca, TrainingPairs
from guidecap.semantic.params import CcaParams
from guidecap.semantic.retrieval import compute_chance_recall, compute_cross_modal_recall


def main(params: CcaParams) -> None:
    device = find_device()
    captions = pd.read_parquet(paths.CAPTIONS, columns=["image", "split"])
    features = read_features(paths.FEATURES)
    tfidf = sparse.load_npz(paths.BOW / "tfidf.npz")

    train_captions = captions[captions.split == "train"]
    training_pairs = TrainingPairs(features, train_captions.image.to_numpy(), tfidf[train_captions.index])
    cca = Cca(training_pairs, params, device)
    image_embeddings = cca.space.embed_images(features)
    if params.leave_out:
        image_embeddings[cca.pairs.image_indices] = cca.embed_leave_one_out()
    cca.space.save(paths.CCA)
    np.save(paths.CCA / "images.npy", image_embeddings)

    recall = {}
    chance = {}
    for split in "val", "test":
        split_captions = captions[captions.split == split]
        image_indices, caption_image_indices = np.unique(split_captions.image, return_inverse=True)
        caption_embeddings = cca.space.embed_texts(tfidf[split_captions.index])
        recall[split] = compute_cross_modal_recall(
            torch.from_numpy(image_embeddings[image_indices]).to(device),
            torch.from_numpy(caption_embeddings).to(device),
            torch.from_numpy(caption_image_indices).to(device),
        )
        chance[split] = compute_chance_recall(caption_image_indices)
    write_json(paths.METRICS / "cca.json", {"recall": recall, "chance": chance})
    correlation_rows = [
        {"dim": dimension, "correlation": round(correlation, 4)}
        for dimension, correlation in enumerate(cca.space.correlations.tolist(), 1)
    ]
    write_csv(paths.METRICS / "correlations.csv", correlation_rows)
    val_recall = recall["val"]["image_to_caption"]
    val_chance = chance["val"]["image_to_caption"]
    log_message(
        f"cca: on val, image-to-caption recall@10 is {val_recall['r10']}% (chance {val_chance['r10']}%), "
        f"and recall@1 is {val_recall['r1']}% (chance {val_chance['r1']}%)."
    )
