"""Finds the separator and header of a text file or worksheet, and yields its rows as entries."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.spreadsheets import unescape_cell
from wsuic_tf.core.readers.caption_rows import CAPTION_CHECKSUM_COLUMN
from wsuic_tf.core.readers.columns import (
    AMBIGUOUS_IMAGE_COLUMNS,
    IMAGE_COLUMNS,
    IMAGE_FIELD,
    VALUE_COLUMNS,
    VALUE_FIELD,
    ColumnNames,
    find_columns,
    find_selected_columns,
)
from wsuic_tf.core.readers.image_names import is_image_file_name, is_image_id
from wsuic_tf.core.readers.text_files import SAMPLE_SIZE, Entry, read_lines

type Row = tuple[int, list[str]]
"""A line number and the cells up to the last that is not blank."""

SEPARATORS = "\t|;,"
EXTRA_CELLS_FIELD = "(extra cells)"

_MAX_ROW_LINES = 100
_SENTENCE_TERMINATORS = tuple(".!?。！？")
_TOKEN_LINE = re.compile(r"[^#]+\.\w{3,4}(#\w+)?#\d+\s")
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_STRING_LIST = re.compile(rf"\s*\[(?:\s*{_STRING}\s*,?)*+\s*\]\s*")


class Layout(NamedTuple):
    separator: str
    first_line: int
    header: list[str]


def trim_row(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def split_rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Yields the non-blank rows. A quote that is not valid CSV quoting stays in the text."""
    source = enumerate(lines, 1)
    pending: deque[tuple[int, str]] = deque()

    def peek_lines() -> Iterator[str]:
        for index in range(_MAX_ROW_LINES):
            if index == len(pending):
                pending.extend(itertools.islice(source, 1))
            if index == len(pending) or (index and _TOKEN_LINE.match(pending[index][1])):
                return  # Token files leave quotes open, and their next line is the next caption.
            yield pending[index][1].rstrip(" ") + "\n"

    while first := (pending.popleft() if pending else next(source, None)):
        number, line = first
        cells = line.split(maxsplit=1) if separator == " " else line.split(separator)
        if '"' in line and separator != " " and any(c.lstrip().startswith('"') for c in cells):
            pending.appendleft(first)
            rows = csv.reader(peek_lines(), delimiter=separator, skipinitialspace=True, strict=True)
            try:
                cells, line_count = next(rows), rows.line_num
            except csv.Error:
                cells, line_count = [re.sub(r'^\s*"([^"]*)"\s*$', r"\1", c) for c in cells], 1
            for _ in range(line_count):
                pending.popleft()
        if trim_row(cells):
            yield number, cells


def read_text_entries(path: Path, columns: ColumnNames) -> Iterator[Entry]:
    """Yields the rows of a table, or the lines of plain text as `VALUE_FIELD`."""
    head = list(itertools.islice(read_lines(path), SAMPLE_SIZE))
    samples = {separator: list(split_rows(head, separator)) for separator in SEPARATORS + " "}
    is_table = path.suffix.lower() in (".csv", ".tsv")
    if layout := find_layout(samples, columns) or infer_layout(samples, columns, is_table):
        return convert_rows(path, split_rows(read_lines(path), layout.separator), layout)
    lines = enumerate(read_lines(path), 1)
    return ((f"line {number}", {VALUE_FIELD: line}) for number, line in lines if line.strip())


def _find_value_columns(cells: list[str], columns: ColumnNames) -> tuple[str, ...]:
    selected = find_selected_columns(tuple(cells), columns.text, columns.label)
    return selected or find_columns(tuple(cells), *VALUE_COLUMNS)


def find_layout(samples: dict[str, list[Row]], columns: ColumnNames) -> Layout | None:
    """Returns the layout of a table with an image column, from its first rows by separator.

    The header is the first row that names an image column and a value column. Without one, the
    image column is recognised by its file names or ids.
    """
    rows = [(separator, *row) for separator in samples for row in samples[separator]]
    for separator, number, cells in sorted(rows, key=lambda row: row[1]):
        if any(map(is_image_file_name, cells)):
            break
        images = find_selected_columns(tuple(cells), columns.image)
        images += find_columns(tuple(cells), *IMAGE_COLUMNS, *AMBIGUOUS_IMAGE_COLUMNS)
        if separator != " " and images and _find_value_columns(cells, columns):
            return Layout(separator, number + 1, cells)
    matches = [match for item in samples.items() if (match := _match_image_column(*item))]
    return max(matches, key=lambda match: match[0])[1] if matches else None


def _match_image_column(separator: str, rows: list[Row]) -> tuple[int, Layout] | None:
    """Returns the number of rows with a file name or id and another cell, and their layout."""
    files = [
        (index, column)
        for index, (_, cells) in enumerate(rows)
        for column, cell in enumerate(cells[:1] if separator == " " else cells)
        if is_image_file_name(cell)
    ]
    has_title = bool(rows) and not is_image_id(rows[0][1][0])
    start, column = files[0] if files else (int(has_title), 0)
    data = [cells for _, cells in rows[start:] if len(cells) > 1]
    if files:  # Prose may mention a file too.
        match_count = sum(index == column for _, index in files)
        is_match = match_count >= start and 2 * match_count > len(rows) - start
    else:  # Prose may start with a count, as in "2 dogs".
        is_match = (
            all(is_image_id(cells[0]) for _, cells in rows[start:])
            and not (has_title and len(rows[0][1][-1].split()) > 1)
            and len(data) > 1
            and (len(data) > 9 or any(len(c[0]) > 2 or c[1].strip()[:1].isupper() for c in data))
        )
    if not is_match:
        return None
    score = sum(len(rows[i][1]) > 1 for i, c in files if c == column) if files else len(data)
    if headers := [row for row in rows[:start] if len(row[1]) > 1 and separator != " "]:
        named = [row for row in headers if find_columns(tuple(row[1]), *IMAGE_COLUMNS)]
        number, header = (named or headers)[-1]
        return score, Layout(separator, number + 1, header)
    width = max(2, column + 1, min(len(cells) for _, cells in rows[start:]))
    if column == 0 and all(cell.startswith(" ") for cells in data for cell in cells[2:]):
        width = 2  # The other separators are a sentence's punctuation.
    is_pair = width == 2 and any(c.isalpha() for cells in data for c in cells[1 - column])
    header = [VALUE_FIELD if is_pair else ""] * width
    header[column] = IMAGE_FIELD if files or is_pair else ""
    return score, Layout(separator, rows[start][0], header)


def infer_layout(
    samples: dict[str, list[Row]], columns: ColumnNames, is_table: bool
) -> Layout | None:
    """Returns the layout of a table without an image column; None for plain text."""
    single_column = None
    for separator in filter(samples.__contains__, SEPARATORS):
        for number, cells in samples[separator][: 3 if is_table else 1]:
            if (
                len(cells) == 1
                and len(cells[0].split()) < 3
                and _find_value_columns(cells, columns)
            ):
                single_column = single_column or Layout(separator, number + 1, cells)
    for separator in filter(samples.__contains__, SEPARATORS):
        rows = [row for row in samples[separator] if len(row[1]) > 1]
        if not rows:
            continue
        number, first = rows[0]
        is_header = not first[0] or all(
            len(cell.split()) < 4 and not cell.strip().isdigit() for cell in first
        )
        # In prose, a space follows each comma or semicolon, and their number varies.
        is_unspaced = 2 * sum(not cells[1].startswith(" ") for _, cells in rows) > len(rows)
        is_uniform = len(rows) > 1 and len({len(cells) for _, cells in rows}) == 1
        evidence = is_unspaced + is_uniform + (is_table and not single_column)
        is_named = (
            is_header
            and rows[0] in samples[separator][:3]
            and bool(_find_value_columns(first, columns))
        )
        is_majority = 2 * len(rows) > len(samples[separator])
        if (is_named and is_table) or (
            is_majority and (separator in "\t|" or evidence + is_named > 1)
        ):
            return Layout(separator, number + is_header, first if is_header else [""] * len(first))
    if single_column or not is_table:
        return single_column
    separator = "," if "," in samples else "\t"
    if _starts_with_title(rows := samples[separator]):
        return Layout(separator, rows[0][0] + 1, rows[0][1])  # --text_column must confirm it.
    return Layout(separator, 1, [VALUE_FIELD])


def _starts_with_title(rows: list[Row]) -> bool:
    """Whether the first row of a one-column table is a short name and every other a sentence."""
    if len(rows) < 3 or len(rows[0][1]) > 1:
        return False
    first, *others = (",".join(cells).strip() for _, cells in rows)
    if len(first.split()) > 2 or first.endswith(_SENTENCE_TERMINATORS):
        return False
    return all(text.endswith(_SENTENCE_TERMINATORS) for text in others) or (
        len(first.split()) == 1 and all(len(text.split()) > 2 for text in others)
    )


def convert_rows(path: Path, rows: Iterable[Row], layout: Layout) -> Iterator[Entry]:
    """Names the cells of each data row. An unnamed or repeated column gets its position."""
    separator, first_line, header = layout
    names: dict[str, None] = {}
    for position, name in enumerate(map(str.strip, header), 1):
        names[f"{name or 'column'}{position}" if not name or name in names else name] = None
    last = len(header) - 1
    # Surplus cells belong to the last column only if no other column could have produced them.
    can_join = not last or (last == 1 and header[1] != IMAGE_FIELD)
    can_join &= not find_columns((header[last],), *IMAGE_COLUMNS, *AMBIGUOUS_IMAGE_COLUMNS)
    can_join |= find_columns(tuple(header), "|".join(VALUE_COLUMNS)) == (header[last],)
    is_model_output = bool(find_selected_columns(tuple(header), CAPTION_CHECKSUM_COLUMN))
    for number, cells in rows:
        if number < first_line or cells == header:
            continue
        if problem := _diagnose_row(cells, layout, can_join):
            raise UserError(f"{path}, line {number}: {problem}.")
        if separator == "|" and len(cells) == last > 1 and re.match(r" *\d+ +\S", cells[-1]):
            cells[-1:] = cells[-1].split(maxsplit=1)  # A row of Flickr30k lacks its second bar.
        if is_model_output:
            cells = list(map(unescape_cell, cells))
        values = map(_parse_cell, [*cells[:last], separator.join(cells[last:]), *[""] * last])
        fields = dict(zip(names, values, strict=False))
        if IMAGE_FIELD in fields and not all(cell.startswith(" ") for cell in cells[last + 1 :]):
            fields[EXTRA_CELLS_FIELD] = True
        yield f"line {number}", fields


def _diagnose_row(cells: list[str], layout: Layout, can_join: bool) -> str | None:
    """Returns the cause and the fix if the cells of a row cannot be assigned to the columns."""
    separator, _, header = layout
    if len(cells) > len(header) and not can_join:
        return f"more cells than the header has; put text that holds {separator!r} in double quotes"
    for cell in cells:
        if "\n" in cell and separator in cell:
            parts = re.split(f"[\n{separator}]", cell)
            if separator == "\t" or any(map(is_image_file_name, parts)):
                return "a double quote encloses the following rows; close it or remove it"
    if len(header) > 1 and (len(cells) == 1 or separator == " "):
        first = re.split(r"[\s|;,]", cells[0].strip(), maxsplit=1)[0]
        if is_image_file_name(first) and not is_image_file_name(cells[0]):
            return f"no {separator!r} after '{first}'; use one separator throughout"
        if separator == " " and not (is_image_file_name(first) or is_image_id(first)):
            return "no image id at the start, unlike on the other lines; add one"
    return None


def _parse_cell(cell: str) -> Any:
    """Returns the items of a JSON, Python or NumPy list of strings, and other text unchanged."""
    if "[" in cell and _STRING_LIST.fullmatch(cell):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                return parse(f"[{','.join(re.findall(_STRING, cell))}]")
    return cell
