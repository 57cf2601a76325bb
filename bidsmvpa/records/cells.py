"""Parse the cells of a user's table: numbers in any spelling, missing values and class names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from bidsmvpa.records.codes import MISSING, Array

MISSING_TOKENS = {MISSING, "na", "nan", "#n/a", "<na>", "null", "."}
"""How R, Python, MATLAB, SPSS and spreadsheets write a missing number."""
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+\.\d+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def has_ambiguous_commas(cells: Sequence[str]) -> bool:
    """Return whether every comma in ``cells`` could mark either decimals or thousands."""
    commas = [cell for cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
    return bool(commas) and all(map(_THOUSANDS.fullmatch, commas))


def parse_numbers(values: Iterable[object]) -> Array:
    """Parse ``values`` as floats, with NaN for non-numbers. Ambiguous commas are read so as to keep the order."""
    codes, distinct = pd.factorize(np.array(list(values), object), use_na_sentinel=False)
    numbers = pd.to_numeric(distinct, errors="coerce").astype(float)
    unparsed = [index for index in np.flatnonzero(np.isnan(numbers)) if isinstance(distinct[index], str)]
    cells = [unicodedata.normalize("NFKC", distinct[index]).replace("\N{MINUS SIGN}", "-") for index in unparsed]
    marks_thousands = has_ambiguous_commas(cells) and bool((np.abs(numbers) >= 100).any())
    for index, cell in zip(unparsed, cells):
        if _GROUPED.fullmatch(cell) or _DECIMAL_COMMA.fullmatch(cell):
            cell = cell.replace(",", "" if marks_thousands or "." in cell else ".")
        numbers[index] = pd.to_numeric(cell, errors="coerce") if cell[-1:].isdigit() else np.nan
    return numbers[codes]


def normalise_integer(cell: str) -> str:
    """Return ``1`` for ``1.0``, which table libraries write in a column with a missing value."""
    return match[1] if (match := re.fullmatch(r"(-?\d+)\.0+", cell)) else cell


def normalise_column(column: pd.Series) -> pd.Series:
    """Give each integer, and missing values, one spelling. In a non-numeric column, ``NA`` stays a string."""
    cells = [cell for cell in column.unique() if isinstance(cell, str)]
    missing = [cell for cell in cells if cell.casefold() in MISSING_TOKENS]
    present = [cell for cell in cells if cell not in missing]
    is_numeric = bool(present) and bool(np.isfinite(parse_numbers(present)).all())
    changes = {cell: normalise_integer(cell) for cell in present if is_numeric or normalise_integer(cell) in present}
    changes |= {cell: MISSING for cell in missing if is_numeric or cell.startswith("#")}
    changes = {old: new for old, new in changes.items() if old != new}
    return column.map(lambda cell: changes.get(cell, cell)).astype(object) if changes else column


def map_number_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each integer that ``names`` spells in several ways to its plain spelling. ``01`` is not ``1``."""
    plain_names = {name: normalise_integer(name) for name in names}
    spelling_counts = Counter(plain_names.values())
    return {name: plain for name, plain in plain_names.items() if spelling_counts[plain] > 1}
