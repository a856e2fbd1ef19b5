"""A model that a stage needs, as the `check` stage records it for that stage."""

from pathlib import Path
from typing import Self

from pydantic import Field

from guidecap.base.files import read_json, write_json
from guidecap.base.schema import Params


class ModelSpec(Params):
    family: str  # selects the adapter class, in text/tokenizers.py or images/encoders.py
    reference: str | None = None  # `name` or `name@revision`, as in params.yaml; None if it needs no download
    pinned_reference: str | None = None  # `name@commit`, which `check` adds
    options: dict[str, int] = Field(default_factory=dict)  # keyword arguments of an image encoder's `resolve`

    def save(self, file: Path) -> None:
        write_json(file, self.model_dump())

    @classmethod
    def load(cls, file: Path) -> Self:
        return cls(**read_json(file))
