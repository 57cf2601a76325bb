"""Read tables as text, with ``n/a`` for an empty cell, and expand ``{subject}`` and ``{hemi}`` in paths."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bidsmvpa import limits
from bidsmvpa.errors import DataError, MissingInputError, format_list
from bidsmvpa.options.values import as_list
from bidsmvpa.records import MISSING, Array
from bidsmvpa.records.cells import MISSING_TOKENS, has_ambiguous_commas, parse_numbers

_MAX_TITLE_LINES = 20
type Columns = Sequence[str | tuple[str, ...]]  # A tuple lists alternative names of one column.


def read_text(path: Path) -> str:
    """Read a UTF-8 file."""
    try:
        limits.check(path.stat().st_size, limits.MAX_TABLE_BYTES, "bytes", path)
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise MissingInputError(f"Cannot read {path}: {error.strerror}. Check the path, or fetch the file.") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise DataError(f"{path} is not valid JSON ({error}). Correct it.") from None
    if not isinstance(content, dict):
        raise DataError(f"{path} must hold a JSON object, in braces. Correct it.")
    return content


def read_table(
    path: Path, required: Columns, optional: Columns = (), max_rows: int = limits.MAX_SAMPLES, index_name: str = ""
) -> pd.DataFrame:
    """Read a table of text, indexed by line number. The header is the first line with the ``required`` columns.

    Those and the ``optional`` ones match in any letter case. Unnamed columns are kept only if given an ``index_name``.
    """
    text = unicodedata.normalize("NFC", read_text(path)).replace("\N{NO-BREAK SPACE}", " ")
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip('\t,;" \x1a')}
    limits.check(len(lines) - 1, max_rows, "rows", path)
    start, separator, names = _find_header(path, list(lines.values()), required, optional)
    width = max(index for index, name in enumerate(names) if name) + 1
    indices = [index for index in range(width) if names[index] or index_name]
    rows = {}
    for number, line in list(lines.items())[start + 1 :]:
        cells = _split_cells(line, separator)
        if len(cells) < width or any(cells[width:]):
            raise DataError(
                f"Line {number} of {path} has {len(cells)} cells, but the header names {width} columns: {line[:60]!r}. "
                "Give every row one cell per column, with n/a for an empty one and no line break inside."
            )
        rows[number] = [cells[index] or MISSING for index in indices]
    columns = [names[index] or f"{index_name} {index + 1}" for index in indices]
    return pd.DataFrame(list(rows.values()), list(rows), columns, dtype=object)


def _split_cells(line: str, separator: str) -> list[str]:
    """Split one line at a time, so that an unmatched quotation mark cannot consume the following rows."""
    line = line.strip() if separator == " " else line
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t", strict=True))
    except csv.Error:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def _detect_separators(line: str, delimiters: str = "\t,;|") -> Iterator[str]:
    """Yield the delimiters of ``line``, the most likely first, because a column name may contain one."""
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t"]  # Otherwise the most frequent delimiter wins.
    with suppress(csv.Error):
        yield (delimiter := sniffer.sniff(line, delimiters).delimiter)
        yield from _detect_separators(line, delimiters.replace(delimiter, ""))


def _find_header(path: Path, lines: list[str], required: Columns, optional: Columns) -> tuple[int, str, list[str]]:
    """Return the header's index in ``lines``, its separator and the column names."""
    spellings = {normalize_column_name(name): name for column in (*required, *optional) for name in as_list(column)}
    for start, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in chain(_detect_separators(line.strip()), "\t "):  # Without a delimiter: one column, or spaces.
            cells = _split_cells(line, separator)
            names = [spellings.get(normalize_column_name(cell), cell) for cell in cells]
            names = [cell if name in cells else name for cell, name in zip(cells, names)]  # An exact spelling wins.
            is_title = separator == " " and re.search(r"[\t;]|,[^\d\n]", "\n".join(lines[start : start + 3]))
            if any(names) and not is_title and all(set(as_list(column)) & set(names) for column in required):
                if duplicates := {name for name in names if name and names.count(name) > 1}:
                    raise DataError(f"{path} has the column {format_list(duplicates)} twice. Rename or remove one.")
                return start, separator, names
    expected = format_list(" or ".join(as_list(column)[:3]) for column in required)
    actual = f"Its first line is {lines[0][:80]!r}" if lines else "It is empty"
    raise DataError(f"{path} needs a header with the columns {expected}. {actual}. Correct the header.")


def normalize_column_name(name: str) -> str:
    """Return one spelling for names that differ only in letter case, spaces or hyphens."""
    return re.sub(r"[\s-]+", "_", name.casefold())


def parse_numeric_column(table: pd.DataFrame, column: str, path: Path) -> Array:
    """Return a column as numbers, with NaN for a missing value. Any other cell raises an error that names its line."""
    cells = list(table[column])
    values = parse_numbers(cells)
    has_comma = np.array([cell.count(",") == 1 and "." not in cell for cell in cells], bool)
    is_ambiguous = has_comma.any() and (has_ambiguous_commas(cells) or any("." in cell for cell in cells))
    for index in np.flatnonzero(~np.isfinite(values) | (has_comma & is_ambiguous)):
        if (cell := cells[index]).casefold() not in MISSING_TOKENS:
            hint = " A comma could mark decimals or thousands." if "," in cell else ""
            problem = f"Line {table.index[index]} of {path} has {cell[:40]!r} in the column {column}.{hint}"
            raise DataError(f"{problem} Write a plain number, such as 1250.5, or n/a.")
    return values


def expand_subject(template: str, subject: str) -> str:
    """Substitute the label for ``{subject}``."""
    return template.replace("{subject}", subject)


def expand_hemispheres(template: str) -> list[Path]:
    """Return the left and right paths if ``template`` contains ``{hemi}``, and otherwise the one path."""
    return list(dict.fromkeys(Path(template.replace("{hemi}", side)) for side in "LR"))
