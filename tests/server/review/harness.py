"""A review session over real files, with a worker that only records its requests."""

import itertools
from contextlib import contextmanager

from PIL import Image
from starlette.testclient import TestClient

from guidecap.base.files import hash_file
from guidecap.datasets.corrections import CorrectionLog, apply_corrections, read_corrections
from guidecap.datasets.inventory import ListedImage
from guidecap.server.access import AccessPolicy
from guidecap.server.listener import open_listener
from guidecap.server.review.catalog import Catalog
from guidecap.server.review.drafts import Draft, DraftCache
from guidecap.server.review.messages import Ranking, Status
from guidecap.server.review.routes import create_review_app
from guidecap.server.review.session import ReviewSession
from tests.server.running import run_in_thread

TOKEN = "a-token-for-the-tests"


class RecordingWorker:
    def __init__(self):
        self.status = Status("")
        self.ranking = Ranking([], {})
        self.requests = []

    def send_request(self, request):
        self.requests.append(request)


class ReviewHarness:
    def __init__(self, directory):
        self.directory = directory
        self.images = []
        self.worker = RecordingWorker()
        self.draft_cache = DraftCache(directory / ".store")
        self._color_indices = itertools.count()

    def add_image(self, name, captions=(), drafts=(), path=None):
        if path is None:
            color_index = next(self._color_indices)
            path = self.directory / f"{color_index}.png"
            Image.new("RGB", (40, 30), (color_index, 90, 160)).save(path)
        image = ListedImage(path, name, hash_file(path), list(captions), None, None)
        self.images.append(image)
        if not captions:
            self.worker.ranking.uncaptioned_hashes.append(image.sha256)
        if drafts:
            self.add_drafts(image, drafts)
        return image

    def add_drafts(self, image, captions):
        self.draft_cache.add_draft(image.sha256, Draft(model_key="key", model_name="stub", captions=captions))

    def read_saved_captions(self, image):
        """Return (text, origin) of each caption as the `dataset` stage would read it from disk."""
        corrections = read_corrections(self.directory).get(image.sha256, ())
        return [caption[:2] for caption in apply_corrections(image.captions, corrections)]

    def create_app(self, policy):
        catalog = Catalog(self.images, CorrectionLog(self.directory))
        return create_review_app(ReviewSession(catalog, self.draft_cache, self.worker), policy)

    def create_client(self):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        return TestClient(self.create_app(AccessPolicy(TOKEN)), base_url="http://localhost", headers=headers)

    @contextmanager
    def run_server(self):
        """Yield the URL of the page, with its token."""
        with (
            open_listener("127.0.0.1", 0, generate_token=True) as listener,
            run_in_thread(listener, self.create_app(listener.policy)) as url,
        ):
            yield f"{url}/#token={listener.policy.token}"
