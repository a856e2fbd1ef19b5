"""models.lock: the commit of each pretrained model that params.yaml names by a branch or tag.

`check` resolves a reference once, and passes `name@commit` to the other stages in files that DVC tracks.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from guidecap.base import paths
from guidecap.base.atomic import write_bytes_atomically
from guidecap.base.errors import UserError
from guidecap.base.files import parse_yaml
from guidecap.decoders.requirements import Requirements
from guidecap.generation.params import DecodeParams
from guidecap.images.params import FeaturesParams
from guidecap.images.repositories import find_repository
from guidecap.pretrained.hub import (
    COMMIT_HASH,
    PINNED_COMMITS,
    SIGLIP,
    SIGLIP2,
    TINY_RANDOM,
    resolve_commit,
    split_revision,
)
from guidecap.pretrained.local_checkpoints import (
    compute_directory_digest,
    is_local_reference,
    resolve_directory,
)
from guidecap.pretrained.model_spec import ModelSpec

LOCK_FILE_HEADER = """\
# The commit of each pretrained model that params.yaml names without one. Commit this file to git.
# To move a model to its latest revision, delete its line and run `dvc repro`.
"""
MODEL_SPEC_FILES = (
    paths.CHECKPOINT_SPEC,
    paths.TOKENIZER_SPEC,
    paths.IMAGE_ENCODER_SPEC,
    paths.GRID_ENCODER_SPEC,
    paths.RERANKER_SPEC,
)


def select_models(
    requirements: Requirements, features: FeaturesParams, decode: DecodeParams, language: str = "english"
) -> dict[Path, ModelSpec]:
    """Map each of `MODEL_SPEC_FILES` to the model that `requirements` and the parameters select.

    `language` is that of the captions.
    """
    encoder = requirements.image_encoder
    encoder = encoder.model_copy(update={"reference": encoder.reference or features.backbone})
    reranker = decode.rerank_model
    if reranker == "auto":
        needs_multilingual_model = requirements.reranker == SIGLIP and language != "english"
        reranker = SIGLIP2 if needs_multilingual_model else requirements.reranker
    return {
        paths.CHECKPOINT_SPEC: ModelSpec(family="checkpoint", reference=requirements.checkpoint),
        paths.TOKENIZER_SPEC: requirements.tokenizer,
        paths.IMAGE_ENCODER_SPEC: encoder,
        paths.GRID_ENCODER_SPEC: requirements.grid_encoder or encoder,
        paths.RERANKER_SPEC: ModelSpec(family="backbone", reference=reranker if decode.rerank != 0 else None),
    }


def pin_models(lock_file: Path, specs: Mapping[Path, ModelSpec]) -> dict[Path, ModelSpec]:
    """Return `specs` with their pinned references, and add any missing commits to `lock_file`."""
    commits = _update_lock(lock_file, specs.values())
    return {
        file: spec.model_copy(update={"pinned_reference": pin_reference(spec.reference, commits)})
        for file, spec in specs.items()
    }


def pin_reference(
    reference: str | None, commits: Mapping[str, str], project_directory: Path | None = None
) -> str | None:
    """Return `name@commit`, or `name@revision` for a branch or tag that is not in `commits`.

    A local directory is pinned to the digest of its current content.
    """
    if reference is None:
        return None
    name, revision = split_revision(reference)
    if name == TINY_RANDOM:
        return name
    if is_local_reference(name):
        return f"{name}@{revision or compute_directory_digest(resolve_directory(name, project_directory))}"
    revision = revision or PINNED_COMMITS.get(name) or PINNED_COMMITS.get(f"timm/{name}") or "main"
    return f"{name}@{commits.get(f'{name}@{revision}', revision)}"


def _update_lock(lock_file: Path, specs: Iterable[ModelSpec]) -> dict[str, str]:
    """Resolve the references that are missing from `lock_file`, and return all of its entries.

    Unused entries are kept, so that switching back to a model gives the same weights.
    """
    locked_commits = parse_lock(lock_file.read_bytes()) if lock_file.exists() else {}
    commits = dict(locked_commits)
    for spec in specs:
        name, revision = split_revision(pin_reference(spec.reference, commits) or "")
        if revision and not COMMIT_HASH.fullmatch(revision):
            repository = find_repository(name) if spec.family == "backbone" else name
            commits[f"{name}@{revision}"] = resolve_commit(repository, revision)
    if commits != locked_commits or not lock_file.exists():
        entries = "".join(f'{reference}: "{commit}"\n' for reference, commit in sorted(commits.items()))
        write_bytes_atomically(lock_file, (LOCK_FILE_HEADER + entries).encode())
    return commits


def parse_lock(content: bytes) -> dict[str, str]:
    commits = parse_yaml(content, str(paths.MODEL_LOCK)) or {}
    if not isinstance(commits, dict):
        raise UserError(
            "expected lines of `name@revision: commit`",
            location=paths.MODEL_LOCK,
            hint="Restore it from git.",
        )
    for reference, commit in commits.items():
        if not (isinstance(commit, str) and COMMIT_HASH.fullmatch(commit)):
            raise UserError(
                f'"{commit}" for {reference} is not a quoted 40-character commit hash',
                location=paths.MODEL_LOCK,
                hint="Correct it, or delete the line to use the latest revision.",
            )
    return commits
