"""Read ``participants.tsv``: its levels, subgroups, covariates and families."""

import re
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from bidsmvpa.errors import DataError, MissingInputError, NothingMatchedError, UsageError, format_hint, format_list
from bidsmvpa.io.tables.conditions import match_rows, match_values, resolve_condition
from bidsmvpa.io.tables.text_files import normalize_column_name, parse_numeric_column, read_json, read_table
from bidsmvpa.options.tokens import Condition, Term
from bidsmvpa.records import MISSING
from bidsmvpa.records.cells import MISSING_TOKENS, normalise_integer, parse_numbers

_MISSING_WORDS = re.compile(
    r"[-\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}?]+|n\.[ad]\.?|#null!|missing( data| value)?|unknown"
    r"|not (available|applicable|known|reported|recorded)"
)
_DERIVED_COVARIATES = ("motion", "n_samples")  # Taken from the subjects' results, unless the file has such a column.


def read_participants(bids: Path, columns: Sequence[str]) -> pd.DataFrame:
    """Return the table as text, indexed by label. It is empty if the file does not exist.

    ``columns`` match in any letter case, and every spelling of a missing value in them becomes ``n/a``.
    """
    path = bids / "participants.tsv"
    if not path.exists():
        return pd.DataFrame()
    table = read_table(path, ("participant_id",), columns)
    labels = table["participant_id"].str.replace(r"(?i)^sub-", "", regex=True)
    if len(repeats := labels[labels.duplicated()]):
        raise DataError(f"Line {repeats.index[0]} of {path} repeats the participant {repeats.iloc[0]!r}. Keep one row.")
    for column in table.columns.intersection(columns):
        levels = _read_levels(bids, column, table[column]) or ({"-": "minus"} if (table[column] == "+").any() else {})
        meanings = [levels.get(cell, cell).casefold() for cell in table[column]]
        is_missing = [meaning in MISSING_TOKENS or bool(_MISSING_WORDS.fullmatch(meaning)) for meaning in meanings]
        codes = {name.casefold(): code for code, name in levels.items() if code.isalpha()}  # "male" beside "M"
        cells = [cell if cell in levels else codes.get(cell.casefold(), cell) for cell in table[column]]
        table[column] = np.where(is_missing, MISSING, np.array(cells, object))
    return table.set_index(labels.rename(None))


def _read_levels(bids: Path, column: str, cells: pd.Series) -> dict[str, str]:
    """Return the name of each of ``cells`` that ``Levels`` declares for ``column``. Codes match by numeric value."""
    path = bids / "participants.json"
    sidecar = {normalize_column_name(key): entry for key, entry in read_json(path).items()} if path.exists() else {}
    entry = sidecar.get(normalize_column_name(column))
    levels = entry.get("Levels") if isinstance(entry, dict) else None
    if not isinstance(levels, dict):
        return {}
    names = {code: level.get("Description") if isinstance(level, dict) else level for code, level in levels.items()}
    names_by_value = {_parse_code(code): str(name or code).strip() for code, name in names.items() if code != MISSING}
    return {cell: name for cell in cells.unique() if (name := names_by_value.get(_parse_code(cell)))}


def _parse_code(code: str) -> float | str:
    return number if np.isfinite(number := parse_numbers([code])[0]) else code


def decode_levels(bids: Path, cells: pd.Series) -> pd.Series:
    """Replace numeric codes by distinct, non-numeric names. ``cells`` are unchanged if ``Levels`` declares none."""
    levels = _read_levels(bids, str(cells.name), cells)
    codes = cells[cells != MISSING]
    is_declared = codes.isin(levels)
    if not np.isfinite(parse_numbers(codes[is_declared])).any():
        return cells
    if not is_declared.all():
        raise DataError(
            f"{bids / 'participants.tsv'} has {codes[~is_declared].iloc[0]!r} in the column {cells.name} for "
            f"sub-{is_declared.idxmin()}, which is not among its Levels in participants.json. Correct the "
            "value, or add it to Levels. If the column is a quantity, remove its Levels."
        )
    names = codes.map(levels)
    codes = codes.map(lambda code: str(_parse_code(code))).map(normalise_integer)
    is_ambiguous = codes.groupby(names.str.casefold()).transform("nunique") > 1
    names = names.mask(is_ambiguous | np.isfinite(parse_numbers(names)), names + " (" + codes + ")")
    return names.reindex(cells.index, fill_value=MISSING)


def select_subject_conditions(bids: Path, conditions: Sequence[Condition]) -> tuple[Condition, ...]:
    """Return the conditions that name a column of participants.tsv."""
    columns = read_participants(bids, [condition.column for condition in conditions]) if conditions else ()
    return tuple(condition for condition in conditions if condition.column in columns)


def select_subgroup(bids: Path, conditions: Sequence[Condition], subjects: Sequence[str]) -> list[str]:
    """Return the ``subjects`` that meet the conditions. A missing value meets none."""
    path = bids / "participants.tsv"
    names = [condition.column for condition in conditions]
    table = read_required_columns(bids, names, "--where", subjects)
    rows = table.add_prefix("events.").assign(source=str(path))
    encoded = [Condition(f"events.{_encode_levels(bids, condition, rows)}") for condition in conditions]
    is_match = match_rows(rows, encoded, "--where") & (table[names] != MISSING).all(axis=1)
    subgroup = [subject for subject in subjects if is_match[subject]]
    if len(subgroup) < 2:
        problem = f"--where {' '.join(conditions)} leaves {len(subgroup)} of the participants in {path}"
        raise NothingMatchedError(f"{problem}, and a group needs two or more. Relax the conditions.")
    return subgroup


def _encode_levels(bids: Path, condition: Condition, table: pd.DataFrame) -> str:
    """Replace the names of levels in ``condition`` by their codes. A value that occurs in ``table`` is kept."""
    column, relation, value = resolve_condition(table, condition, "--where")
    levels = _read_levels(bids, column.removeprefix("events."), table[column])
    names = [name.casefold() for name in levels.values()]
    patterns = []
    for pattern in [value] if value.casefold() in names else condition.patterns:
        codes = list(compress(levels, match_values(names, pattern.casefold(), column)[0]))
        patterns += codes if codes and not match_values(list(table[column]), pattern, column)[0].any() else [pattern]
    return f"{column.removeprefix('events.')}{relation}{','.join(patterns) if levels else value}"


def read_covariates(bids: Path, terms: Sequence[Term], family: str | None, subjects: Sequence[str]) -> pd.DataFrame:
    """Return a row per subject and a numeric or text column per name in ``terms``, with NaN for missing values."""
    names = list(dict.fromkeys(name for term in terms for name in term.columns))
    columns = read_participants(bids, names).columns
    names = [name for name in names if name in columns or name not in _DERIVED_COVARIATES]
    if not names and not family:
        return pd.DataFrame(index=list(subjects))
    table = read_required_columns(bids, [*names, *filter(None, [family])], "--covariate or --family", subjects)
    covariates = pd.DataFrame({name: _parse_covariate(bids, table, name, subjects) for name in names}, list(subjects))
    return covariates.assign(**{"(family)": assign_families(table[family])}) if family else covariates


def assign_families(cells: pd.Series) -> pd.Series:
    """Return each subject's family. A subject with a missing value forms a family of one."""
    return cells.str.casefold().where(cells != MISSING, "sub-" + cells.index.to_series())


def read_required_columns(bids: Path, names: Sequence[str], option: str, subjects: Sequence[str]) -> pd.DataFrame:
    """Read the whole table, which must have the columns ``names`` and rows for ``subjects``."""
    path = bids / "participants.tsv"
    if not path.exists():
        raise MissingInputError(f"{option} needs {path}, which does not exist. Add it, with a column participant_id.")
    table = read_participants(bids, names)
    if name := next((name for name in names if name not in table), None):
        choices = f"{format_list(table, 30)}.{format_hint(name, table)}"
        raise UsageError(f"{option} names {name!r}, which is no column of {path}. It has: {choices}")
    if absent := [f"sub-{label}" for label in subjects if label not in table.index]:
        raise DataError(f"{path} has no row for {format_list(absent)}. Add them, spelled as their directories are.")
    return table


def _parse_covariate(bids: Path, table: pd.DataFrame, name: str, subjects: Sequence[str]) -> pd.Series:
    """Codes with ``Levels`` are text, in which letter case is ignored. A mostly numeric column must be all numeric."""
    cells = decode_levels(bids, table.loc[list(subjects), name])
    if np.isfinite(parse_numbers(cells)).sum() >= max((cells != MISSING).sum() / 2, 1):
        path = bids / "participants.tsv"
        rows = table.set_index(read_table(path, ("participant_id",)).index)  # Errors name the line number.
        return pd.Series(parse_numeric_column(rows.iloc[table.index.get_indexer(subjects)], name, path), cells.index)
    words = cells.mask(cells == MISSING)
    return words.groupby(words.str.casefold()).transform("first").astype(object)
