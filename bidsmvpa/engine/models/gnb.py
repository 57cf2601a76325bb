"""Gaussian naive Bayes. A *cost* is twice a negative log density, which is a sum of terms over a set's features."""

from dataclasses import dataclass, replace
from itertools import cycle
from typing import ClassVar

import numpy as np

from bidsmvpa.engine.jit import compile_kernel
from bidsmvpa.engine.model import Batch, DecisionFunction, Model
from bidsmvpa.engine.patterns import Patterns
from bidsmvpa.records import TRAIN, Array

_CACHE_TILE_SIZE = 2**16


@dataclass(frozen=True)
class NaiveBayes(Model):
    """scikit-learn's ``GaussianNB`` with equal priors."""

    var_smoothing: float = 1e-9
    reuses_feature_terms: ClassVar[bool] = True
    batch_size: ClassVar[int] = 32

    def prepare(self, patterns: Patterns) -> DecisionFunction:
        """Let overlapping sets reuse their features' terms, if each set's own smoothing is negligible."""
        can_reuse_terms = len(patterns.feature_indices) > 1 and self.var_smoothing <= 1e-9
        if can_reuse_terms:
            padded, row_indices = patterns.gather_features(demean=True)
            rows = padded[:-1]
            variances = np.einsum("vi,vi->v", rows, rows)
            can_reuse_terms = bool(variances.max() < 1e3 * variances.min() and patterns.sizes.sum() > 2 * len(rows))

        def compute_decisions(batch: Batch) -> Array:
            if can_reuse_terms and len(batch.codes) == 1:
                costs = self._compute_overlapping_costs(rows, row_indices, batch)
            else:
                pairs = zip(patterns.iter_sets(), cycle(batch.codes))
                costs = np.stack([self._compute_costs(subset, replace(batch, codes=y[None])) for subset, y in pairs])
            return np.multiply(costs, -0.5, out=costs).reshape(*costs.shape[:2], batch.target.width, -1)

        return compute_decisions

    def _compute_overlapping_costs(self, rows: Array, row_indices: Array, batch: Batch) -> Array:
        """Return costs (sets, held-out rows, classes * targets), computing each feature's terms once."""
        squares = rows**2
        smoothings = self.var_smoothing * _compute_max_variances(rows, squares, batch)
        costs = []
        for (test, weights, priors), smoothing in zip(_prepare_folds(batch), smoothings):
            coefficients = _compute_coefficients(rows @ weights, squares @ weights, smoothing, batch)
            costs.append(_sum_terms(*coefficients, np.ascontiguousarray(rows[:, test]), row_indices) + priors)
        return np.concatenate(costs, axis=1)

    def _compute_costs(self, patterns: Patterns, batch: Batch) -> Array:
        """Return one set's costs (held-out rows, classes * targets)."""
        folds = _prepare_folds(batch)
        variances = [_compute_max_variances(tile[0], tile[0] ** 2, batch) for tile in patterns.iter_tiles(demean=True)]
        smoothings = self.var_smoothing * np.max(variances, axis=0)
        costs = [np.tile(priors, (len(test), 1)) for test, _, priors in folds]
        step = max(_CACHE_TILE_SIZE // costs[0].shape[1], 64)
        for tile in patterns.iter_tiles(demean=True):
            for rows in np.split(tile[0], range(step, tile.shape[1], step)):
                squares = rows**2
                for (test, weights, _), smoothing, cost in zip(folds, smoothings, costs):
                    a, b, c = _compute_coefficients(rows @ weights, squares @ weights, smoothing, batch)
                    cost += squares[:, test].T @ a + rows[:, test].T @ b + c.sum(axis=0)
        return np.concatenate(costs)


def _prepare_folds(batch: Batch) -> list[tuple[Array, Array, Array]]:
    """Return each fold's test indices, weights that average each class, and prior costs (infinite if absent)."""
    indicators = batch.compute_indicators(np.arange(batch.folds.shape[1]))[0].reshape(batch.folds.shape[1], -1)
    folds = []
    for is_train, (_, test) in zip(batch.folds == TRAIN, batch.iter_splits()):
        counts = is_train @ indicators
        folds.append((test, is_train[:, None] * indicators / np.maximum(counts, 1), np.where(counts, 0, np.inf)))
    return folds


def _compute_max_variances(rows: Array, squares: Array, batch: Batch) -> Array:
    """Return the largest training variance of any feature, for each fold."""
    weights = (batch.folds == TRAIN).T / np.count_nonzero(batch.folds == TRAIN, axis=1)
    return (squares @ weights - (rows @ weights) ** 2).max(axis=0)


def _compute_coefficients(means: Array, squares: Array, smoothing: float, batch: Batch) -> tuple[Array, Array, Array]:
    """Return a, b and c of the cost ``a * x**2 + b * x + c``. Overwrites the class ``means`` and mean ``squares``."""
    variances = _convert_to_variances(squares, means, smoothing if smoothing > 0 else 1.0)
    if batch.pool_variance:
        by_class = variances.reshape(len(variances), batch.target.width, -1)
        by_class[:] = by_class.mean(axis=1, keepdims=True)
    return _convert_to_coefficients(variances, means, np.log(variances))


@compile_kernel
def _convert_to_variances(squares: Array, means: Array, smoothing: float) -> Array:
    for i in range(len(means)):
        for j in range(means.shape[1]):
            squares[i, j] = max(squares[i, j] - means[i, j] ** 2, 0.0) + smoothing
    return squares


@compile_kernel
def _convert_to_coefficients(variances: Array, means: Array, log_variances: Array) -> tuple[Array, Array, Array]:
    for i in range(len(means)):
        for j in range(means.shape[1]):
            mean, precision = means[i, j], 1.0 / variances[i, j]
            variances[i, j], means[i, j] = precision, -2.0 * mean * precision
            log_variances[i, j] += mean * mean * precision
    return variances, means, log_variances


@compile_kernel
def _sum_terms(a: Array, b: Array, c: Array, test_rows: Array, row_indices: Array) -> Array:
    """Evaluate ``a * x**2 + b * x + c`` on ``test_rows`` (features, samples), and sum over each set's features."""
    width = a.shape[1]
    terms = np.empty((len(test_rows), test_rows.shape[1] * width))
    for feature in range(len(test_rows)):
        for sample, x in enumerate(test_rows[feature]):
            for j in range(width):
                terms[feature, np.uint64(sample * width + j)] = (a[feature, j] * x + b[feature, j]) * x + c[feature, j]
    costs = np.zeros((len(row_indices), terms.shape[1]))
    for index in range(len(row_indices)):
        for feature in row_indices[index]:
            if feature >= 0:
                for j in range(terms.shape[1]):
                    costs[index, j] += terms[feature, j]
    return costs.reshape(len(row_indices), test_rows.shape[1], width)


MODEL = NaiveBayes
