"""One class per family of image encoders: where its weights are, and how its network is built."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

from guidecap.images import networks
from guidecap.images.huggingface_network import HuggingFaceNetwork
from guidecap.images.params import FeaturesParams
from guidecap.images.repositories import find_repository
from guidecap.pretrained.hub import (
    BUNDLED_CHECKPOINT_DIRECTORY,
    TINY_RANDOM,
    WEIGHTS_FILE,
    Checkpoint,
    download_file,
    resolve_commit,
    split_revision,
)
from guidecap.pretrained.model_spec import ModelSpec

BUNDLED_BACKBONE_FILE = "backbone.safetensors"


class ImageEncoder(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def revision(self) -> str:
        """The commit on the model hub."""

    @property
    def options(self) -> dict[str, int]:
        """The `ModelSpec.options` that it was resolved with."""

    @classmethod
    def resolve(cls, reference: str, captioner_directory: Path | None = None, **options: int) -> Self:
        """Locate `name` or `name@revision` among the files of `captioner_directory`, or else on the hub."""

    def select_params(self, params: FeaturesParams) -> FeaturesParams:
        """Return the `features` section as it applies to this encoder."""

    def build_network(self, pyramid: bool, needs_map: bool) -> networks.Network: ...

    def bundle_weights(self, captioner_directory: Path) -> None: ...


@dataclass(frozen=True)
class BackboneEncoder:
    """A `features.backbone`: VGG-16, a SigLIP or a timm model, in one safetensors file."""

    name: str
    revision: str
    file: Path | None  # None for the seeded test backbone
    options: dict[str, int] = field(default_factory=dict)  # a backbone has none

    @classmethod
    def resolve(cls, reference: str, captioner_directory: Path | None = None, **options: int) -> Self:
        name, revision = split_revision(reference)
        if name == TINY_RANDOM:
            return cls(name, "seeded", None)
        if revision and captioner_directory and (captioner_directory / BUNDLED_BACKBONE_FILE).is_file():
            return cls(name, revision, captioner_directory / BUNDLED_BACKBONE_FILE)
        repository = find_repository(name)
        commit = resolve_commit(repository, revision)
        return cls(name, commit, download_file(repository, WEIGHTS_FILE, commit))

    def select_params(self, params: FeaturesParams) -> FeaturesParams:
        return params

    def build_network(self, pyramid: bool, needs_map: bool) -> networks.Network:
        return networks.build_backbone_network(self.name, self.file, pyramid, needs_map)

    def bundle_weights(self, captioner_directory: Path) -> None:
        if self.file:
            shutil.copyfile(self.file, captioner_directory / BUNDLED_BACKBONE_FILE)


@dataclass(frozen=True)
class CheckpointEncoder:
    """The vision encoder of a vision-language checkpoint. A subclass implements `build_network`."""

    checkpoint: Checkpoint
    options: dict[str, int] = field(default_factory=dict)  # keyword arguments of the network

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def revision(self) -> str:
        return self.checkpoint.revision

    @classmethod
    def resolve(cls, reference: str, captioner_directory: Path | None = None, **options: int) -> Self:
        checkpoint = Checkpoint.resolve_reference(reference)
        if captioner_directory:
            bundled_directory = captioner_directory / BUNDLED_CHECKPOINT_DIRECTORY
            checkpoint = Checkpoint.find_bundled(checkpoint.name, checkpoint.revision, bundled_directory)
        return cls(checkpoint, options)

    def select_params(self, params: FeaturesParams) -> FeaturesParams:
        return FeaturesParams(backbone=self.name, pyramid=False, flip=False, precision=params.precision)

    def bundle_weights(self, captioner_directory: Path) -> None:
        self.checkpoint.write_bundle(captioner_directory / BUNDLED_CHECKPOINT_DIRECTORY)


class SmolVlmEncoder(CheckpointEncoder):
    def build_network(self, pyramid: bool, needs_map: bool) -> networks.Network:
        return networks.build_smolvlm_network(self.checkpoint, **self.options)


class HuggingFaceEncoder(CheckpointEncoder):
    def build_network(self, pyramid: bool, needs_map: bool) -> networks.Network:
        return HuggingFaceNetwork(self.checkpoint, **self.options)


ENCODER_FAMILIES: dict[str, type[ImageEncoder]] = {
    "backbone": BackboneEncoder,
    "smolvlm": SmolVlmEncoder,
    "huggingface": HuggingFaceEncoder,
}


def resolve_encoder(spec: ModelSpec, reference: str, captioner_directory: Path | None = None) -> ImageEncoder:
    """Return the encoder of `spec`, with the weights at `reference`."""
    return ENCODER_FAMILIES[spec.family].resolve(reference, captioner_directory, **spec.options)


def load_image_encoder(spec_file: Path) -> ImageEncoder:
    """Return the encoder that the `check` stage recorded in `spec_file`."""
    spec = ModelSpec.load(spec_file)
    assert spec.pinned_reference
    return resolve_encoder(spec, spec.pinned_reference)
