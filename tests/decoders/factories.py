"""Factories of small seeded decoders and corpora."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from guidecap.decoders.architecture import Architecture
from guidecap.decoders.inputs import Corpus, ImageTable, Sizes
from guidecap.decoders.prompts import TermPrompt
from guidecap.decoders.trained import TrainedModel
from guidecap.pretrained.hub import TINY_RANDOM, Checkpoint
from guidecap.semantic.guide_vectors import GuideVectors
from guidecap.text.corpus import EncodedCaptions, Vocabulary
from guidecap.training.optimizers import get_trainable_parameters
from tests.defaults import load_config

CPU = torch.device("cpu")
FEATURE_WIDTH = 12
GUIDE_TERMS = ["a", "red", "Puma", "été", "shoe", "multicolored"]
GUIDE_WIDTH = len(GUIDE_TERMS)
GRID_SHAPE = (3, 32)  # tokens, width
CUSTOM_DECODER_DIRECTORY = Path(__file__).with_name("custom")  # models that use only the public interface


def create_architecture(name, hidden=8, **overrides):
    """Return the architecture of a custom decoder file, or of a block in params.yaml at a small size."""
    if (CUSTOM_DECODER_DIRECTORY / f"{name}.py").exists():
        block = {"model": name, "guide": "embedding", "lr": 0.01}
        return Architecture.resolve_block(block, CUSTOM_DECODER_DIRECTORY)
    block = load_config().decoders[name]
    if name == "smolvlm":
        architecture = Architecture.resolve_block(
            block | {"checkpoint": TINY_RANDOM} | overrides, CUSTOM_DECODER_DIRECTORY
        )
        return architecture.attach_checkpoint(Checkpoint.resolve_reference(TINY_RANDOM))
    return Architecture.resolve_block(block | {"hidden": hidden} | overrides, CUSTOM_DECODER_DIRECTORY)


def get_guide_width(architecture):
    return GUIDE_WIDTH if architecture.params.guide in ("embedding", "retrieval", "keywords") else 0


def create_image_table(architecture, image_count, seed=0, device=CPU):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(image_count, FEATURE_WIDTH)).astype(np.float32)
    guides = rng.normal(size=(image_count, get_guide_width(architecture))).astype(np.float32)
    grids = None
    if architecture.requirements.grid_side:
        grids = np.tile(features, 8).reshape(image_count, *GRID_SHAPE).astype(np.float16)
    guide_vectors = replace(GuideVectors.from_dense(guides), terms=GUIDE_TERMS[: guides.shape[1]])
    return ImageTable(features, guide_vectors, device, grids)


def create_model(
    architecture, vocabulary_size, seed=0, member_count=1, length_statistics=(3.0, 1.0), weight_std=0.6
):
    """Return a model with random weights. `length_statistics` is the mean and the standard deviation."""
    torch.manual_seed(seed)
    sizes = Sizes(vocabulary_size, FEATURE_WIDTH, get_guide_width(architecture), *GRID_SHAPE)
    decoders = [architecture.build_decoder(sizes).eval() for _ in range(member_count)]
    for decoder in decoders:
        for parameter in get_trainable_parameters(decoder):
            torch.nn.init.normal_(parameter, std=weight_std)
        if isinstance(getattr(decoder, "guide_prompt", None), TermPrompt):
            decoder.guide_prompt.set_terms(decoder.encode_texts(GUIDE_TERMS))
        if hasattr(decoder, "feature_mean"):
            decoder.feature_mean.normal_()
        if hasattr(decoder, "feature_scale"):
            decoder.feature_scale.fill_(0.7)
            decoder.guide_scale.fill_(2)
    vocabulary = Vocabulary([f"w{token_id}" for token_id in range(vocabulary_size)], *length_statistics)
    return TrainedModel("toy", architecture, sizes, vocabulary, decoders)


def create_corpus(architecture, image_count=360, device=CPU):
    """Return a corpus whose captions encode the signs of three features, then have 0 to 2 filler tokens."""
    image_table = create_image_table(architecture, image_count, device=device)
    rng = np.random.default_rng(1)
    is_positive = image_table.features[:, :3].cpu() > 0
    sign_token_ids = (1 + 2 * torch.arange(3) + is_positive).tolist()
    sequences = [token_ids + [7] * rng.integers(3) for token_ids in sign_token_ids]
    train_count = image_count * 5 // 6
    train = EncodedCaptions.pack_sequences(sequences[:train_count], range(train_count))
    val = EncodedCaptions.pack_sequences(sequences[train_count:], range(train_count, image_count))
    return Corpus(image_table, train, val, vocabulary_size=8)
