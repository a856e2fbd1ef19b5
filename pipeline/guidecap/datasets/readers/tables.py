"""Read records from delimited text and from workbooks, whether handwritten or exported."""

import csv
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain, islice, zip_longest
from statistics import mode
from typing import NamedTuple

from guidecap.datasets.names import IMAGE_SUFFIX_PATTERN, find_file_split, is_image_cell, parse_split_name
from guidecap.datasets.readers.annotations import AnnotationFile, ReaderOptions, Record
from guidecap.datasets.readers.columns import is_caption_column_name, is_known_column_name
from guidecap.datasets.readers.variants import is_language

PROBE_ROW_COUNT = 60  # rows from which the delimiter and the header are inferred
DELIMITERS = "\t|;, "  # the first one wins a tie

_OPTIONAL_SEPARATOR = "(?: ?:| [-\N{EN DASH}\N{EM DASH}])?"  # after the name, in a handwritten file
_NAME_AND_SPACE = re.compile(
    rf"^([^\t]+?{IMAGE_SUFFIX_PATTERN}(?:[.#]\w+)*){_OPTIONAL_SEPARATOR}\s+", re.IGNORECASE
)
_STEM_AND_SPACE = re.compile(rf"^ *(\w[\w./#-]*){_OPTIONAL_SEPARATOR}\s+")
_MISSING_PIPE = re.compile(r"^([^|]+\| \d)  +(?=[^|]*$)")  # in one row of Flickr30k's results.csv


class Row(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str = ""  # empty if any cell was quoted
    has_unclosed_quote: bool = False


def read_delimited(annotation_file: AnnotationFile, text: str, options: ReaderOptions) -> Iterator[Record]:
    lines = text.split("\n")  # `splitlines` also splits at characters that a caption may contain
    probe_lines = list(islice(filter(str.strip, lines), PROBE_ROW_COUNT))
    suffix_count = len(re.findall(IMAGE_SUFFIX_PATTERN, str(probe_lines).lower()))
    name_pattern = _NAME_AND_SPACE if 2 * suffix_count >= len(probe_lines) else _STEM_AND_SPACE

    def split_lines(lines: list[str], delimiter: str) -> Iterator[Row]:
        if delimiter == " ":  # only the space after the image name is a delimiter
            return _iterate_rows([name_pattern.sub("\\1\t", line) for line in lines], "\t")
        repaired_lines = [_MISSING_PIPE.sub(r"\1|", line) if "|" in line else line for line in lines]
        return _iterate_rows(repaired_lines, delimiter)

    def score_delimiter(delimiter: str) -> tuple[bool, int, int]:
        rows = [row.cells for row in split_lines(probe_lines, delimiter) if len(row.cells) > 1]
        image_count = sum(
            options.is_known_image(cells[0]) or any(map(is_image_cell, cells)) for cells in rows
        )
        header_score = max((sum(map(is_known_column_name, cells)) for cells in rows), default=0)
        return header_score > 1, image_count, 0 if image_count else header_score

    best_delimiter = max(DELIMITERS, key=score_delimiter)
    return _iterate_records(annotation_file, split_lines(lines, best_delimiter), options)


def read_workbook(annotation_file: AnnotationFile, options: ReaderOptions) -> Iterator[Record]:
    from openpyxl import load_workbook

    with closing(load_workbook(annotation_file.path, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            if sheet.sheet_state != "visible":
                continue
            sheet.reset_dimensions()  # some programs store incorrect dimensions
            text_rows = (["" if cell is None else str(cell) for cell in row] for row in sheet.values)
            rows = (Row(line, cells) for line, cells in enumerate(text_rows, 1) if "".join(cells).strip())
            split = find_file_split(sheet.title)
            split_cell = {"sheet": split} if split else {}
            language_cell = {"language": sheet.title} if is_language(sheet.title) else {}
            for line, record in _iterate_records(annotation_file, rows, options):
                yield line, language_cell | record | split_cell


def _iterate_records(
    annotation_file: AnnotationFile, rows: Iterator[Row], options: ReaderOptions
) -> Iterator[Record]:
    probe_rows = list(islice(rows, PROBE_ROW_COUNT))
    data_index, header = _find_header([row.cells for row in probe_rows], options)
    data_rows = probe_rows[data_index:]
    if not data_rows:
        return
    column_count = len(header) or mode(len(_rejoin_caption(row, 2)) for row in data_rows)
    columns = _create_column_names(header or [""] * column_count)
    is_caption_last = column_count == 2 or is_caption_column_name(columns[-1])

    for row in chain(data_rows, rows):
        if row.cells == header:  # concatenated tables repeat the header
            continue
        cells = _rejoin_caption(row, column_count) if is_caption_last else row.cells
        is_single_cell = len(cells) == 1 < column_count
        is_fragment = is_single_cell and not (is_image_cell(cells[0]) or options.is_known_image(cells[0]))
        if row.has_unclosed_quote:
            annotation_file.add_error(
                row.line, "a quote is not closed", 'Write "" for a quote inside quotes.'
            )
        elif is_fragment or "".join(cells[column_count:]).strip():
            cause = f"the table has {column_count} columns, but this row has {len(cells)}"
            annotation_file.add_error(row.line, cause, "Quote any caption that contains the delimiter.")
        else:
            yield row.line, dict(zip_longest(columns, cells[:column_count], fillvalue=""))


def _create_column_names(header: list[str]) -> list[str]:
    """Return unique column names, adding the position to a cell of `header` that is blank or repeated."""
    columns: dict[str, None] = {}  # an ordered set
    for position, name in enumerate(map(str.strip, header), 1):
        if name in columns:
            name = f"{name} {position}"
        columns[name or f"column_{position}"] = None
    return list(columns)


def _find_header(rows: list[list[str]], options: ReaderOptions) -> tuple[int, list[str]]:
    """Return the index of the first data row, below any title, and the header, which may be empty."""
    row_count = len(rows)
    image_indices = (index for index, cells in enumerate(rows) if any(map(is_image_cell, cells)))
    data_index = next(image_indices, row_count)
    header_scores = [
        0 if cells[0].isdigit() else sum(map(is_known_column_name, cells)) for cells in rows[:data_index]
    ]
    if not any(is_image_cell(cells[0]) for cells in rows):
        for index, score in enumerate(header_scores):
            if not score and options.is_known_image(rows[index][0]):
                data_index = index
                break
        # A preceding row with a digit in its first cell is not a title, but data whose image is missing.
        while 0 < data_index < row_count:
            first_cell, *other_cells = rows[data_index - 1]
            if not (re.search(r"\d", first_cell) and any(other_cells)):
                break
            data_index -= 1

    min_header_score = 1 if data_index == row_count else 2
    if max(header_scores, default=0) >= min_header_score:
        header_index = header_scores.index(max(header_scores))
        return header_index + 1, rows[header_index]
    if 0 < data_index < row_count:
        previous_row = rows[data_index - 1]
        has_short_cells = all(len(cell.split()) < 4 for cell in previous_row)
        if has_short_cells and len(previous_row) == len(rows[data_index]):
            return data_index, previous_row
    return data_index, []


def _is_data_row(cells: list[str]) -> bool:
    """Return whether `cells` contain an image name, or start with a likely stem: one word with a digit."""
    has_stem = len(cells) > 1 and len(cells[0].split()) == 1 and any(map(str.isdigit, cells[0]))
    return has_stem or any(is_image_cell(cell.strip('" ')) for cell in cells)


def _rejoin_caption(row: Row, column_count: int) -> list[str]:
    """Return the cells of `row`, joining an unquoted last column that was split at its punctuation.

    In prose, a space follows each comma; an extra cell has no leading space.
    """
    fragments = row.cells[column_count - 1 :]
    if len(fragments) <= 1 or row.delimiter not in (",", ";"):
        return row.cells
    is_prose = all(fragment.startswith(" ") for fragment in fragments[1:])
    if not is_prose or parse_split_name(fragments[-1]) or fragments[0].strip().isdigit():
        return row.cells
    return [*row.cells[: column_count - 1], row.delimiter.join(fragments)]


def _iterate_rows(lines: list[str], delimiter: str) -> Iterator[Row]:
    """Yield the rows of `lines`, except empty rows and comments."""
    line_index = 0
    while line_index < len(lines):
        row, line_count = _parse_row(lines, line_index, delimiter)
        first_cell = row.cells[0]
        is_comment = first_cell.startswith("#") and not any(row.cells[1:]) and not is_image_cell(first_cell)
        if "".join(row.cells).strip() and not is_comment:
            yield row
        line_index += line_count


def _parse_row(lines: list[str], line_index: int, delimiter: str) -> tuple[Row, int]:
    """Return the row that starts at `line_index`, and the number of lines that it spans."""
    line = lines[line_index]
    raw_cells = line.split(delimiter)
    if '"' not in line or not any(cell.lstrip().startswith('"') for cell in raw_cells):
        return Row(line_index + 1, raw_cells, delimiter), 1

    remaining_lines = (lines[index] + "\n" for index in range(line_index, len(lines)))
    unpadded_line = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line)
    for source in remaining_lines, [unpadded_line]:
        # In Flickr30k's results.csv, a quote after a pipe and a space is part of the caption.
        reader = csv.reader(source, delimiter=delimiter, skipinitialspace=delimiter != "|", strict=True)
        with suppress(csv.Error):
            cells = next(reader)
            # An unpaired quote matches one on a later line, which would merge the rows between them.
            row_lines = lines[line_index : line_index + reader.line_num]
            if len(row_lines) == 1 or sum(_is_data_row(text.split(delimiter)) for text in row_lines) <= 1:
                return Row(line_index + 1, cells), len(row_lines)
    # This is not CSV quoting, so the quotes are part of the caption: "Stop" says the sign.
    has_unclosed_quote = delimiter in ",;" and line.count('"') % 2 == 1
    return Row(line_index + 1, raw_cells, has_unclosed_quote=has_unclosed_quote), 1
