"""Build a ``Target`` from class labels, numbers or stimuli, and compare class proportions across runs."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bidsmvpa import limits
from bidsmvpa.errors import DataError, UsageError, format_list
from bidsmvpa.options import TrialOptions
from bidsmvpa.records import Array, Target
from bidsmvpa.records.cells import parse_numbers

LABEL_SEPARATOR = " "  # Joins the values of a multi-column target into one label.
_MAX_PROPORTION_RANGE = 0.15


def make_class_target(labels: Sequence[str] | pd.Series | Array) -> Target:
    """Encode one label per sample, with the classes in sorted order."""
    codes, classes = pd.factorize(np.asarray(labels), sort=True)
    if len(classes) < 2:
        raise DataError(f"Decoding needs two classes or more, but there is only {format_list(classes)}. Select more.")
    limits.check(len(classes), limits.MAX_CLASSES, "classes", "The target")
    return Target(codes, tuple(map(str, classes)), original_labels=np.asarray(labels))


def make_numeric_target(y: Array, period: float | None) -> Target:
    """Encode ``y`` of shape (samples,) or (samples, columns). With a ``period``, as its sine and cosine."""
    values = y.reshape(len(y), -1)
    if period and values.shape[1] > 1:
        raise UsageError("--circular takes one target column, not several.")
    distinct, codes = np.unique(values % period if period else values, axis=0, return_inverse=True)
    if (np.ptp(distinct, axis=0) == 0).any():
        raise DataError("The target has the same value in every sample. Choose a column that varies.")
    if period:
        distinct = np.hstack([np.sin(2 * np.pi * distinct / period), np.cos(2 * np.pi * distinct / period)])
    return Target(codes.ravel(), values=distinct, period=period, original_labels=y)


def make_stimulus_target(stimuli: pd.DataFrame) -> Target:
    """Encode a forward model's (volumes, stimulus features) table."""
    return Target(np.arange(len(stimuli)), values=stimuli.to_numpy(float), stimuli=tuple(map(str, stimuli)))


def make_target(table: pd.DataFrame, trials: TrialOptions) -> Target:
    """Encode the ``label`` column as classes or as numbers, according to ``trials``."""
    if not trials.numeric_target:
        return make_class_target(table["label"])
    columns = zip(*(label.split(LABEL_SEPARATOR) for label in table["label"]))
    return make_numeric_target(np.column_stack([parse_numbers(column) for column in columns]), trials.circular)


def has_equal_proportions(runs: Array, codes: Array) -> bool:
    """Return whether class proportions agree across runs, so that centring each run affects all classes alike."""
    class_count = codes.max() + 1
    counts = np.bincount(runs * class_count + codes, minlength=(runs.max() + 1) * class_count).reshape(-1, class_count)
    return bool(np.ptp(counts / counts.sum(axis=1, keepdims=True), axis=0).max() <= _MAX_PROPORTION_RANGE + 1e-9)
