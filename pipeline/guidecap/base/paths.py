"""The locations of guidecap's files. A project's paths are relative to the project directory."""

import fnmatch
import os
import re
from pathlib import Path

from guidecap.base.errors import UserError

PACKAGE = Path(__file__).resolve().parents[1]
# Contains stages/, dvc.yaml and docs/: inside the package in a wheel, and two levels above it in a clone.
BUNDLE = PACKAGE / "bundle" if (PACKAGE / "bundle").is_dir() else PACKAGE.parents[1]

PARAMS = Path("params.yaml")
MODEL_LOCK = Path("models.lock")  # the commit of each model that params.yaml names by a branch or tag
CORRECTIONS = Path("corrections.jsonl")
CORRECTIONS_JOURNAL = Path(".corrections/journal.jsonl")  # a copy that git ignores, and so never reverts
DECODERS = Path("decoders")  # custom decoders
METRICS = Path("metrics")
DATA = Path("data")
CAPTIONER = DATA / "captioner"
REPORT = DATA / "report.html"
CROSSVAL = DATA / "crossval"  # not a stage output: one directory per result of `guidecap crossval`

OUT = DATA / "out"  # DVC deletes an output before it runs the stage, so outputs are separate from user files
CODE = OUT / "code"  # one code fingerprint per stage
# The decoder's requirements, which `check` records. One file each: a stage depends on those it reads.
REQUIREMENTS = OUT / "requirements"
CHECKPOINT_SPEC = REQUIREMENTS / "checkpoint.json"
TOKENIZER_SPEC = REQUIREMENTS / "tokenizer.json"
IMAGE_ENCODER_SPEC = REQUIREMENTS / "image_encoder.json"
GRID_ENCODER_SPEC = REQUIREMENTS / "grid_encoder.json"
RERANKER_SPEC = REQUIREMENTS / "reranker.json"
GRID_SIDE = REQUIREMENTS / "grid_side.json"
REINFORCE_EPOCHS = REQUIREMENTS / "reinforce_epochs.json"
# One row per image in any split, sorted by id: `id`, `path`, `sha256`. The id is COCO's integer if the
# dataset has one, otherwise the file name. Every per-image array in the project has this order.
IMAGES = OUT / "images.parquet"
# One row per caption, sorted by image: `image` (its row in IMAGES), `id`, `split` (train, val, test), `text`.
CAPTIONS = OUT / "captions.parquet"
EXTRACTED_IMAGES = OUT / "drawn"  # from tables and shards, or generated for the demo; otherwise empty
GRID = OUT / "grid/grid.h5"  # only for a decoder that reads grids: (image_count, tokens, width) in float16
GRID_FEATURES = OUT / "grid/features.h5"  # from the same forward pass of the backbone
FEATURES = OUT / "features.h5"
RERANK = OUT / "rerank/rerank.h5"  # only with decode.rerank_model: its features of the val and test images
TEXT = OUT / "text"
BOW = OUT / "bow"
CCA = OUT / "cca"
RETRIEVED = OUT / "retrieved.npy"  # (image_count, retrieve.top) row indices of CAPTIONS, nearest first
GUIDE_VECTORS = OUT / "guides.npz"
GUIDE = OUT / "guider"  # what the guide needs to compute vectors for new images
TRAINED = OUT / "trained"
MODEL = OUT / "model"  # the output of `reinforce`, which may equal TRAINED
GENERATED_CAPTIONS = OUT / "captions"  # val.json and test.json, in COCO's results format
# Per split, in the order of those results: the inputs of each caption's confidence, and its attention maps.
CONFIDENCE_INPUTS = GENERATED_CAPTIONS / "evidence.json"
ATTENTION = GENERATED_CAPTIONS / "attention.json"  # only for a decoder that provides attention maps
SCORES = OUT / "scores"
CALIBRATION = SCORES / "calibration.json"
MONITOR = OUT / "live"  # not a stage output: one directory per training run, for monitoring

# File and directory names that no stage reads: hidden files, and the other patterns of .dvcignore.
IGNORED_PATTERNS = (".*", "__pycache__", "*.pyc", "Thumbs.db", "#*#", "*~", "~$*", "__MACOSX")
is_ignored_name = re.compile("|".join(map(fnmatch.translate, IGNORED_PATTERNS))).match


def find_project_directory() -> Path:
    """Return the nearest directory that contains `.dvc/`, from the working directory upward."""
    for directory in Path.cwd(), *Path.cwd().parents:
        if (directory / ".dvc").is_dir():
            return directory
    raise UserError(
        f"{Path.cwd()} is not in a DVC project", hint="Run this in the directory that contains dvc.yaml."
    )


def validate_project_path(project_directory: Path) -> None:
    """Raise `UserError` if the absolute path of `project_directory` contains a brace."""
    absolute_path = project_directory.resolve()
    if re.search("[{}]", str(absolute_path)):  # DVC's progress bar uses the cache path as a format string
        raise UserError(
            "DVC fails under a directory with { or } in its name", location=absolute_path, hint="Rename it."
        )


def get_workspace_directory() -> Path:
    """Return the project directory in which DVC was started, even inside an experiment's temporary copy."""
    return Path(os.environ.get("DVC_ROOT", "."))


def get_store_directory(project_directory: Path | None = None) -> Path:
    """Return the directory of the cached features and checkpoints that persist between runs."""
    default_directory = (project_directory or get_workspace_directory()) / ".store"
    return Path(os.environ.get("GUIDECAP_STORE") or default_directory)


def get_user_cache_directory() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("GUIDECAP_CACHE") or user_cache_path("guidecap")).absolute()
