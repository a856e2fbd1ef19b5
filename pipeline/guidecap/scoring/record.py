"""The stored output of the `score` stage: each split's scored images, and the scorer's signature."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from guidecap.base import paths
from guidecap.scoring.statistics import ScoredImage
from guidecap.scoring.tokens import PTB, select_tokenizer_name

VERSION = 2  # increment it with any change that can affect a score, or that changes ScoredImage

INTERVALS_PATH = paths.SCORES / "intervals.json"
BASELINES_PATH = paths.SCORES / "baselines.json"
KEYWORDS_PATH = paths.SCORES / "keywords.json"
DEDUPLICATED_SUFFIX = "_without_duplicates"  # appended to a split's key in scores.json and intervals.json


def get_images_path(split: str) -> Path:
    return paths.SCORES / f"{split}.jsonl"


def dump_images(images: Sequence[ScoredImage]) -> bytes:
    return "".join(json.dumps(vars(image)) + "\n" for image in images).encode()


def load_images(content: bytes) -> list[ScoredImage]:
    return [ScoredImage(**json.loads(line)) for line in content.splitlines()]


def hash_references(*splits: Sequence[ScoredImage]) -> str:
    """Return a hash of each split's image ids and references that is independent of their order."""
    content = [sorted((str(image.image_id), sorted(image.references)) for image in split) for split in splits]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


def compute_signature(images: Sequence[ScoredImage]) -> str:
    """Return a string that identifies the references and the scorer. Only equal signatures are comparable."""
    tokenizer_name = select_tokenizer_name(image.references for image in images)
    meteor_variant = "en-norm" if tokenizer_name == PTB else "en"
    keywords = images[0].keyword_signature
    scorer = f"tok:{tokenizer_name}|meteor:1.5-{meteor_variant}|cider:d|keywords:{keywords}|version:{VERSION}"
    counts = sorted({len(image.references) for image in images})
    references_per_image = f"{counts[0]}-{counts[-1]}" if len(counts) > 1 else counts[0]
    return f"images:{len(images)}|refs:{references_per_image}|hash:{hash_references(images)}|{scorer}"
