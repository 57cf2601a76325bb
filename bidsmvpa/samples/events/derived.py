"""Variables that follow from the recorded columns: the previous trial's value, and the combination of two columns.

There are too many to test them all, so only those are yielded that clearly predict the target by design.
"""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
from scipy.special import betainc

from bidsmvpa.records import Array, factorize_columns, find_first_rows, is_constant_within

_MAX_LEVELS = 6
_BIN_COUNT = 3
_MAX_PAIRED_COLUMNS = 30
_MIN_GAIN = 0.05  # In R-squared.
_ALPHA = 0.001  # Corrected over the derived variables.

type Column = tuple[Array, Array]  # Each event's level, and its number or NaN.


def iter_derived_columns(
    columns: Mapping[str, Column], basis: Array, runs: Array, trials: Array
) -> Iterator[tuple[str, Column]]:
    """Yield each name and column. ``basis`` spans the target, and the events are in order of time within ``runs``."""
    rows = find_first_rows(trials)
    values = basis[rows] - basis[rows].mean(axis=0)
    bins = {name: codes for name, column in columns.items() if (codes := _bin_column(*column)).any()}
    pairs = list(itertools.combinations(list(bins)[:_MAX_PAIRED_COLUMNS], 2))
    alpha = _ALPHA / max(len(bins) + len(pairs), 1)

    def fit_levels(codes: Array) -> tuple[float, int]:
        codes = factorize_columns(codes[rows])
        sums = np.column_stack([np.bincount(codes, column) for column in values.T])
        return float((sums**2 / np.bincount(codes)[:, None]).sum() / (values**2).sum()), int(codes.max())

    def is_predictive(codes: Array, known_fit: float = 0.0) -> bool:
        fit, count = fit_levels(codes)
        remainder = len(rows) - count - 1
        if not count or remainder < 1 or fit - known_fit < _MIN_GAIN:
            return False
        return bool(betainc(remainder / 2, count / 2, max(1 - fit, 0) / (1 - known_fit)) < alpha)

    previous = np.append(-1, rows[:-1])[trials]
    previous[runs[previous] != runs] = -1
    for name, codes in bins.items():
        if not is_constant_within(codes, runs) and is_predictive(np.where(previous < 0, -1, codes[previous])):
            levels, numbers = (np.append(part, filler)[previous] for part, filler in zip(columns[name], (-1, np.nan)))
            yield f"{name} of the previous trial", (factorize_columns(levels), numbers)
    fits = {name: fit_levels(codes)[0] for name, codes in bins.items()}
    for first, second in pairs:
        if is_predictive(codes := factorize_columns(bins[first], bins[second]), min(fits[first] + fits[second], 0.999)):
            yield f"{first} with {second}", (codes, np.full(len(codes), np.nan))


def _bin_column(levels: Array, numbers: Array) -> Array:
    """Return the levels if they are few, and otherwise the terciles of the numbers, with a bin for anything else."""
    if levels.max() < _MAX_LEVELS:
        return levels
    if not np.isfinite(numbers).any():
        return np.zeros_like(levels)
    edges = np.nanquantile(numbers, np.linspace(0, 1, _BIN_COUNT + 1)[1:-1])
    return np.where(np.isnan(numbers), _BIN_COUNT, np.searchsorted(edges, numbers))
