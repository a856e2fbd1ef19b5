"""`guidecap init` and `guidecap upgrade`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from guidecap.base import paths
from guidecap.base.errors import escape_control_characters
from guidecap.base.progress import log_message


def init_project(
    project_directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The new project; created if it does not exist.")
    ],
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="A directory of images, with or without captions, instead of the demo."
        ),
    ] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(
            metavar="REFERENCE",
            help="A vision-language model to tune: owner/name on huggingface.co, or a directory.",
        ),
    ] = None,
) -> None:
    """Create a project: the pipeline and its parameters, in git and DVC. No file is overwritten.

    For fewer than 2,000 captioned images, it selects the pretrained decoder, smolvlm.

    \b
    Example:
      guidecap init birds --data ~/datasets/birds
    """
    from guidecap.projects.creation import create_project

    initial_params = create_project(project_directory, data and data.expanduser(), checkpoint)
    for message in initial_params.messages.values():
        print(message)
    if Path(shutil.which("python") or "").parent != Path(sys.executable).parent:
        log_message(
            f"The stages run the `python` on PATH. Activate guidecap's environment first: {sys.prefix}"
        )
    summary = f"Created a project in {project_directory}, on {data or 'the demo'}."
    cd_command = f"cd {shlex.quote(str(project_directory))}"
    lines = [f"{summary} To train and score a captioner:", f"  {cd_command} && dvc repro"]
    if initial_params.needs_captions:
        lines = [
            f"{summary} To draft and correct captions, and then train on them:",
            f"  {cd_command} && guidecap review",
            "  dvc repro",
        ]
    print(*map(escape_control_characters, lines), sep="\n")


def upgrade_project() -> None:
    """Upgrade this project to the installed guidecap. Its parameters, data, history and decoders are kept.

    \b
    Example:
      guidecap upgrade && dvc repro
    """
    from guidecap.projects import upgrade

    messages = upgrade.upgrade_project(paths.find_project_directory())
    print(*map(escape_control_characters, messages), sep="\n")
