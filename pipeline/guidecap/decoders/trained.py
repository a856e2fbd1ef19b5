"""Stores a trained decoder or ensemble, with its vocabulary, as safetensors and JSON."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save
from torch import nn

from guidecap.base.errors import UserError
from guidecap.base.files import read_json, write_json
from guidecap.compute.device import fork_rng_state
from guidecap.decoders.architecture import BUILT_IN_MODELS, Architecture
from guidecap.decoders.ensemble import Ensemble
from guidecap.decoders.inputs import Sizes
from guidecap.decoders.interface import Decoder
from guidecap.pretrained.hub import BUNDLED_CHECKPOINT_DIRECTORY, Checkpoint
from guidecap.pretrained.loading import describe_differences, get_shapes
from guidecap.text.corpus import Vocabulary

CUSTOM_DECODER_FILE = "decoder.py"
METADATA_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True)
class TrainedModel:
    name: str
    architecture: Architecture
    sizes: Sizes
    vocabulary: Vocabulary
    members: list[Decoder]

    @property
    def decoder(self) -> Decoder:
        """The only member, or the ensemble of all members, in eval mode."""
        return (Ensemble(self.members) if len(self.members) > 1 else self.members[0]).eval()

    def fold_weights(self) -> Self:
        """Optimize the members for search. They cannot be trained afterward."""
        for member in self.members:
            member.fold_weights()
        return self

    def save(self, directory: Path) -> None:
        self.vocabulary.save(directory)
        params = self.architecture.params.model_dump(mode="json")
        metadata = {"name": self.name, "params": params, "sizes": self.sizes._asdict()}
        if checkpoint := self.architecture.checkpoint:
            metadata["base"] = {"name": checkpoint.name, "revision": checkpoint.revision}
        write_json(directory / METADATA_FILE, metadata | {"members": len(self.members)})
        weights = {  # cloned, because safetensors rejects tied weights and views
            key: weight.clone(memory_format=torch.contiguous_format)
            for key, weight in nn.ModuleList(self.members).state_dict().items()
        }
        (directory / WEIGHTS_FILE).write_bytes(save(weights))
        if self.architecture.source:
            (directory / CUSTOM_DECODER_FILE).write_bytes(self.architecture.source)

    @classmethod
    def load(
        cls, directory: Path, device: torch.device, trust_code: bool = True, *, location: object = None
    ) -> Self:
        """Load the model in `directory`. Error messages name `location`, which defaults to `directory`."""
        location = location or directory
        metadata = read_json(directory / METADATA_FILE)
        name = metadata["name"]
        block = metadata["params"]
        sizes = Sizes(**metadata["sizes"])
        source_path = directory / CUSTOM_DECODER_FILE
        is_custom = source_path.exists()
        if not is_custom and block["model"] not in BUILT_IN_MODELS:
            raise UserError(
                f'the decoder "{name}" needs custom code, but {CUSTOM_DECODER_FILE} is missing',
                location=location,
                hint="Port its model by hand to the interface of docs/decoders.md, "
                f"and save that file as {CUSTOM_DECODER_FILE} next to {METADATA_FILE}.",
            )
        if is_custom and not trust_code:
            raise UserError(
                f'the decoder "{name}" runs custom code',
                location=location,
                hint=f"If you trust its {CUSTOM_DECODER_FILE}, "
                "add --trust-code (in Python, trust_code=True).",
            )

        with fork_rng_state():
            architecture = Architecture.load(block, source_path if is_custom else None, location=location)
            if base := metadata.get("base"):
                bundle_directory = directory / BUNDLED_CHECKPOINT_DIRECTORY
                checkpoint = Checkpoint.find_bundled(base["name"], base["revision"], bundle_directory)
                architecture = architecture.attach_checkpoint(checkpoint)
            members = [architecture.build_decoder(sizes) for _ in range(metadata["members"])]

        modules = nn.ModuleList(members).to(device).float()
        expected_shapes = get_shapes(modules.state_dict())
        weights = {
            _migrate_key(key, architecture.model_class.renamed_attributes, expected_shapes): weight
            for key, weight in load_file(directory / WEIGHTS_FILE).items()
        }
        if differences := describe_differences(expected_shapes, get_shapes(weights), allow_unexpected=False):
            raise UserError(
                f"the stored weights do not match the decoder's layers. {differences}",
                location=location,
                hint="Train it again, or load it with the code that trained it.",
            )
        modules.load_state_dict(weights)
        return cls(name, architecture, sizes, Vocabulary.load(directory), members)


def _migrate_key(key: str, renamed_attributes: Mapping[str, str], expected_keys: Container[str]) -> str:
    """Return `key` with `renamed_attributes` applied to its components, unless it is in `expected_keys`."""
    if key in expected_keys:  # a subclass may use a former name for an attribute of its own
        return key
    return ".".join(renamed_attributes.get(component, component) for component in key.split("."))
