"""Apply conditions such as ``correct=1`` or ``run<7`` to a table of text."""

import operator
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from bidsmvpa.errors import DataError, NothingMatchedError, UsageError, format_hint, format_list
from bidsmvpa.options.settings import ACQUISITION, strip_entity
from bidsmvpa.options.tokens import Condition
from bidsmvpa.records import MISSING, Array
from bidsmvpa.records.cells import MISSING_TOKENS, has_ambiguous_commas, normalise_integer, parse_numbers

_ENTITY_NAMES = {key: name for name, key in ACQUISITION.items()}
_COMPARISONS = {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge}
_ANY_NUMBER = "-inf..inf"


def resolve_column(rows: pd.DataFrame, name: str, option: str, patterns: Sequence[str] = ()) -> str:
    """Return the column for a user's ``name``, which is compared to ``patterns``, if any.

    An entity takes precedence over an events column of its name, unless only the events column can select rows.
    """
    entity, bare_name = _ENTITY_NAMES.get(name, name), name.removeprefix("events.")
    names = [column.removeprefix("events.") for column in rows if column.startswith("events.")]
    matches = [other for other in names if other.casefold() == bare_name.casefold()]
    matches = [bare_name] if bare_name in names else matches
    column = f"events.{matches[0]}" if matches else ""
    has_entity = entity in ACQUISITION and entity in rows and (rows[entity] != MISSING).any()
    if has_entity and (not column or _can_select(rows, entity, patterns) or not _can_select(rows, column, patterns)):
        return entity
    if len(matches) != 1:
        advice = f"Choose from: {format_list(names, 30)}.{format_hint(name, names)}"
        raise UsageError(f"{option} names the column {name!r}, which {rows['source'].iloc[0]} does not have. {advice}")
    if file := find_file_without(rows, column):
        raise DataError(f"{file} lacks the column {name!r} that {option} names and other runs have. Add it there.")
    return column


def _can_select(rows: pd.DataFrame, column: str, patterns: Sequence[str]) -> bool:
    """Whether one of ``patterns`` occurs in the study or, without patterns, whether the column varies."""
    values = list(rows[column].astype(str).unique())
    if not patterns:
        return len(values) > 1
    return any(match_values(values, part, column)[0].any() or is_in_study(rows, column, part) for part in patterns)


def resolve_condition(rows: pd.DataFrame, condition: Condition, option: str) -> tuple[str, str, str]:
    """Return the table's column, the relation and the value of ``condition``."""
    patterns = [_ANY_NUMBER] if condition.relation in _COMPARISONS else condition.patterns
    return resolve_column(rows, condition.column, option, patterns), condition.relation, condition.value


def match_rows(rows: pd.DataFrame, conditions: Iterable[Condition], option: str) -> Array:
    """Mark the rows that meet every condition."""
    is_match = np.ones(len(rows), bool)
    for condition in conditions:
        column = resolve_condition(rows, condition, option)[0]
        codes, values = pd.factorize(rows[column].astype(str))
        try:
            is_match &= _evaluate_condition(list(values), condition, column, rows)[codes]
        except LookupError as error:
            hint = f" For the events column, write events.{column}." if f"events.{column}" in rows else ""
            raise NothingMatchedError(
                f"{option} {condition}: no row of {rows['source'].iloc[0]} or the other runs has {error.args[0]!r}. "
                f"The column holds: {format_list(sorted(values))}.{format_hint(error.args[0], values)}{hint}"
            ) from None
    return is_match


def _evaluate_condition(values: list[str], condition: Condition, column: str, rows: pd.DataFrame) -> Array:
    """Mark the ``values`` that meet the condition. Raise ``LookupError`` if its value is probably a typo."""
    name = column.removeprefix("events.")
    relation, operand = condition.relation, condition.value
    if relation in _COMPARISONS:
        numbers = parse_numbers(values)
        if np.isnan(numbers).all() and not is_in_study(rows, column, _ANY_NUMBER):
            raise LookupError("a number")
        if has_ambiguous_commas(values):
            advice = "could mark decimals or thousands. Write plain numbers, such as 1250.5."
            raise DataError(f"The commas in the column {name} of {rows['source'].iloc[0]} {advice}")
        return _COMPARISONS[relation](numbers, float(operand))
    is_any_match = np.zeros(len(values), bool)
    patterns = [operand] if operand in values else condition.patterns
    for pattern in patterns:
        is_match, is_similar = match_values(values, pattern, column)
        if not is_match.any() and (is_similar.any() or (relation != "!=" and not is_in_study(rows, column, pattern))):
            raise LookupError(pattern)  # With !=, a value that never occurs is valid.
        if is_similar.any() and (similar := values[is_similar.argmax()]) not in patterns:
            advice = "Correct the files, name both, or select just one with a glob such as [a]bc."
            raise DataError(f"The column {name} has both {pattern!r} and {similar!r}. {advice}")
        is_any_match |= is_match
    return ~is_any_match if relation == "!=" else is_any_match


def is_in_study(rows: pd.DataFrame, column: str, pattern: str) -> bool:
    """Whether a run of any subject has a value that matches ``pattern``. Only otherwise is it a typo."""
    search = rows.attrs.get("search")
    return bool(search and any(match_values(values, pattern, column)[0].any() for values in search(column)))


def match_values(values: list[str], pattern: str, column: str) -> tuple[Array, Array]:
    """Mark the values that match, and the others that differ only in letter case or in a number's spelling."""
    if column in ACQUISITION:
        pattern = strip_entity(column, pattern)
    if pattern not in values and pattern.casefold() in MISSING_TOKENS:  # Another spelling of n/a.
        pattern = MISSING
    is_same_number = parse_numbers(values) == parse_numbers([pattern])[0]
    is_match = np.array(list(map(normalise_integer, values)), object) == normalise_integer(pattern)
    if pattern not in values:
        is_match |= np.array([fnmatchcase(value, pattern) for value in values], bool) | match_range(values, pattern)
    if column == "run":
        is_match |= is_same_number
    is_similar = np.array([value.casefold() == pattern.casefold() for value in values], bool)
    return is_match, is_similar & ~is_match if is_match.any() else is_similar | is_same_number


def match_range(values: Sequence[object], pattern: str) -> Array:
    """Mark the numbers in the closed range ``FIRST..LAST``. Any other ``pattern`` matches nothing."""
    try:
        first, last = (float(bound or "nan") for bound in pattern.split(".."))
    except ValueError:
        return np.zeros(len(values), bool)
    if "..." in pattern or not first <= last:
        raise UsageError(f"{pattern!r} is no valid range. Write the lower bound, two dots and the upper bound: 1..48.")
    numeric_values = parse_numbers(values)
    return (first <= numeric_values) & (numeric_values <= last)


def find_file_without(rows: pd.DataFrame, column: str) -> str | None:
    """Return an events file that lacks a column that other runs of its task have."""
    return rows.attrs.get("missing_columns", {}).get(column)
