"""Start the review server of a project, with its worker and a browser tab."""

import html
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from urllib.parse import quote

from guidecap.base import paths
from guidecap.base.files import read_yaml
from guidecap.base.progress import log_message
from guidecap.config.schema import validate_config
from guidecap.datasets.corrections import CorrectionLog
from guidecap.datasets.inventory import list_images
from guidecap.server.listener import Listener
from guidecap.server.review.catalog import Catalog
from guidecap.server.review.drafts import DraftCache
from guidecap.server.review.messages import WorkerSetup
from guidecap.server.review.routes import create_review_app
from guidecap.server.review.session import ReviewSession
from guidecap.server.review.worker_client import start_worker


def serve_project(
    listener: Listener, project_directory: Path, *, should_open_browser: bool, trust_code: bool
) -> None:
    """Serve until SIGINT or SIGTERM."""
    with chdir(project_directory), ExitStack() as stack:
        config = validate_config(read_yaml(paths.PARAMS))
        images = list_images(config.dataset)
        log = CorrectionLog(project_directory)
        if log.restored_count:
            log_message(f"review: restored {log.restored_count:,} records that {paths.CORRECTIONS} had lost.")
        store_directory = paths.get_store_directory(project_directory).absolute()
        worker = stack.enter_context(start_worker(WorkerSetup(project_directory, config, trust_code, images)))
        session = ReviewSession(Catalog(images, log), DraftCache(store_directory), worker)
        app = create_review_app(session, listener.policy)
        url = f"{listener.url}/#token={quote(str(listener.policy.token), safe='')}"
        log_message(f"review: {len(images):,} images. Edits are saved to {paths.CORRECTIONS}; Ctrl-C stops.")
        print(url, flush=True)
        if should_open_browser:
            stack.enter_context(_open_browser(url, store_directory))
        listener.run_app(app)


@contextmanager
def _open_browser(url: str, store_directory: Path) -> Iterator[None]:
    """Open a private file that redirects to `url`: other users can read the browser's command line.

    The file is not in /tmp, which a sandboxed browser cannot read.
    """
    store_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="review-", dir=store_directory) as directory:
        file = Path(directory, "index.html")
        file.write_text(f'<meta http-equiv="refresh" content="0; url={html.escape(url)}">')
        threading.Thread(target=webbrowser.open, args=(file.as_uri(),), daemon=True).start()  # it may block
        yield
