"""Retrieve each image's nearest training captions in the CCA space."""

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from guidecap.base import paths
from guidecap.base.progress import clamp_to_available
from guidecap.compute.device import find_device
from guidecap.compute.process import retain_freed_memory
from guidecap.semantic.params import RetrieveParams
from guidecap.semantic.retrieval import find_nearest_keys
from guidecap.semantic.space import CcaSpace


def main(params: RetrieveParams) -> None:
    retain_freed_memory()
    device = find_device()
    train_captions = pd.read_parquet(paths.CAPTIONS, columns=["image", "split"]).query("split == 'train'")
    tfidf = sparse.load_npz(paths.BOW / "tfidf.npz")[train_captions.index]
    image_embeddings = torch.from_numpy(np.load(paths.CCA / "images.npy")).to(device)
    caption_embeddings = torch.from_numpy(CcaSpace.load(paths.CCA).embed_texts(tfidf)).to(device)

    caption_image_indices = None
    available_count = len(train_captions)
    if params.exclude_own:
        caption_image_indices = torch.tensor(train_captions.image.to_numpy(), dtype=torch.long, device=device)
        available_count -= int(train_captions.image.value_counts().max())
    top_k = clamp_to_available("retrieve.top", params.top, available_count)
    nearest_indices = find_nearest_keys(image_embeddings, caption_embeddings, top_k, caption_image_indices)
    np.save(paths.RETRIEVED, train_captions.index.to_numpy()[nearest_indices.cpu().numpy()])
