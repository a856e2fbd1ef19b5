"""captioner.json: the description of an exported captioner, and the hash of each of its files."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from guidecap.base.errors import UserError
from guidecap.base.files import hash_file, read_json, write_json
from guidecap.generation.params import DecodeParams
from guidecap.images.encoders import BUNDLED_BACKBONE_FILE
from guidecap.images.hdf5 import FeatureOrigin
from guidecap.images.networks import Preprocessing

# Increment it with any change that older code would misread, and keep reading the earlier formats.
FORMAT_VERSION = 5
MANIFEST_FILE = "captioner.json"
CALIBRATION_FILE = "calibration.json"
RERANKER_DIRECTORY = "reranker"
CORRUPTION_HINT = "Copy or export the captioner again."


class Manifest(BaseModel):
    """The field names are the keys of the file."""

    format: int
    features: FeatureOrigin
    preprocessing: Preprocessing
    decode: DecodeParams
    grid: FeatureOrigin | None = None  # if the grid does not come from the encoder of `features`
    reranker: FeatureOrigin | None = None
    sha256: dict[str, str]  # by relative path

    def get_bundled_weight_hashes(self) -> list[str]:
        """Return the hashes of the file and subdirectories that `export.bundle_backbone` added."""
        return [
            digest for name, digest in self.sha256.items() if name == BUNDLED_BACKBONE_FILE or "/" in name
        ]

    def save(self, directory: Path) -> None:
        write_json(directory / MANIFEST_FILE, self.model_dump())

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the manifest. Reject a captioner that has a newer format, or a missing or modified file."""
        manifest_file = directory / MANIFEST_FILE
        if not manifest_file.is_file():
            raise UserError(
                f"this is not a captioner, because it has no {MANIFEST_FILE}",
                location=directory,
                hint="`dvc repro` writes data/captioner.",
            )
        try:
            values = read_json(manifest_file)
            if values["format"] > FORMAT_VERSION:
                cause = f"format {values['format']} is newer than this guidecap's format {FORMAT_VERSION}"
                raise UserError(cause, location=directory, hint="Upgrade guidecap.")
            manifest = cls.model_validate(values)
        except ValueError, ValidationError, KeyError, TypeError:
            raise UserError(f"{MANIFEST_FILE} is corrupt", location=directory, hint=CORRUPTION_HINT) from None
        for name, expected_hash in manifest.sha256.items():
            if not (directory / name).is_file() or hash_file(directory / name) != expected_hash:
                raise UserError(f"{name} is missing or corrupt", location=directory, hint=CORRUPTION_HINT)
        return manifest
