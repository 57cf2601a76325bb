"""Reject duplicated data. The same scan on both sides of a fold is an input error, not a finding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bidsmvpa.errors import DataError
from bidsmvpa.records import Array, Layout, Samples, find_first_rows

_MIN_DISTINCT_VALUES = 9  # Fewer or coarser values can repeat by chance.


def validate_distinct_samples(samples: Samples) -> None:
    """Raise ``DataError`` if a sample equals another, or if a run equals another up to rescaling."""
    X, table = samples.X, samples.table
    if not X.size:
        return
    subset = np.ascontiguousarray(X[:, :: max(X.shape[1] // 64, 1)])
    buckets: dict[bytes, list[int]] = {}
    for row, values in enumerate(subset):
        bucket = buckets.setdefault(values.tobytes(), [])
        for earlier_row in bucket[:8]:
            if np.array_equal(X[earlier_row], X[row]) and len(np.unique(X[row])) >= _MIN_DISTINCT_VALUES:
                raise _make_duplicate_error(_describe_sample(table, earlier_row), _describe_sample(table, row))
        bucket.append(row)
    chunks = Layout.from_table(table).chunk
    runs = np.split(subset[np.argsort(chunks, kind="stable")], np.cumsum(np.bincount(chunks))[:-1])
    steps = {row: np.diff(run[:64], axis=0) for row, run in zip(find_first_rows(chunks), runs) if len(run) > 4}
    varying_steps = {row: steps[row] for row in steps if len(np.unique(steps[row][:, :4])) >= _MIN_DISTINCT_VALUES}
    if pair := _find_duplicate_pair(varying_steps, max_similarity=1 - 1e-6):
        raise _make_duplicate_error(*(f"the run that starts with {_describe_sample(table, row)}" for row in pair))


def validate_distinct_series(steps: Mapping[Any, Array]) -> None:
    """Raise ``DataError`` if two BOLD series are one scan. ``steps`` holds first differences as (time, features)."""
    if pair := _find_duplicate_pair(steps, max_similarity=0.98):
        raise _make_duplicate_error(*pair)


def _find_duplicate_pair(steps: Mapping[Any, Array], max_similarity: float) -> list[Any]:
    """Return the keys of two series whose first differences match up to rescaling, or an empty list."""
    if len(steps) < 2:
        return []
    length = min(map(len, steps.values()))
    vectors = [_normalise_columns(series[:length].astype(float)).ravel() for series in steps.values()]
    columns = _normalise_columns(np.column_stack(vectors))
    return [list(steps)[index] for index in np.argwhere(np.triu(columns.T @ columns, 1) > max_similarity)[:1].flat]


def _describe_sample(table: pd.DataFrame, row: int) -> str:
    if "path" in table:
        return f"volume {table['volume'].iloc[row]:g} of {table['path'].iloc[row]}"
    return f"sample {row}" + (f" (sub-{table['subject'].iloc[row]})" if "subject" in table else "")


def _normalise_columns(columns: Array) -> Array:
    return columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-300)


def _make_duplicate_error(first: object, second: object) -> DataError:
    return DataError(
        f"{first} and {second} hold the same data: one is a copy or another version of the other. Training on "
        "one and testing on the other would be a perfect leak. Replace or remove one."
    )
