"""guidecap's implementation of each benchmark, with the parameters of params.yaml."""

import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from guidecap.compute.process import configure_process, retain_freed_memory

configure_process()  # before torch is imported, as in a stage

# ruff: noqa: E402
import numpy as np
import pandas as pd
import torch

from benchmarks.jobs import Job, Measurements, run_requested_job, time_call
from benchmarks.synthetic_data import (
    BATCH_SIZE,
    BEAM_WIDTH,
    GRID_SHAPE,
    RETRIEVED_COUNT,
    SEARCH_STEP_COUNT,
    BenchmarkData,
    compute_column_correlations,
)
from guidecap.base.files import hash_file, read_yaml
from guidecap.compute.device import find_device, find_dtype
from guidecap.compute.kernels import linear
from guidecap.config.schema import Config, validate_config
from guidecap.decoders.architecture import Architecture
from guidecap.decoders.inputs import Corpus, ImageTable
from guidecap.decoders.pretrained_decoder import UNPOOLED_GRID_SIDE
from guidecap.decoders.trained import TrainedModel
from guidecap.generation.generator import CaptionGenerator
from guidecap.generation.params import DecodeParams
from guidecap.images.backbone import Backbone
from guidecap.images.encoders import BackboneEncoder, SmolVlmEncoder
from guidecap.images.extraction import OutputFiles, extract_features
from guidecap.images.inputs import open_image
from guidecap.images.params import VGG16
from guidecap.pretrained.hub import SIGLIP2, SMOLVLM
from guidecap.semantic.cca import Cca, TrainingPairs
from guidecap.semantic.guide_vectors import GuideVectors
from guidecap.semantic.guides import NoGuide, sum_tfidf_rows
from guidecap.semantic.retrieval import find_nearest_keys
from guidecap.semantic.space import normalize_rows
from guidecap.studies.definition import apply_overrides
from guidecap.text.corpus import END, EncodedCaptions, Vocabulary
from guidecap.training.trainer import Trainer

DEVICE = find_device()
CAPTIONS_PER_EPOCH = 30_000


def load_config(overrides: dict[str, Any]) -> Config:
    return validate_config(apply_overrides(read_yaml(Path("params.yaml")), overrides))


def get_vgg_encoder(data: BenchmarkData) -> BackboneEncoder:
    """Return VGG-16 with the random weights in `data`."""
    return BackboneEncoder(VGG16, "random", data.directory / "vgg.safetensors")


def resolve_architecture(data: BenchmarkData, decoder_name: str) -> Architecture:
    """Return the decoder's architecture, with at least the hidden size of `data`."""
    block = load_config({}).decoders[decoder_name]
    hidden_size = max(block["hidden"], data.size.hidden_size)
    return Architecture.resolve_block(block | {"hidden": hidden_size}, Path("decoders"))


def create_model(data: BenchmarkData, decoder_name: str, trainer: Trainer) -> TrainedModel:
    vocabulary = Vocabulary(list(map(str, range(data.size.vocabulary_size))), 11.5, 3.7)
    architecture = resolve_architecture(data, decoder_name)
    return TrainedModel(decoder_name, architecture, trainer.corpus.sizes, vocabulary, [trainer.decoder])


def create_generator(
    data: BenchmarkData, decoder_name: str, trainer: Trainer, params: DecodeParams
) -> CaptionGenerator:
    return CaptionGenerator(create_model(data, decoder_name, trainer), NoGuide(), params)


def create_trainer(
    data: BenchmarkData,
    decoder_name: str,
    precision: str,
    device: torch.device = DEVICE,
    caption_count: int = CAPTIONS_PER_EPOCH,
) -> Trainer:
    config = load_config({"train.precision": precision, "train.batch": BATCH_SIZE, "train.epochs": 8})
    architecture = resolve_architecture(data, decoder_name)
    image_table = _create_image_table(data, architecture, device)
    # `token_ids` contains the whole vocabulary, but an epoch reads only the first `caption_count` captions.
    token_ids = np.concatenate([data.load_array("token_ids"), np.arange(data.size.vocabulary_size)[::-1]])
    lengths = data.load_array("lengths")[:caption_count]
    image_indices = data.load_array("image_indices")[:caption_count]
    captions = EncodedCaptions(token_ids, lengths, image_indices)
    corpus = Corpus(image_table, captions, captions, data.size.vocabulary_size)
    return Trainer(corpus, architecture, config.train)


def _create_image_table(data: BenchmarkData, architecture: Architecture, device: torch.device) -> ImageTable:
    features = data.load_array("features")
    image_count = len(features)
    grids = None
    if architecture.requirements.grid_side:  # SigLIP's shape; all images share one grid to save memory
        grid = np.resize(features[:50], GRID_SHAPE).astype(np.float16)
        grids = np.broadcast_to(grid, (image_count, *GRID_SHAPE))
        features = features[:, : GRID_SHAPE[1]].copy()
    if architecture.params.guide == "embedding":
        guide_vectors = GuideVectors.from_dense(data.load_array("caption_embeddings")[:image_count])
    elif architecture.params.guide == "retrieval":
        caption_indices = np.random.default_rng(0).integers(image_count, size=(image_count, RETRIEVED_COUNT))
        guide_vectors = sum_tfidf_rows(data.load_tfidf(), caption_indices)
    else:
        guide_vectors = GuideVectors.create_empty(image_count)
    return ImageTable(features, guide_vectors, device, grids)


def time_matrix_product(data: BenchmarkData, precision: str) -> Measurements:
    """Measure the machine's peak throughput, in GFLOP."""
    matrix = torch.randn(2048, 2048, device=DEVICE).to(find_dtype(precision, DEVICE))
    linear(matrix, matrix)  # warm-up
    repeat_count = 20
    gigaflop_count = repeat_count * 2 * 2048**3 / 1e9
    return time_call(
        lambda: [float(linear(matrix, matrix)[0, 0]) for _ in range(repeat_count)], gigaflop_count
    )


def time_features(data: BenchmarkData, precision: str) -> Measurements:
    """Time image files to HDF5 with an empty store. As in the baselines, loading the network is excluded."""
    image_paths = data.select_image_paths(128 if DEVICE.type == "cpu" else data.size.image_file_count)
    backbone = Backbone(get_vgg_encoder(data), DEVICE, find_dtype(precision, DEVICE))
    list(backbone.embed_images(image_paths[:1], open_image))  # warm-up
    with mock.patch("guidecap.images.extraction.Backbone", return_value=backbone):
        return _time_extraction(data, image_paths, precision)


def resolve_smolvlm_encoder() -> SmolVlmEncoder:
    """Return the vision encoder with the options of params.yaml's `smolvlm` block."""
    requirements = Architecture.resolve_block(
        load_config({}).decoders["smolvlm"], Path("decoders")
    ).requirements
    spec = requirements.grid_encoder or requirements.image_encoder
    return SmolVlmEncoder.resolve(SMOLVLM, None, **spec.options)


def time_vision_encoder(data: BenchmarkData, network_name: str, precision: str) -> Measurements:
    """Time image files to features and grids, by default with four batches per core."""
    encoder = BackboneEncoder.resolve(SIGLIP2) if network_name == "siglip" else resolve_smolvlm_encoder()
    backbone = Backbone(encoder, DEVICE, find_dtype(precision, DEVICE), grid_side=UNPOOLED_GRID_SIDE)
    image_paths = data.select_image_paths(4 * backbone.batch_size * torch.get_num_threads())
    list(backbone.embed_images(image_paths[:1], open_image))  # warm-up
    return time_call(lambda: list(backbone.embed_images(image_paths, open_image)), len(image_paths))


def extract_all_features(data: BenchmarkData) -> Measurements:
    """Return no measurements, so that the caller times the whole process."""
    _time_extraction(data, data.image_paths, "auto")
    return {}


def _time_extraction(data: BenchmarkData, image_paths: list[Path], precision: str) -> Measurements:
    params = load_config({"features.precision": precision}).features
    hashes = list(map(hash_file, image_paths))
    images = pd.DataFrame({"id": range(len(image_paths)), "path": map(str, image_paths), "sha256": hashes})
    encoder = get_vgg_encoder(data)
    with tempfile.TemporaryDirectory() as temporary_directory:
        store_directory = Path(temporary_directory)
        output_files = OutputFiles(store_directory / "features.h5")
        return time_call(
            lambda: extract_features(
                images, encoder, params, DEVICE, store_directory, output_files, code_fingerprint=""
            ),
            len(image_paths),
        )


def time_training(data: BenchmarkData, decoder_name: str, precision: str) -> Measurements:
    trainer = create_trainer(data, decoder_name, precision)
    trainer.train_epoch(1)  # not timed, because it compiles kernels
    return time_call(lambda: trainer.train_epoch(2), CAPTIONS_PER_EPOCH)


def time_search(data: BenchmarkData, decoder_name: str) -> Measurements:
    """Time a model that never emits the end token, so that every beam is full at every step."""
    trainer = create_trainer(data, decoder_name, "auto")
    bias_name = "output_bias" if decoder_name == "transformer" else "output.bias"
    trainer.decoder.get_parameter(bias_name).data[END] = -1e4
    config = load_config({"decode.beam": BEAM_WIDTH, "decode.max_length": SEARCH_STEP_COUNT - 1})
    params = config.decode.model_copy(update={"length_norm": "none"})
    generator = create_generator(data, decoder_name, trainer, params)
    image_indices = torch.arange(1000)
    list(generator(trainer.corpus.images, image_indices[:1]))  # warm-up
    return time_call(lambda: list(generator(trainer.corpus.images, image_indices)), len(image_indices))


def time_cca(data: BenchmarkData) -> Measurements:
    """Also save the canonical correlations, which the baseline compares with its result."""
    features = data.load_array("features")
    image_indices = data.load_array("image_indices")
    tfidf = data.load_tfidf()
    params = load_config({"cca.dim": data.size.cca_dimension, "cca.ridge": 1.0}).cca
    spaces = []

    def fit_space() -> None:
        spaces.append(Cca(TrainingPairs(features, image_indices, tfidf), params, DEVICE).space)

    measurements = time_call(fit_space)
    (space,) = spaces
    image_variates = (normalize_rows(features) @ space.image_projection)[image_indices]
    text_variates = space.compute_text_variates(tfidf)
    np.save(data.directory / "correlations", compute_column_correlations(image_variates, text_variates))
    return measurements


def time_retrieval(data: BenchmarkData) -> Measurements:
    keys = torch.from_numpy(data.load_array("caption_embeddings")).to(DEVICE)
    queries = keys[: data.size.image_count]
    return time_call(lambda: find_nearest_keys(queries, keys, RETRIEVED_COUNT).cpu(), len(queries))


JOBS: list[Job] = [
    time_matrix_product,
    time_features,
    time_vision_encoder,
    extract_all_features,
    time_training,
    time_search,
    time_cca,
    time_retrieval,
]

if __name__ == "__main__":
    if sys.argv[2] != time_cca.__name__:  # as in the stages
        retain_freed_memory()
    run_requested_job(JOBS)
