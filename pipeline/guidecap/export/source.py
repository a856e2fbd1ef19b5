"""The components of a captioner as the writers need them: in float32, with adapters that are not merged."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from guidecap.captioner.manifest import Manifest
from guidecap.decoders.requirements import Requirements
from guidecap.decoders.trained import TrainedModel
from guidecap.images.backbone import Backbone
from guidecap.images.encoders import resolve_encoder
from guidecap.images.inference import create_inference_backbone
from guidecap.pretrained.hub import Checkpoint
from guidecap.semantic.guides import Guide, load_guide


@dataclass(frozen=True)
class StoredCaptioner:
    directory: Path
    manifest: Manifest

    @property
    def has_bundled_weights(self) -> bool:
        return bool(self.manifest.get_bundled_weight_hashes())

    def create_float32_backbone(self, requirements: Requirements, is_grid_encoder: bool = False) -> Backbone:
        """Return the encoder of the features, or the separate encoder of the grid if `is_grid_encoder`."""
        origin = self.manifest.grid if is_grid_encoder else self.manifest.features
        spec = requirements.grid_encoder if is_grid_encoder else requirements.image_encoder
        assert origin and spec
        return create_inference_backbone(
            replace(origin, precision="float32"),
            resolve_encoder(spec, origin.reference, self.directory if self.has_bundled_weights else None),
            preprocessing=None if is_grid_encoder else self.manifest.preprocessing,
            grid_side=requirements.grid_side if is_grid_encoder or not self.manifest.grid else 0,
        )


@dataclass(frozen=True)
class ExportSource(StoredCaptioner):
    model: TrainedModel
    guide: Guide

    @property
    def is_smolvlm(self) -> bool:
        return self.model.architecture.params.model == "smolvlm"

    @property
    def checkpoint(self) -> Checkpoint:
        """The base model of a pretrained decoder."""
        assert self.model.architecture.checkpoint
        return self.model.architecture.checkpoint

    @classmethod
    def load(cls, captioner: StoredCaptioner) -> Self:
        """Load on the CPU. `Captioner.load` must have accepted the directory, and any custom code in it."""
        model = TrainedModel.load(captioner.directory, torch.device("cpu"))
        return cls(captioner.directory, captioner.manifest, model, load_guide(captioner.directory))
