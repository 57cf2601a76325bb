"""From subjects to the population: prevalence, outliers, and the random draws of the group's tests."""

import numpy as np
from scipy.special import betainc, betaincinv

from bidsmvpa.inference.pvalues import ALPHA, MAP_ALPHA, is_testable
from bidsmvpa.records import Array

OUTLIER_Z = 3.5


class Prevalence:
    """Accumulates how common an effect is at some points, a subject at a time."""

    def __init__(self, minima: Array) -> None:
        """``minima`` has each point's lowest score among the subjects."""
        self._minima = minima
        self._present, self._testable, self._significant = np.zeros((3, len(minima)), int)
        self._p_minimum = np.ones(len(minima))

    def add(self, scores: Array, p: Array, arrangement_count: int) -> None:
        """Add a subject's ``scores`` (points, columns), with NaN at a point that they lack.

        A subject whose labels have too few arrangements could not have been significant, and is not counted.
        """
        is_present = np.isfinite(scores[:, 0])
        self._present += is_present
        self._testable += is_present & is_testable(arrangement_count)
        self._significant += p <= MAP_ALPHA
        self._p_minimum *= np.where(is_present, compute_tail_fraction(scores, self._minima), 1)

    def to_columns(self) -> dict[str, Array]:
        """Return the estimates and tests of each point, by their columns' names."""
        counts, indices = np.unique([self._significant, np.maximum(self._testable, 1)], axis=1, return_inverse=True)
        mode, low = np.array(estimate_prevalence(*counts))[:, indices.ravel()]
        estimates = {"prevalence": mode, "prevalence_low": low, "n_significant": self._significant}
        estimates = {name: np.where(self._testable, values, np.nan) for name, values in estimates.items()}
        p_majority = compute_majority_p(self._p_minimum, self._present)
        return {"n_subjects": self._present, **estimates, "p_minimum": self._p_minimum, "p_majority": p_majority}


def estimate_prevalence(significant_count: Array, subject_count: Array | int) -> tuple[Array, Array]:
    """Return the most probable fraction in which the effect is detectable, and its 95% lower bound (Ince et al. 2021).

    The probability of a significant result has a beta posterior, truncated below the false-positive rate. Its quantile
    is always above 0, so the bound is limited to the mode.
    """
    shape = (subject_count - significant_count + 1, significant_count + 1)
    low = 1 - betaincinv(*shape, 0.95 * betainc(*shape, 1 - ALPHA))  # The upper tail stays accurate when it is tiny.
    mode = significant_count / subject_count
    return np.maximum(mode - ALPHA, 0) / (1 - ALPHA), np.maximum(np.minimum(low, mode) - ALPHA, 0) / (1 - ALPHA)


def compute_tail_fraction(scores: Array, minima: Array) -> Array:
    """Return the fraction of one subject's columns that reach the lowest subject's observed score."""
    return (scores >= minima[:, None] - 1e-6).mean(axis=1)


def compute_majority_p(p_minimum: Array, subject_count: Array | int) -> Array:
    """Convert the minimum statistic's p to that of "at most half have the effect" (Allefeld et al. 2016)."""
    return (0.5 * p_minimum ** (1 / subject_count) + 0.5) ** subject_count


def compute_robust_z(scores: Array, min_sd: float) -> Array:
    """Return the deviations from the median in robust SDs. ``min_sd`` is the SD that chance alone gives a score."""
    deviations = scores - np.median(scores)
    return deviations / max(1.4826 * np.median(np.abs(deviations)), min_sd, 1e-9)


def draw_columns(column_count: int, count: int, rng: np.random.Generator) -> Array:
    """Return column 0, then ``count`` random columns. The test stays exact because 0 can be drawn again."""
    return np.append(0, rng.integers(column_count, size=count))


def draw_signs(subject_count: int, count: int, rng: np.random.Generator, two_sided: bool = True) -> Array:
    """Return signs (columns, subjects): all positive, then every other pattern if they are few, or ``count`` drawn."""
    pattern_count = 2 ** (subject_count - two_sided)
    if pattern_count <= count:
        return 1 - 2 * (np.arange(pattern_count)[:, None] >> np.arange(subject_count) & 1)
    return np.vstack([np.ones(subject_count), rng.choice([-1, 1], (count, subject_count))])
