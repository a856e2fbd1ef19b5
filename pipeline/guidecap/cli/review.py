"""`guidecap review`."""

from typing import Annotated

import typer

from guidecap.cli.options import PortOption


def review(
    port: PortOption = 0,
    browser: Annotated[bool, typer.Option(help="Open the page in the default browser.")] = True,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run a custom decoder that another user exported.")
    ] = False,
) -> None:
    """Correct drafts and existing captions in a local page. `dvc repro` then trains on the corrections.

    \b
    Example:
      guidecap review
      guidecap review --port 8100 --no-browser
    """
    from guidecap.base.paths import find_project_directory
    from guidecap.server.listener import DEFAULT_HOST, open_listener

    project_directory = find_project_directory()
    with open_listener(DEFAULT_HOST, port, generate_token=True) as listener:
        from guidecap.server.review.startup import serve_project  # imports FastAPI, which may be absent

        serve_project(listener, project_directory, should_open_browser=browser, trust_code=trust_code)
