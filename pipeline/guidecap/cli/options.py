"""Options and validation that several commands share."""

import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from guidecap.base import paths
from guidecap.base.errors import UserError, exit_on_error
from guidecap.base.files import parse_yaml
from guidecap.base.progress import log_message

if TYPE_CHECKING:
    from guidecap.api.captioner import Captioner


def _validate_encoding(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except LookupError, UnicodeError:
        raise UserError(
            f"--encoding {encoding} is not a text encoding", hint="Try utf-8, cp1252 or utf-16."
        ) from None
    return encoding


Encoding = Annotated[str, typer.Option(callback=_validate_encoding, help="The caption file's encoding.")]
CaptionColumn = Annotated[str | None, typer.Option(help="The caption column, if the headings are ambiguous.")]
ImageColumn = Annotated[str | None, typer.Option(help="The image column, if the headings are ambiguous.")]
SplitColumn = Annotated[str | None, typer.Option(help="The split column, if the headings are ambiguous.")]
LanguageOption = Annotated[
    str | None, typer.Option("--language", help="The captions' language for keyword F1, as in bow.language.")
]
Keywords = Annotated[
    list[str] | None,
    typer.Option("--keyword", help="A term for keyword F1, or synonyms with commas. Repeat it for each."),
]
ModelOption = Annotated[
    Path | None,
    typer.Option(
        "--model", help="An exported captioner, used as it is.  [default: the project's, if up to date]"
    ),
]
HostOption = Annotated[str, typer.Option("--host", help="The address to listen on.")]
PortOption = Annotated[int, typer.Option("--port", min=0, max=65535, help="0 selects a free port.")]

# The parameters that these options replace in a caption reader's error messages.
READER_OPTION_NAMES = {
    "dataset.encoding": "--encoding",
    "dataset.caption_column": "--caption-column",
    "dataset.image_column": "--image-column",
    "dataset.split_column": "--split-column",
}


def find_project_captioner() -> Path:
    """Search the working directory and its parents, so that a command works in subdirectories."""
    candidates = (directory / paths.CAPTIONER for directory in (Path(), *Path.cwd().parents))
    return next(filter(Path.is_dir, candidates), paths.CAPTIONER)


def load_captioner(model: Path | None, trust_code: bool) -> Captioner:
    """Load the captioner of --model, or else the project's, which must be up to date."""
    if sys.stderr.isatty():
        log_message("Loading the captioner...")
    from guidecap.api.captioner import Captioner
    from guidecap.compute.process import retain_freed_memory

    retain_freed_memory()
    return Captioner.load(model or find_project_captioner(), trust_code=trust_code, allow_stale=bool(model))


def parse_keyword_options(language: str | None, keywords: list[str] | None) -> dict[str, Any]:
    """Return the parameters that --language and --keyword override, by their dotted names."""
    from guidecap.scoring.keywords import KeywordSpec

    overrides: dict[str, Any] = {}
    if language is not None:
        overrides["bow.language"] = language
    if keywords:
        overrides["score.keywords"] = [synonyms.split(",") for synonyms in keywords]
    with exit_on_error({"bow.language": "--language", "score.keywords": "--keyword"}):
        KeywordSpec.from_params(overrides)
    return overrides


class Split(StrEnum):
    val = "val"
    test = "test"


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """Parse the `KEY=VALUE` arguments of -S, whose values are YAML."""
    overrides = {}
    for text in assignments:
        key, separator, value = text.partition("=")
        if not separator:
            raise typer.BadParameter(f"{text} should read like train.epochs=4.", param_hint="-S")
        overrides[key] = parse_yaml(value, f"-S {text}")
    return overrides


def validate_replaceable(file: Path, description: str, pattern: bytes) -> None:
    """Raise `UserError` unless `file` is absent, empty, or an earlier output that matches `pattern`."""
    if file.is_file():
        with file.open("rb") as stream:
            header = stream.read(1 << 20)
        if header and not re.match(pattern, header):
            raise UserError(
                f"the file exists and is not {description}, so it is not overwritten",
                location=file,
                hint="Choose another name.",
            )
