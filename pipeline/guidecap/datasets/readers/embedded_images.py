"""Extract the images embedded in tables and shards.

Each image is written when it is read, so memory stays bounded and later stages read ordinary files.
"""

import hashlib
import itertools
import re
from pathlib import Path

from guidecap.datasets.names import is_image, normalize_path, parse_split_name
from guidecap.datasets.readers.annotations import AnnotationFile, ReaderOptions

MAX_FILE_NAME_LENGTH = 60


class ImageExtractor:
    def __init__(self, annotation_file: AnnotationFile, options: ReaderOptions) -> None:
        self.annotation_file = annotation_file
        self.options = options
        self.digests_by_name: dict[str, str] = {}
        parent_directory = options.extraction_directory or Path()
        file_name = Path(annotation_file.path).name
        # The index distinguishes train/0.tar from test/0.tar.
        candidates = (parent_directory / f"{file_name}-{index}" for index in itertools.count())
        self.output_directory = next(directory for directory in candidates if not directory.exists())

    def extract_image(self, image_bytes: bytes, row_texts: list[str]) -> Path:
        """Write an image and return its absolute path. An image repeated within a split is one file.

        The file name is the first image name in `row_texts`, or else a hash of the content.
        """
        from guidecap.images.decoding import detect_suffix

        split_names = "".join(filter(parse_split_name, row_texts))
        digest = hashlib.sha256(split_names.encode() + image_bytes).hexdigest()[:16]
        stored_path = next(filter(is_image, row_texts), None) or digest + detect_suffix(image_bytes)
        stored_name = re.split(r"[/\\]", stored_path)[-1]
        name = re.sub(r"[^\w .-]|^\.", "_", stored_name[-MAX_FILE_NAME_LENGTH:])
        is_name_available = self.digests_by_name.setdefault(name.casefold(), digest) == digest
        image_path = self.output_directory / (name if is_name_available else f"{digest}-{name}")
        entry_name = normalize_path(image_path.absolute().as_posix())
        self.annotation_file.embedded_keys[entry_name] = f"{digest}/{name}"
        if self.options.extraction_directory:
            self.output_directory.mkdir(exist_ok=True)
            image_path.write_bytes(image_bytes)
            self.options.on_extracted(image_path.as_posix())
        return image_path.absolute()
