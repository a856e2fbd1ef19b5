"""What the server and its worker process send each other. Images are identified by their SHA-256."""

from pathlib import Path
from typing import NamedTuple

from guidecap.config.schema import Config
from guidecap.datasets.inventory import ListedImage


class WorkerSetup(NamedTuple):
    """The first message to the worker."""

    project_directory: Path
    config: Config
    trust_code: bool
    images: list[ListedImage]


class CaptionChanges(NamedTuple):
    captions_by_hash: dict[str, list[str]]
    unreviewed_hashes: set[str]  # among the keys of `captions_by_hash`


class Cursor(NamedTuple):
    draft_hashes: list[str]  # the images to draft, most urgent first
    pinned_hashes: list[str]  # uncaptioned images that come next whatever the ranking
    skipped_hashes: frozenset[str]


class Suspicion(NamedTuple):
    """Why an image's least likely caption may be wrong."""

    caption: str
    unlikely_words: list[str]  # of `caption`
    missing_words: list[str]  # likely, but in none of the image's captions


class Ranking(NamedTuple):
    """Both orders cover only the images that have been embedded."""

    uncaptioned_hashes: list[str]  # the most informative first
    suspicions: dict[str, Suspicion]  # of the captioned images, the most likely to be wrong first


class Status(NamedTuple):
    activity: str
    has_failed: bool = False
