"""`guidecap search`."""

from pathlib import Path
from typing import Annotated

import typer

from guidecap.base.errors import UserError, escape_control_characters


def search(
    query: Annotated[
        list[str] | None, typer.Argument(metavar="[QUERY]", help="Words to find images for.")
    ] = None,
    image: Annotated[Path | None, typer.Option(help="An image to find captions for.")] = None,
    top: Annotated[int, typer.Option(min=1, help="The number of results.")] = 10,
) -> None:
    """Rank the dataset's images for a text query, or its captions for an image, in the CCA space.

    Each line has the cosine, the image file and one of its captions.

    \b
    Example:
      guidecap search "a dog in the snow"
      guidecap search --image photo.jpg --top 5
    """
    if bool(query) == bool(image):
        raise typer.BadParameter("Give either a query or --image.")
    from guidecap.runs.run import WORKSPACE, Run
    from guidecap.runs.staleness import find_stale_reason
    from guidecap.semantic.query import SearchIndex

    run = Run(WORKSPACE)
    if reason := find_stale_reason(run, "cca"):
        raise UserError(f"The CCA space is out of date: {reason}", hint="Run `dvc repro cca`.")
    index = SearchIndex(run.project_directory)
    results = index.search_captions(image, top) if image else index.search_images(" ".join(query or []), top)
    for result in results:
        print(
            f"{result.cosine:.3f}", *map(escape_control_characters, [result.path, result.caption]), sep="\t"
        )
