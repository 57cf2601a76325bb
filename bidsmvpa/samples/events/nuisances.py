"""Alternative explanations from recorded columns: each becomes regressors in sample space, whatever its name or type.

A column that the user names is copied to ``nuisance.NAME``. Every other column of the events, the table of betas or
participants.tsv is read from ``events.NAME``.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from bidsmvpa.errors import UsageError
from bidsmvpa.io.tables.conditions import resolve_column
from bidsmvpa.records import Array, Events, Nuisance, Target, factorize_columns, find_first_rows, is_constant_within
from bidsmvpa.records.cells import parse_numbers
from bidsmvpa.samples.events.derived import iter_derived_columns

NUISANCE_PREFIX = "nuisance."
FACTOR_PREFIX = "factor."  # Marks each column of a target such as `a+b`.
_NUMBER_WITH_UNIT = re.compile(r"([-+]?[\d.,]+) ?(?:\+|([a-z%]+))")
_MAX_FEW_VALUES = 12  # With more distinct numbers, a column is a quantity.
_MAX_LEVELS = 16  # With more, the levels are items.
_MAX_ITEM_COLUMNS = 512  # More items share columns, with random signs.
_MIN_NESTED_FIT = 0.9
_MIN_ITEM_FIT = 0.3
_MIN_CROSSING_FRACTION = 0.1  # Of the events, in levels that occur in several classes.
_MIN_NUMERIC_ITEMS = 8
_MAX_KNOTS = 7
_MAX_SPECIAL_VALUES = 3
_MIN_CLOCK_FIT = 0.99


def add_nuisances(rows: pd.DataFrame, names: Sequence[str], targets: Sequence[str]) -> pd.DataFrame:
    """Copy the columns ``names`` to ``nuisance.NAME``."""
    columns = [resolve_column(rows, name, "--nuisance") for name in names]
    if overlap := [column for column in columns if column in targets]:
        raise UsageError(f"--nuisance {overlap[0].removeprefix('events.')} is the target itself. Name another column.")
    return rows.assign(**{NUISANCE_PREFIX + column.removeprefix("events."): rows[column] for column in columns})


def parse_cells(cells: Array) -> tuple[Array, Array]:
    """Return each cell's level and its number, or NaN. Missing values are a level, and ``71 y`` or ``89+`` a number."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    texts = [str(cell).strip().casefold() for cell in distinct]
    matches = [_NUMBER_WITH_UNIT.fullmatch(text) for text in texts]
    if len({match[2] for match in matches if match and match[2]}) <= 1:
        numbers = parse_numbers(match[1] if match else text for match, text in zip(matches, texts))
    else:
        numbers = parse_numbers(texts)
    numbers[np.isinf(numbers)] = np.nan
    levels = factorize_columns(np.where(np.isnan(numbers), texts, numbers.astype(str)))
    return levels[codes], numbers[codes]


def build_hats(values: Array, knots: Array) -> Array:
    """Return the basis (values, knots) of the functions that are linear between ``knots``, and constant beyond."""
    return np.column_stack([np.interp(values, knots, heights) for heights in np.eye(len(knots))])


def iter_column_nuisances(events: Events, target: Target) -> Iterator[Nuisance]:
    """Yield each column of the decoded events in each form that it can take, then the columns of the other events."""
    table, is_decoded = events.table, events.codes >= 0
    decoded = _DecodedRows(events, target)
    is_other = ~is_decoded
    if "is_phase" in table:  # Any pattern in these is measured instead; see `Neighbours`.
        is_other &= table["is_phase"].ne(True).to_numpy()

    def encode_column(name: str, levels: Array, numbers: Array, is_named: bool = False) -> Iterator[Nuisance]:
        is_shared = decoded.find_shared_levels(levels)[levels]  # Two items can have one value by chance.
        for kind, features, role in decoded.iter_forms(levels, numbers):
            regressors = events.respond(features - features.mean(axis=0), is_decoded)[0]
            is_nested = kind in ("line", "spline") and is_shared.mean() < _MIN_CROSSING_FRACTION
            role = "named" if is_named and role != "negligible" else role
            yield Nuisance(name, regressors, kind, role, int(levels.max()) if is_nested else 0)

    independent = {}
    for name, cells, is_named in _iter_columns(table, events.codes):
        levels, numbers = parse_cells(cells)
        column = factorize_columns(levels[is_decoded]), numbers[is_decoded]
        yield from (forms := list(encode_column(name, *column, is_named)))
        if any(form.role == "restating" for form in forms):
            continue
        is_combinable = forms and FACTOR_PREFIX + name not in table  # Combined, the factors are the target.
        if is_combinable and all(form.kind != "items" or form.role == "negligible" for form in forms):
            independent[name] = column
        if is_other.any() and not is_constant_within(levels[is_other], table["kind"][is_other]):
            features = encode_other_rows(factorize_columns(levels[is_other]), numbers[is_other])
            responses = list(events.respond(features - features.mean(axis=0), is_other)[: events.SHIFT_COUNT])
            role = "named" if is_named else "recorded"
            yield Nuisance(f"{name} of the other events", np.hstack(responses), "events", role)
    trials = factorize_columns(
        decoded.runs, decoded.table.get("epoch", decoded.table.get("block", decoded.table.index))
    )
    for name, column in iter_derived_columns(independent, decoded.basis, decoded.runs, trials) if independent else ():
        yield from encode_column(name, *column)


def _iter_columns(table: pd.DataFrame, codes: Array) -> Iterator[tuple[str, Array, bool]]:
    """Yield the name and the cells of each column but the target and the timing, and whether the user named it."""
    is_decoded = codes >= 0
    for column in table:
        name, cells = column.partition(".")[2], table[column].to_numpy(object)
        if column.startswith(NUISANCE_PREFIX):
            yield name, cells, True
        elif column.startswith("events.") and name not in ("onset", "duration") and NUISANCE_PREFIX + name not in table:
            is_target = "original" in table and (cells == table["original"].to_numpy(object)).all()
            if FACTOR_PREFIX + name in table:  # It can explain only classes that merge its values.
                is_target = is_constant_within(cells[is_decoded], codes[is_decoded])
            yield from [] if is_target else [(name, cells, False)]


def summarize_columns(table: pd.DataFrame, reference: pd.DataFrame) -> dict[str, float]:
    """Return a subject's mean of each events column: of its numbers, or of the commonest level in ``reference``."""
    means = {}
    for column in (column for column in reference if column.startswith("events.") and column in table):
        numbers = parse_numbers(cells := table[column])
        is_numeric = np.isfinite(parse_numbers(reference[column])).any()
        values = numbers[np.isfinite(numbers)] if is_numeric else cells == reference[column].mode()[0]
        means[f"{column} (mean over trials)"] = float(np.mean(values)) if len(values) else np.nan
    return means


def encode_other_rows(levels: Array, numbers: Array) -> Array:
    """Return the features of a column of undecoded events: a spline, or indicators of its commonest levels."""
    if _is_quantity(levels, numbers):
        return _encode_quantity(levels, numbers)
    return levels[:, None] == np.argsort(-np.bincount(levels))[:_MAX_LEVELS]


def _is_quantity(levels: Array, numbers: Array) -> bool:
    return len(np.unique(levels[np.isfinite(numbers)])) > min(_MAX_FEW_VALUES, max(len(levels) / 3, 3))


def _encode_quantity(levels: Array, numbers: Array, max_knots: int = _MAX_KNOTS) -> Array:
    """Return a linear spline, and an indicator for each value that stands apart: n/a, a word, or a frequent code."""
    counts = np.bincount(levels)
    is_special = np.isnan(numbers) | (counts[levels] > max(len(levels) / 10, 3 * np.median(counts)))
    is_special = is_special if not is_special.all() else np.isnan(numbers)
    regular = numbers[~is_special]
    knots = np.unique(np.quantile(regular, np.linspace(0, 1, int(np.clip(len(regular) // 8, 2, max_knots)))))
    special_counts = np.bincount(levels[is_special])
    special_levels = np.argsort(-special_counts)[: min(np.count_nonzero(special_counts), _MAX_SPECIAL_VALUES)]
    hats = np.where(is_special[:, None], 0, build_hats(np.nan_to_num(numbers), knots))
    return np.hstack([hats, levels[:, None] == special_levels])


@dataclass(frozen=True)
class _DecodedRows:
    """Relates a column of the decoded events to their target."""

    events: Events
    target: Target

    @cached_property
    def table(self) -> pd.DataFrame:
        return self.events.table.filter(["subject", "chunk", "side", "item", "family", "onset", "epoch", "block"])[
            self.events.codes >= 0
        ]

    @cached_property
    def codes(self) -> Array:
        return self.events.codes[self.events.codes >= 0]

    @cached_property
    def classes(self) -> Array:
        """The codes, made distinct for each side of a cross-classification."""
        return factorize_columns(self.codes, self.table.get("side", self.codes))

    @cached_property
    def basis(self) -> Array:
        """An orthonormal basis of the centred target."""
        values = self.target.to_columns(self.codes)
        return np.linalg.qr(values - values.mean(axis=0))[0]

    @cached_property
    def runs(self) -> Array:
        return factorize_columns(*(self.table[name] for name in ("subject", "chunk") if name in self.table))

    @cached_property
    def held_apart(self) -> list[Array]:
        """The groupings whose groups are never on both sides of a fold, where there are several."""
        others = (factorize_columns(self.table[name]) for name in ("side", "item", "family") if name in self.table)
        return [groups for groups in (self.runs, *others) if groups.any()]

    def iter_forms(self, levels: Array, numbers: Array) -> Iterator[tuple[str, Array, str]]:
        """Yield each form's kind, its features, and its role unless the user names the column."""
        if not levels.any() or ("side" in self.table and is_constant_within(levels, self.table["side"])):
            return
        counts = np.bincount(levels)
        is_quantity = _is_quantity(levels, numbers)
        is_function = self._is_function_of_target(levels, numbers)
        role = "restating" if is_function else "recorded"
        if is_quantity and not self._is_identifier(levels, numbers):
            # A spline covers any function but can imitate the classes, so only a line proves a near-perfect confound.
            for kind, max_knots in (("line", 2), ("spline", _MAX_KNOTS)):
                yield kind, _encode_quantity(levels, self._subtract_clock(numbers), max_knots), role
        is_numeric_target = not self.target.classes and not self.target.period
        if is_numeric_target and not is_function and len(np.unique(numbers[np.isfinite(numbers)])) > 2:
            yield (
                "combination",
                np.nan_to_num(numbers - np.nanmean(numbers))[:, None] / np.nanstd(numbers),
                "negligible",
            )
        recurring = np.flatnonzero(counts > 1)
        if is_quantity and counts[recurring].sum() - counts.max() < (len(levels) - counts.max()) / 2:
            return
        sums = np.column_stack([np.bincount(levels, column) for column in self.basis.T])
        fits = np.linalg.svd(sums / np.sqrt(counts)[:, None], compute_uv=False) ** 2
        nested_count = int(np.count_nonzero(fits > _MIN_NESTED_FIT))
        has_items = len(counts) > _MAX_LEVELS or (nested_count > 0 and len(recurring) > nested_count + 2)
        if is_function:  # Unless each of many items has a value of its own, as in a regression on ratings.
            has_items = is_numeric_target and len(counts) >= _MIN_NUMERIC_ITEMS
        # Items belong to one class each, but for n/a and rare fillers. Few levels that cross more are categories too.
        crossing_counts = np.sort(counts[self.find_shared_levels(levels)])[:-1]
        is_crossing = bool(self.target.classes) and crossing_counts.sum() >= _MIN_CROSSING_FRACTION * len(levels)
        if len(recurring) and (not has_items or (is_crossing and len(counts) <= _MAX_LEVELS)):
            yield "levels", levels[:, None] == recurring, "restating" if self._is_code_with_gaps(levels) else role
        if has_items and (indicators := self._encode_items(levels)).size:
            chance_fit = (len(counts) - 1) / (len(levels) - 1)  # Items that cross the classes cannot give an effect.
            is_crossed = fits[0] - chance_fit < _MIN_ITEM_FIT * (1 - chance_fit)
            yield "items", indicators, "negligible" if is_crossed else role

    def _is_function_of_target(self, levels: Array, numbers: Array) -> bool:
        """If the target's values hardly recur, so that any column is their function, it must keep their order."""
        if not is_constant_within(levels, self.classes):
            return False
        if self.target.classes or 3 * (self.classes.max() + 1) <= len(levels):
            return True
        order = np.argsort(self.codes, kind="stable")
        steps = np.diff(numbers[order])
        is_binned = np.count_nonzero(np.diff(levels[order])) <= levels.max() + 1 <= min(_MAX_LEVELS, len(levels) / 3)
        return bool(is_binned or (steps >= 0).all() or (steps <= 0).all())

    def find_shared_levels(self, levels: Array) -> Array:
        """Return a mask of the levels that occur in several classes."""
        return np.bincount(levels[find_first_rows(factorize_columns(levels, self.codes))]) > 1

    def _is_code_with_gaps(self, levels: Array) -> bool:
        """Return whether each class has one level of its own, and all other rows share one more, such as n/a."""
        is_shared = self.find_shared_levels(levels)
        owners = self.codes[~is_shared[levels]]
        return bool(self.target.classes and is_shared.sum() == 1 and len(set(owners)) == self.target.width)

    def _is_identifier(self, levels: Array, numbers: Array) -> bool:
        """Return whether the numbers count the stimuli of each class consecutively, so that they are names."""
        steps = np.diff(np.unique(numbers[np.isfinite(numbers)]))
        is_of_subjects = "subject" in self.table and is_constant_within(levels, self.table["subject"])
        return bool(not is_of_subjects and np.mean(steps == 1) > 0.7 and is_constant_within(self.codes, levels))

    def _subtract_clock(self, numbers: Array) -> Array:
        """Make times from the start of the run relative to the onset, in any unit."""
        is_finite = np.isfinite(numbers)
        onsets = self.table["onset"].to_numpy(float) if "onset" in self.table else np.zeros(len(numbers))
        if (
            not np.ptp(onsets[is_finite]) > 0
            or np.corrcoef(numbers[is_finite], onsets[is_finite])[0, 1] ** 2 < _MIN_CLOCK_FIT
        ):
            return numbers
        residuals = numbers - np.polyval(np.polyfit(onsets[is_finite], numbers[is_finite], 1), onsets)
        return (residuals / np.nanstd(numbers)).round(6)

    def _encode_items(self, levels: Array) -> Array:
        """Return indicators of the levels that can be on both sides of a fold."""
        is_recurring = np.bincount(levels) > 1
        for groups in self.held_apart:
            is_recurring &= np.bincount(levels[find_first_rows(factorize_columns(levels, groups))]) > 1
        rows, count = np.flatnonzero(is_recurring[levels]), int(is_recurring.sum())
        indices = (np.cumsum(is_recurring) - 1)[levels[rows]]
        indicators = np.zeros((len(levels), min(count, _MAX_ITEM_COLUMNS)))
        indicators[rows, indices % _MAX_ITEM_COLUMNS] = np.random.default_rng(0).choice([-1, 1], count)[indices]
        return indicators
