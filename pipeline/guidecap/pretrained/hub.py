"""Download and cache models from the Hugging Face Hub. A cached model at a pinned commit needs no network."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from guidecap.base.errors import UserError
from guidecap.base.files import read_json
from guidecap.pretrained.checkpoint_files import CONFIG_FILE as CONFIG_FILE
from guidecap.pretrained.checkpoint_files import TOKENIZER_FILE as TOKENIZER_FILE
from guidecap.pretrained.checkpoint_files import WEIGHT_PATTERNS as WEIGHT_PATTERNS
from guidecap.pretrained.checkpoint_files import WEIGHTS_FILE as WEIGHTS_FILE
from guidecap.pretrained.checkpoint_files import list_file_names, select_metadata_files, select_weight_files
from guidecap.pretrained.hub_errors import translate_hub_errors
from guidecap.pretrained.local_checkpoints import (
    compute_directory_digest,
    is_local_reference,
    locate_directory,
    resolve_directory,
)

TINY_RANDOM = "tiny-random"  # a seeded, untrained model for tests, which needs no download
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM_MODEL_TYPES = ("idefics3", "smolvlm")  # values of `model_type` in config.json
SIGLIP = "google/siglip-base-patch16-224"
SIGLIP2 = "google/siglip2-base-patch16-224"
SIGLIP_MODELS = (SIGLIP, SIGLIP2)
PINNED_COMMITS = {
    SMOLVLM: "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    SIGLIP: "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    SIGLIP2: "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}
BUNDLED_CHECKPOINT_DIRECTORY = "base"  # in an exported captioner
COMMIT_HASH = re.compile(r"[0-9a-f]{40}")


def split_revision(reference: str) -> tuple[str, str | None]:
    """Split `name` or `name@revision` into the name and the revision."""
    if is_local_reference(reference):  # a path may contain @
        name, _, digest = reference.rpartition("@")
        return (name, digest) if COMMIT_HASH.fullmatch(digest) else (reference, None)
    name, separator, revision = reference.partition("@")
    if separator and not re.fullmatch(r"[\w.-]+", revision):
        raise ValueError(f'"{reference}" has an invalid revision. Write a branch, tag or commit hash after @')
    return name, revision or None


def validate_reference(reference: str) -> str:
    """Return `reference`, or raise `ValueError` unless it has the form of a checkpoint's name or path."""
    is_hub_reference = re.fullmatch(r"tiny-random|\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?", reference)
    if not (is_hub_reference or is_local_reference(reference)):
        raise ValueError(
            f'"{reference}" is not a huggingface.co model name. Write owner/name, owner/name@revision, '
            "or the path of a directory, starting with /, ./, ../ or ~/"
        )
    return reference


def resolve_commit(repository: str, revision: str | None) -> str:
    """Return the commit hash of `revision`. Only a branch or a tag needs a request to the hub."""
    revision = revision or PINNED_COMMITS.get(repository, "main")
    if COMMIT_HASH.fullmatch(revision):
        return revision
    from huggingface_hub import HfApi

    with translate_hub_errors(repository, revision):
        return HfApi().resolve_revision(repository, revision=revision).resolved


def download_file(repository: str, file_name: str, commit: str) -> Path:
    from huggingface_hub import hf_hub_download

    with translate_hub_errors(repository, commit):
        return Path(hf_hub_download(repository, file_name, revision=commit))


def list_repository_files(repository: str, commit: str) -> list[str]:
    """Return the file names at `commit`. Without a cached listing or a network, return the cached files."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    with translate_hub_errors(repository, commit):
        with suppress(errors.CachedRepoTreeNotFoundError):
            return [file.path for file in get_cached_repo_tree(repository, revision=commit)]
        snapshot = snapshot_download(repository, revision=commit, allow_patterns=[CONFIG_FILE])
        with suppress(errors.CachedRepoTreeNotFoundError):
            return [file.path for file in get_cached_repo_tree(repository, revision=commit)]
        return list_file_names(Path(snapshot))


@dataclass(frozen=True)
class Checkpoint:
    """A transformers checkpoint at one commit, or in a local directory. A file is downloaded on first use."""

    name: str  # `owner/name`, or a path
    revision: str  # a commit hash, or the digest of the directory at that path
    bundle_directory: Path | None = None  # if set, it contains all files and nothing is downloaded

    @classmethod
    def resolve_reference(cls, reference: str) -> Self:
        """Return the checkpoint for `name` or `name@revision`."""
        name, revision = split_revision(reference)
        if is_local_reference(name):
            return cls(name, revision or compute_directory_digest(resolve_directory(name)))
        return cls(name, "seeded-smolvlm" if name == TINY_RANDOM else resolve_commit(name, revision))

    @classmethod
    def find_bundled(cls, name: str, revision: str, directory: Path) -> Self:
        """Return a checkpoint that reads from `directory` if it exists, and otherwise from `name`."""
        return cls(name, revision, directory if directory.is_dir() else None)

    @cached_property
    def local_directory(self) -> Path | None:
        """The directory that contains all files, or None for a checkpoint on the hub."""
        if self.bundle_directory or not is_local_reference(self.name):
            return self.bundle_directory
        return locate_directory(self.name, self.revision)

    def fetch_file(self, file_name: str) -> Path:
        if not self.local_directory:
            return download_file(self.name, file_name, self.revision)
        file = self.local_directory / file_name
        if not file.is_file():
            raise UserError(f"the checkpoint has no {file_name}", location=self.local_directory)
        return file

    def download_metadata(self) -> Path:
        """Return the directory that contains the configuration and the processor."""
        for file_name in select_metadata_files(self._list_files()):
            self.fetch_file(file_name)
        return self.fetch_file(CONFIG_FILE).parent

    def download_weights(self) -> Path:
        """Return the directory that contains the weights."""
        if self.local_directory:
            return self.local_directory
        from huggingface_hub import try_to_load_from_cache

        cached_file = try_to_load_from_cache(self.name, WEIGHTS_FILE, revision=self.revision)
        if isinstance(cached_file, str):  # this needs no listing of the files
            return Path(cached_file).parent
        # If no weights are listed, the request for `WEIGHTS_FILE` reports the cause.
        files = list(map(self.fetch_file, select_weight_files(self._list_files()) or [WEIGHTS_FILE]))
        return files[0].parent

    def _list_files(self) -> list[str]:
        if self.local_directory:
            return list_file_names(self.local_directory)
        return list_repository_files(self.name, self.revision)

    def require_smolvlm(self) -> None:
        """Raise `UserError` for another architecture. This downloads only config.json."""
        if self.name == TINY_RANDOM:
            return
        model_type = read_json(self.fetch_file(CONFIG_FILE)).get("model_type")
        if model_type not in SMOLVLM_MODEL_TYPES:
            raise UserError(
                f"{self.name} is a {model_type} model",
                hint=f"Choose a SmolVLM checkpoint, such as {SMOLVLM}, or use `decoder: huggingface`.",
            )

    def write_bundle(self, output_directory: Path) -> None:
        """Create `output_directory`, and copy the configuration, the processor and the weights into it."""
        if self.name == TINY_RANDOM:
            return
        output_directory.mkdir()
        self.download_metadata()
        directory = self.download_weights()
        file_names = list_file_names(directory)
        for file_name in *select_metadata_files(file_names), *select_weight_files(file_names):
            shutil.copyfile(directory / file_name, output_directory / file_name)
