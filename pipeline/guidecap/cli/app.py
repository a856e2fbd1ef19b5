"""The `guidecap` command. Each subcommand imports its dependencies when it runs, so that `--help` is fast."""

import io
import sys
from typing import Annotated

import typer

from guidecap.base.errors import exit_on_error
from guidecap.base.paths import BUNDLE
from guidecap.cli.caption import caption
from guidecap.cli.compare import compare
from guidecap.cli.crossval import crossval
from guidecap.cli.evaluate import evaluate
from guidecap.cli.export import export_captioner
from guidecap.cli.project import init_project, upgrade_project
from guidecap.cli.review import review
from guidecap.cli.score import score
from guidecap.cli.search import search
from guidecap.cli.serve import serve
from guidecap.cli.study import study
from guidecap.compute.process import configure_process

app = typer.Typer(
    help="Train, score and use image captioners.",
    epilog=f"Example: guidecap init birds --data photos\n\n\b\nThe manual is in {BUNDLE / 'docs'}",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("init")(init_project)
app.command("upgrade")(upgrade_project)
app.command("export")(export_captioner)
for command in review, caption, serve, search, score, compare, evaluate, crossval, study:
    app.command()(command)


@app.callback(invoke_without_command=True)
def handle_global_options(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if show_version:
        from importlib import metadata

        print("guidecap", metadata.version("guidecap"))
        raise typer.Exit


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be unable to encode a caption
    configure_process()
    with exit_on_error():
        app(prog_name="guidecap")
