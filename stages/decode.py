"""Caption the validation and test images by beam search or by sampling.

For a pretrained decoder, the `decode` parameters that are null are first selected on val.
"""

import sys

import pandas as pd
import torch

from guidecap.base import paths
from guidecap.base.files import write_json
from guidecap.base.progress import log_message, track_progress
from guidecap.compute.device import find_device
from guidecap.compute.process import retain_freed_memory
from guidecap.decoders.inputs import ImageTable
from guidecap.decoders.trained import TrainedModel
from guidecap.generation.attention import AttentionMaps, compute_attention_maps
from guidecap.generation.generator import Candidate, CaptionGenerator
from guidecap.generation.params import DecodeParams
from guidecap.generation.selection import select_params
from guidecap.generation.siglip_reranker import SiglipReranker
from guidecap.images.hdf5 import read_features, read_origin
from guidecap.pretrained.hub import Checkpoint
from guidecap.semantic.guides import load_guide


def main(params: DecodeParams) -> None:
    retain_freed_memory()
    device = find_device()
    model = TrainedModel.load(paths.MODEL, device).fold_weights()
    image_table = ImageTable.load(device)
    captions = pd.read_parquet(paths.CAPTIONS, columns=["image", "id", "split", "text"])
    held_out_images = captions.drop_duplicates("image").query("split != 'train'")
    reranker = None
    reranker_features = None
    if paths.RERANK.exists():
        origin = read_origin(paths.RERANK)
        reranker_features = read_features(paths.RERANK)
        reranker = SiglipReranker(Checkpoint(origin.backbone, origin.revision), device)
    guide = load_guide(paths.GUIDE)

    def generate_candidates(generator: CaptionGenerator, split: str, count: int) -> list[list[Candidate]]:
        is_in_split = held_out_images.split == split
        image_indices = torch.tensor(held_out_images.image[is_in_split].tolist())
        split_features = None if reranker_features is None else reranker_features[is_in_split]
        candidate_lists = []
        with track_progress(f"decode: {split}", len(image_indices), "images") as advance_progress:
            for candidates in generator(image_table, image_indices, count, split_features):
                candidate_lists.append(candidates)
                advance_progress(1)
        return candidate_lists

    candidates_by_split = {}
    generator = CaptionGenerator(model, guide, params, reranker)
    if generator.is_tunable and generator.params != params:
        references = captions.query("split == 'val'").groupby("image", sort=False).text.agg(list).tolist()
        candidate_lists = generate_candidates(generator, "val", sys.maxsize)
        selection = select_params(params, candidate_lists, references, model.vocabulary, guide.keyword_spec)
        log_message(f"decode: {selection.format_summary()}")
        if selection.params.length_norm == generator.params.length_norm:  # another one changes the search too
            candidates_by_split["val"] = selection.candidates
        generator = CaptionGenerator(model, guide, selection.params, reranker)
    generator.params.save_selected()

    evidence: dict[str, list[object]] = {}
    attention_maps: dict[str, list[AttentionMaps]] = {}
    for split in "val", "test":
        is_in_split = held_out_images.split == split
        image_ids = held_out_images.id[is_in_split].tolist()
        image_indices = held_out_images.image[is_in_split].tolist()
        best_candidates = candidates_by_split.get(split) or [
            candidate for (candidate,) in generate_candidates(generator, split, 1)
        ]
        results = [
            {"image_id": image_id, "caption": candidate.caption}
            for image_id, candidate in zip(image_ids, best_candidates, strict=True)
        ]
        write_json(paths.GENERATED_CAPTIONS / f"{split}.json", results)
        evidence[split] = [
            [candidate.mean_log_probability, candidate.cosine] for candidate in best_candidates
        ]
        token_ids = [candidate.token_ids for candidate in best_candidates]
        attention_maps[split] = list(compute_attention_maps(model, image_table, image_indices, token_ids))
    write_json(paths.CONFIDENCE_INPUTS, evidence)
    if attention_maps["val"]:
        write_json(paths.ATTENTION, attention_maps)
