"""Seeded captions that share words, stems, synonyms and paraphrases."""

import random

import numpy as np
import pandas as pd

from guidecap.base import paths
from guidecap.images.hdf5 import FeatureOrigin, write_features
from guidecap.scoring.params import ScoreParams
from guidecap.scoring.ptb import tokenize_ptb
from stages import score

SUBJECTS = "a dog|two puppies|the little girl|a small child|a man|some guys|an elderly woman|three geese"
ACTIONS = "runs|is running|ran|jumps|is leaping|sits|are sitting down|is looking at a big ball|sleeps"
LOCATIONS = (
    "on the beach|along the shore|next to a car|beside an automobile|in front of a large house|outdoors|"
)


def generate_clause(rng):
    return " ".join(rng.choice(choices.split("|")) for choices in (SUBJECTS, ACTIONS, LOCATIONS)).strip()


def generate_caption(rng):
    clause_count = rng.choice([1, 1, 2])
    return " while ".join(generate_clause(rng) for _ in range(clause_count)).capitalize() + "."


def generate_corpus(image_count, seed=0):
    """Return (captions, references) by image id, with one to seven references per image."""
    rng = random.Random(seed)
    references = {
        image_id: [generate_caption(rng) for _ in range(rng.randint(1, 7))] for image_id in range(image_count)
    }
    captions = {image_id: generate_caption(rng) for image_id in references}
    return captions, references


def build_official_inputs(captions, references):
    """Return the tokenized (references, captions) that pycocoevalcap's `compute_score` methods take."""
    official_references = {
        image_id: [" ".join(tokenize_ptb(text)) for text in texts] for image_id, texts in references.items()
    }
    official_captions = {image_id: [" ".join(tokenize_ptb(text))] for image_id, text in captions.items()}
    return official_references, official_captions


def run_score_stage(keywords=None, language="english", features=None):
    """Add image indices to captions.parquet, write `features` (random by default), and run the stage."""
    table = pd.read_parquet(paths.CAPTIONS)
    image_indices, image_ids = table.id.factorize()
    table.assign(image=image_indices).to_parquet(paths.CAPTIONS)
    if features is None:
        features = np.random.default_rng(0).random((len(image_ids), 4), np.float32)
    write_features(paths.FEATURES, image_ids.tolist(), features, FeatureOrigin("toy", "0", "float32", False))
    score.main(ScoreParams(keywords=keywords), language)
