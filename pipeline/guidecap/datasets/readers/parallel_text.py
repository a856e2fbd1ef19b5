"""Read text files whose line n describes the image on line n of an image list, as in Multi30k."""

import posixpath
import re
from collections import Counter, defaultdict

from guidecap.base.errors import UserError, format_choices
from guidecap.datasets.names import find_file_split, get_suffix, is_image_cell
from guidecap.datasets.parameter_names import DATASET_CAPTIONS
from guidecap.datasets.readers.annotations import AnnotationFile, ReaderOptions
from guidecap.datasets.readers.content import is_prose
from guidecap.datasets.readers.errors import CREATE_TABLE_HINT
from guidecap.datasets.readers.formats import read_text
from guidecap.datasets.readers.variants import is_language

_PLAIN_TEXT_SUFFIXES = ".txt", ".lst", ".list", ".images", ""
_ROLE_WORD = re.compile(
    r"(?<![a-z])(?:ims|imgs?|images?|ids|(?:file)?names|files|list|caps|captions?|descriptions?)(?![a-z])"
)


def read_parallel_texts(
    text_paths: list[str], list_paths: list[str], options: ReaderOptions
) -> list[AnnotationFile]:
    """Read each of `text_paths` that has the name of an image list among `list_paths`, a superset."""
    lists_by_key = defaultdict(list)
    empty_paths = []
    keys = {path: _get_pairing_key(path) for path in list_paths if _is_plain_text(path)}
    key_counts = Counter(keys.values())
    for path in (path for path, key in keys.items() if key_counts[key] > 1):
        file = AnnotationFile(path)
        names = _read_lines(file, options)
        if not (names or file.errors) and find_file_split(path):
            empty_paths.append(path)
        elif 2 * sum(is_image_cell(name) or options.is_known_image(name) for name in names) > len(names):
            lists_by_key[keys[path]].append((path, names))

    files_by_list = defaultdict(list)
    for path in filter(_is_plain_text, text_paths):
        image_lists = lists_by_key.get(_get_pairing_key(path), [])
        if not image_lists or path in dict(image_lists):
            continue
        file = AnnotationFile(path)
        lines = _read_lines(file, options)
        is_text = 2 * (sum(map(is_prose, lines)) + file.generated_count) > len(lines)
        if file.errors and (is_text or not lines):
            raise file.errors[0]
        if not is_text:
            continue
        directory = posixpath.dirname(path)
        image_lists = [item for item in image_lists if posixpath.dirname(item[0]) == directory] or image_lists
        list_path, names = image_lists[0]
        if any(other_names != names for _, other_names in image_lists):
            cause = f"its lines may describe the images of {format_choices(dict(image_lists))}"
            raise UserError(cause, location=path, hint=CREATE_TABLE_HINT)
        if len(lines) != len(names):
            cause = f"the file has {len(lines):,} lines, but {list_path} lists {len(names):,} images"
            raise UserError(cause, location=path, hint="Write one line per image, in the same order.")
        for line_number, (name, line) in enumerate(zip(names, lines, strict=True), 1):
            file.add_entry(line_number, name, [line])
        file.columns = {"image": [list_path]}
        file.inferred_split = find_file_split(list_path)
        files_by_list[list_path].append(file)
    if files_by_list and empty_paths:  # its split would be omitted
        raise UserError("the file is empty", location=empty_paths[0], hint="Restore or remove it.")
    return [_merge_numbered_files(files) for files in files_by_list.values()]


def _is_plain_text(path: str) -> bool:
    suffix = get_suffix(path.removesuffix(".gz"))
    return suffix in _PLAIN_TEXT_SUFFIXES or bool(is_language(suffix[1:]))


def _get_pairing_key(path: str) -> str:
    """Return what the two names share: `train` for `train.en.gz`, `train_ims.txt` and `train_caps.txt`."""
    name = posixpath.basename(path).lower().partition(".")[0]
    return "_".join(re.findall(r"[^\W_]+", _ROLE_WORD.sub("", name)))


def _read_lines(file: AnnotationFile, options: ReaderOptions) -> list[str]:
    """Return the lines of `file`. Generated lines are blank, and retain their position."""
    lines = read_text(file, options.encoding).removesuffix("\n").split("\n")
    while lines and not lines[-1].strip() and not file.generated_count:
        lines.pop()
    return lines


def _merge_numbered_files(files: list[AnnotationFile]) -> AnnotationFile:
    """Merge the texts of one image list, such as `train.1.en` and `train.2.en`."""
    first_file, *other_files = files
    paths = [file.path for file in files]
    if len({re.sub(r"\.\d+(?=\.)", "", path) for path in paths}) > 1:
        raise UserError(
            f"the captions of {first_file.columns['image'][0]} may be in {format_choices(paths)}",
            hint=t"Keep one language in each directory, and select it with {DATASET_CAPTIONS}.",
        )
    for file in other_files:
        first_file.errors += file.errors
        first_file.blank_count += file.blank_count
        first_file.generated_count += file.generated_count
        for key, entry in file.entries.items():
            first_file.entries[key].captions += entry.captions
    return first_file
