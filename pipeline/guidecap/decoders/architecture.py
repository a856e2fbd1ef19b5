"""Resolves a block under `decoders` to its model class: a built-in one, or one from a custom decoder file."""

import hashlib
import importlib
import sys
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from guidecap.base.errors import Parameter, UserError, format_choices
from guidecap.base.schema import parse_params
from guidecap.decoders.inputs import Sizes
from guidecap.decoders.interface import Decoder, DecoderParams
from guidecap.decoders.prompts import PromptedDecoder
from guidecap.decoders.requirements import Requirements
from guidecap.pretrained.hub import Checkpoint

BUILT_IN_MODELS = sorted(path.stem for path in Path(__file__).with_name("models").glob("[!_]*.py"))


@dataclass(frozen=True)
class Architecture:
    """A model class with its validated parameters."""

    model_class: type[Decoder]
    params: DecoderParams
    source: bytes | None  # the content of a custom decoder file, which is saved with the weights
    checkpoint: Checkpoint | None = None  # `requirements.checkpoint`, once it is resolved

    @property
    def requirements(self) -> Requirements:
        requirements = self.model_class.declare_requirements(self.params)
        return requirements.model_copy(
            update={"accepts_context": issubclass(self.model_class, PromptedDecoder)}
        )

    def attach_checkpoint(self, checkpoint: Checkpoint) -> Self:
        """Return a copy whose decoders take their initial weights from `checkpoint`."""
        return replace(self, checkpoint=checkpoint)

    def build_decoder(self, sizes: Sizes) -> Decoder:
        extra_arguments = [self.checkpoint] if self.checkpoint else []
        return self.model_class(self.params, sizes, *extra_arguments)

    @classmethod
    def resolve_block(
        cls,
        block: dict[str, Any],
        decoder_directory: Path,
        *,
        location: object = None,
        section: str | None = None,
    ) -> Self:
        """Load the model that `block` names. A file in `decoder_directory` overrides a built-in model.

        For error messages, `location` is the source of `block` and `section` is its dotted key.
        """
        model_name = block.get("model")
        custom_paths = {path.stem: path for path in sorted(decoder_directory.glob("[!.]*.py"))}
        valid_names = [*BUILT_IN_MODELS, *custom_paths]
        if model_name not in valid_names:
            parameter = Parameter(f"{section}.model" if section else "model")
            raise UserError(
                t'{parameter} "{model_name}" is unknown',
                location=location,
                hint=f"Choose {format_choices(valid_names)}, or write {decoder_directory}/{model_name}.py.",
            )
        return cls.load(block, custom_paths.get(model_name), location=location, section=section)

    @classmethod
    def load(
        cls,
        block: dict[str, Any],
        source_path: Path | None,
        *,
        location: object = None,
        section: str | None = None,
    ) -> Self:
        """Execute the custom decoder file `source_path`, or import the built-in model if it is None."""
        if source_path:
            source = source_path.read_bytes()
            module = _execute_source(source, source_path)
        else:
            source = None
            module = importlib.import_module(f"guidecap.decoders.models.{block['model']}")
        model_class = getattr(module, "Model", None)
        if not (isinstance(model_class, type) and issubclass(model_class, Decoder)):
            raise UserError(
                "the file does not define a class Model(Decoder)",
                location=source_path,
                hint="See docs/decoders.md.",
            )
        params = parse_params(model_class.schema, block, location=location, section=section)
        return cls(model_class, params, source)


def _execute_source(source: bytes, source_path: Path) -> ModuleType:
    """Execute `source` as a module. Its name is a content hash, so that two captioners' files can coexist."""
    module_name = f"guidecap_decoder_{hashlib.sha256(source).hexdigest()[:12]}"
    module = ModuleType(module_name)
    sys.modules[module_name] = module
    try:
        exec(compile(source, source_path, "exec"), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(source_path)]
        location = f"{source_path}, line {line_numbers[-1]}" if line_numbers else source_path
        raise UserError(f"{type(error).__name__}: {error}", location=location) from error
    return module
