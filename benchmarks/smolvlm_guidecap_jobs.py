"""guidecap's implementation of the `decoder=smolvlm` benchmarks. Loading is never timed."""

from pathlib import Path
from typing import Any

# Imported first, because it configures the process before torch loads.
from benchmarks.guidecap_jobs import DEVICE, load_config, resolve_smolvlm_encoder

# isort: split
import numpy as np
import torch

from benchmarks.jobs import Job, Measurements, run_requested_job, time_call
from benchmarks.synthetic_data import (
    BEAM_WIDTH,
    SMOLVLM_CAPTIONS,
    SMOLVLM_IMAGE_COUNT,
    SMOLVLM_TOKEN_COUNT,
    BenchmarkData,
    list_search_batch_sizes,
)
from guidecap.captioner.images import build_image_table
from guidecap.compute.device import find_dtype
from guidecap.compute.process import retain_freed_memory
from guidecap.decoders.architecture import Architecture
from guidecap.decoders.inputs import Corpus
from guidecap.decoders.pretrained_decoder import UNPOOLED_GRID_SIDE
from guidecap.generation.beam import BeamSearch
from guidecap.images.backbone import Backbone, Embedding
from guidecap.images.inputs import open_image
from guidecap.pretrained.hub import SMOLVLM, Checkpoint
from guidecap.pretrained.tokenizer import ChatTokenizer
from guidecap.semantic.guides import NoGuide
from guidecap.text.corpus import END, Vocabulary
from guidecap.training.trainer import Trainer


def create_backbone(precision: str) -> Backbone:
    dtype = find_dtype(precision, DEVICE)
    return Backbone(resolve_smolvlm_encoder(), DEVICE, dtype, grid_side=UNPOOLED_GRID_SIDE)


def create_random_embeddings(image_count: int) -> list[Embedding]:
    """Return embeddings with the shapes that the vision encoder produces."""
    network = resolve_smolvlm_encoder().build_network(pyramid=False, needs_map=True).to("meta")
    tokens, _ = network.float()(torch.empty(1, 3, *network.preprocessing.size, device="meta"))
    grids = np.random.default_rng(0).normal(size=(image_count, *tokens.shape[1:])).astype(np.float16)
    return [Embedding(grid.mean(0, np.float32), grid) for grid in grids]


def create_trainer(embeddings: list[Embedding], precision: str) -> tuple[Trainer, Vocabulary]:
    config = load_config({"train.precision": precision})
    checkpoint = Checkpoint.resolve_reference(SMOLVLM)
    tokenizer = ChatTokenizer(checkpoint)
    tokenized_captions = tokenizer.tokenize_captions(SMOLVLM_CAPTIONS * len(embeddings))
    image_indices = np.arange(len(embeddings)).repeat(len(SMOLVLM_CAPTIONS))
    vocabulary, captions = Vocabulary.fit_byte_level(
        tokenized_captions, image_indices, tokenizer.list_tokens()
    )
    image_table, _ = build_image_table(embeddings, NoGuide(), DEVICE)
    corpus = Corpus(image_table, captions, captions, len(vocabulary.tokens))
    block = config.decoders["smolvlm"] | {"guide": "none"}  # the peer's prompt has no guide
    architecture = Architecture.resolve_block(block, Path("decoders"))
    return Trainer(corpus, architecture.attach_checkpoint(checkpoint), config.train), vocabulary


def time_training(data: BenchmarkData, precision: str) -> Measurements:
    """Time one pass of the vision encoder, and two epochs."""
    backbone = create_backbone(precision)
    image_paths = data.select_image_paths(256 if DEVICE.type == "cuda" else 2 * SMOLVLM_IMAGE_COUNT)
    list(backbone.embed_images(image_paths[:1], open_image))  # warm-up
    embeddings: list[Any] = []

    def embed_images() -> None:
        embeddings.extend(embedding for _, embedding in backbone.embed_images(image_paths, open_image))

    encoding_seconds = time_call(embed_images)["seconds"]
    trainer, _ = create_trainer(embeddings, precision)
    training_seconds = time_call(lambda: [trainer.train_epoch(epoch) for epoch in (1, 2)])["seconds"]
    total_seconds = encoding_seconds + training_seconds
    return {
        "seconds": total_seconds,
        "count": len(image_paths),
        "fraction in the vision encoder": encoding_seconds / total_seconds,
    }


def time_search(data: BenchmarkData, batching: str) -> Measurements:
    """Time a model that never emits the end token, so that every beam is full at every step."""
    batch_sizes = list_search_batch_sizes(data, batching, DEVICE.type == "cuda")
    trainer, vocabulary = create_trainer(create_random_embeddings(max(batch_sizes)), "float32")
    decoder = trainer.decoder.eval()
    original_step = decoder.step
    decoder.fold_weights()

    def step_without_end_token(*arguments: torch.Tensor) -> tuple[torch.Tensor, object]:
        logits, cache = original_step(*arguments)
        logits[:, END] = -1e4
        return logits, cache

    vars(decoder)["step"] = step_without_end_token
    config = load_config(
        {"decode.beam": BEAM_WIDTH, "decode.max_length": SMOLVLM_TOKEN_COUNT, "decode.length_norm": "none"}
    )
    search = BeamSearch(vocabulary, config.decode)

    def search_batch(batch_size: int) -> None:
        search(decoder, trainer.corpus.images.select_images(torch.arange(batch_size, device=DEVICE)))

    if DEVICE.type == "cuda":
        search_batch(batch_sizes[0])  # warm-up
    return time_call(lambda: list(map(search_batch, batch_sizes)), sum(batch_sizes))


JOBS: list[Job] = [time_training, time_search]

if __name__ == "__main__":
    retain_freed_memory()
    run_requested_job(JOBS)
