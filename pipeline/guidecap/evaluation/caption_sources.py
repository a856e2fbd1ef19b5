"""The caption sources of `evaluate`: a run of the project, an exported captioner, or a results file."""

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from guidecap.base import paths
from guidecap.base.errors import UserError, UserErrorGroup
from guidecap.base.progress import track_progress
from guidecap.captioner import trust
from guidecap.captioner.training_sketches import ImageSketches
from guidecap.datasets.dataset import Example
from guidecap.evaluation.image_matching import match_split, read_image_records, select_split
from guidecap.runs.crossval import RECORD_FILE_NAME
from guidecap.runs.run import WORKSPACE, Run
from guidecap.runs.staleness import check_freshness
from guidecap.scoring.results import read_results
from guidecap.scoring.statistics import ImageId
from guidecap.text.corpus import Vocabulary


class CaptionSource(ABC):
    name: str
    params: Mapping[str, Any] = {}
    warnings: Sequence[str] = ()
    context_columns: Sequence[str] = ()  # the columns that it reads from the dataset

    def match_split(self, split: str, examples: Sequence[Example]) -> list[bool] | None:
        """Return whether its train or val `split` has each image or a near duplicate; None if unknown."""
        return None

    def find_missing_ids(self, examples: Sequence[Example]) -> set[ImageId]:
        """Return the ids that this source cannot caption. `examples` is the complete dataset."""
        return set()

    @abstractmethod
    def produce_captions(self, examples: Sequence[Example]) -> dict[ImageId, str]: ...


class ResultsFileSource(CaptionSource):
    def __init__(self, name: str) -> None:
        self.name = name

    def find_missing_ids(self, examples: Sequence[Example]) -> set[ImageId]:
        image_ids = [example.id for example in examples]
        self.captions = read_results(Path(self.name), image_ids)
        return set(image_ids) - self.captions.keys()

    def produce_captions(self, examples: Sequence[Example]) -> dict[ImageId, str]:
        return {example.id: self.captions[example.id] for example in examples}


class CaptionerSource(CaptionSource):
    """An exported captioner. Its methods import lazily, because a results file does not need torch."""

    is_local = False  # whether a run of this project exported it

    def __init__(self, name: str, directory: Path, trust_code: bool) -> None:
        from guidecap.captioner.manifest import Manifest

        self.name = name
        self.directory = directory
        self.trust_code = trust_code
        with self._relocate_errors():
            self.manifest = Manifest.load(directory)
        self.context_columns = Vocabulary.load(directory).context_columns

    def match_split(self, split: str, examples: Sequence[Example]) -> list[bool] | None:
        sketches = ImageSketches.load(self.directory, split)
        return sketches.match_signatures([example.signature for example in examples]) if sketches else None

    def produce_captions(self, examples: Sequence[Example]) -> dict[ImageId, str]:
        from guidecap.captioner.bundle import Bundle
        from guidecap.evaluation.cached_inference import generate_captions_with_cache

        with self._relocate_errors():
            bundle = Bundle.load_directory(self.directory, self.trust_code)
        store_directory = find_store_directory()
        stream = generate_captions_with_cache(bundle, self.manifest, examples, store_directory, self.is_local)
        captions = {}
        with track_progress("evaluate", len(examples), "images") as advance_progress:
            for example, caption in zip(examples, stream, strict=True):
                captions[example.id] = caption
                advance_progress(1)
        return captions

    @contextmanager
    def _relocate_errors(self) -> Iterator[None]:
        """Set the location of an error in a run's captioner to `run:path`.

        A commit's captioner is in a temporary directory, whose path does not identify the run.
        """
        try:
            yield
        except UserError as error:
            if self.is_local and error.location and Path(error.location).is_relative_to(self.directory):
                relative_path = Path(error.location).relative_to(self.directory)
                error.location = f"{self.name}:{paths.CAPTIONER / relative_path}"
            raise


class RunSource(CaptionerSource):
    is_local = True

    def __init__(self, run: Run, temporary_directory: Path, trust_code: bool, allow_stale: bool) -> None:
        self.warnings = check_freshness(run, "export", allow_stale)
        self.params = run.flat_params
        from guidecap.decoders.trained import CUSTOM_DECODER_FILE  # a stale run fails before this slow import

        self.images = read_image_records(run)
        directory = run.fetch_directory(paths.CAPTIONER, temporary_directory)
        workspace_source_path = run.project_directory / paths.CAPTIONER / CUSTOM_DECODER_FILE
        is_trusted = trust.is_trusted_code(directory / CUSTOM_DECODER_FILE, workspace_source_path)
        super().__init__(run.name, directory, trust_code or is_trusted)

    def match_split(self, split: str, examples: Sequence[Example]) -> list[bool]:
        # A stale captioner may have used other images than the run's tables list, so its sketches decide.
        sketches = ImageSketches.load(self.directory, split) if self.warnings else None
        if sketches is None:
            return match_split(self.images, split, examples)
        sketch_mask = sketches.match_signatures([example.signature for example in examples])
        # Sketches miss shifted and zoomed images, so also search the tables' images that they confirm.
        split_images = [image for image in select_split(self.images, split) if image.signature]
        confirmed_mask = sketches.match_signatures([image.signature for image in split_images])
        table_mask = match_split(itertools.compress(split_images, confirmed_mask), split, examples)
        return list(map(operator.or_, sketch_mask, table_mask, strict=True))


def find_store_directory() -> Path:
    """Return the current project's store, or the user's store outside a project."""
    try:
        return paths.get_store_directory(paths.find_project_directory())
    except UserError:
        return paths.get_store_directory(paths.get_user_cache_directory())


def resolve_caption_source(
    name: str, temporary_directory: Path, trust_code: bool, allow_stale: bool
) -> CaptionSource:
    """Resolve `name`. A results file or a captioner directory takes precedence over a commit of that name.

    A commit's captioner is copied to `temporary_directory`.
    """
    if name == WORKSPACE:
        return RunSource(Run(name), temporary_directory, trust_code, allow_stale)
    path = Path(name)
    if path.exists() and not path.is_dir():
        return ResultsFileSource(name)
    if (path / "captioner.json").is_file():
        return CaptionerSource(name, path, trust_code)
    try:
        run = Run(name)
    except UserError as error:
        run_error = error
        with suppress(UserError):
            project_directory = paths.find_project_directory()
            if (project_directory / paths.CROSSVAL / name / RECORD_FILE_NAME).is_file():
                run_error = UserError(
                    f'"{name}" is a cross-validation, which has no captioner', hint="Use `guidecap compare`."
                )
        path_error = UserError(f'"{name}" is not an exported captioner or a results file')
        raise UserErrorGroup([path_error, run_error]) from None
    return RunSource(run, temporary_directory, trust_code, allow_stale)
