"""Find captions in a dataset that has no caption table and no text sidecars.

These sources are less explicit or slower to search, so a dataset with caption files never depends on them.
"""

from guidecap.datasets.params import DatasetParams
from guidecap.datasets.readers.annotations import AnnotationFile, ReaderOptions
from guidecap.datasets.readers.formats import reread_flattened
from guidecap.datasets.readers.parallel_text import read_parallel_texts
from guidecap.datasets.readers.photo_metadata import read_photo_metadata


def add_fallback_sources(
    annotation_files: list[AnnotationFile],
    caption_paths: list[str],
    dataset_paths: list[str],
    params: DatasetParams,
    options: ReaderOptions,
) -> list[AnnotationFile]:
    """Return `annotation_files`, with the first fallback source if none of them has captions.

    `caption_paths` are the candidate files under `dataset.captions`.
    """
    files = annotation_files
    if not any(file.has_captions and file.captions for file in files):
        files = [
            reread_flattened(file, options) if file.sidecar_image or not params.sidecars_only else file
            for file in files
        ]
    if not (_has_captions(files) or params.sidecars_only):
        list_paths = list(dict.fromkeys(dataset_paths + caption_paths))
        parallel_files = read_parallel_texts(caption_paths, list_paths, options)
        parallel_paths = {file.path for file in parallel_files}
        files = [file for file in files if file.path not in parallel_paths] + parallel_files
    if not (_has_captions(files) or params.caption_column) and params.captions == ".":
        files = files + read_photo_metadata(dataset_paths, options)
    return files


def _has_captions(annotation_files: list[AnnotationFile]) -> bool:
    """Return whether a file has captions, or has errors that may conceal them."""
    return any(file.has_captions and (file.errors or file.captions) for file in annotation_files)
