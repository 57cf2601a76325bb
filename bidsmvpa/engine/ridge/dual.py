"""Held-out ridge regression in the dual, by downdating the fit to all samples.

With ``G`` the inverse of the penalised Gram matrix, excluding the samples ``E`` gives them the residuals
``inv(G[E, E]) @ (G @ Z)[E]``. A *factor* is either ``G`` (samples, samples) or, by Woodbury's identity, the whitened
features ``U`` (samples, features), with ``alpha * G = I - 1 / n - U @ U.T``.
"""

import itertools

import numpy as np

from bidsmvpa.engine import linalg
from bidsmvpa.engine.jit import compile_kernel
from bidsmvpa.engine.linalg import add_products, add_scaled, copy_vector, invert, solve, take_block, take_rows
from bidsmvpa.engine.model import Batch
from bidsmvpa.engine.ridge.class_sums import multiply_targets
from bidsmvpa.records import TEST, TRAIN, Array


@compile_kernel
def invert_penalized_grams(grams: Array, alphas: Array) -> Array:
    """Return ``G`` (sets, samples, samples) for a model with an unpenalised intercept."""
    inverses = grams.astype(np.float64)
    sums = np.empty(grams.shape[1])
    for inverse, alpha in zip(inverses, alphas):
        offset = 0.0  # The intercept absorbs a constant, and this one improves the conditioning.
        for i in range(len(inverse)):
            offset += inverse[i, i] / len(inverse) ** 2
        for i in range(len(inverse)):
            for j in range(len(inverse)):
                inverse[i, j] += offset
            inverse[i, i] += alpha
        invert(inverse)
        total = 0.0
        for i in range(len(inverse)):
            row_sum = 0.0
            for j in range(len(inverse)):
                row_sum += inverse[i, j]
            sums[i] = row_sum
            total += row_sum
        for i in range(len(inverse)):
            add_scaled(inverse[i], sums, -sums[i] / total)
    return inverses


@compile_kernel
def find_excluded(fold: Array) -> tuple[Array, int]:
    """Return the samples outside the training set, test samples first, and the number of test samples."""
    indices = np.empty(len(fold), np.int64)
    count = test_count = 0
    for is_test in (True, False):
        for i in range(len(fold)):
            if fold[i] != TRAIN and (fold[i] == TEST) == is_test:
                indices[count] = i
                count += 1
                test_count += is_test
    return indices[:count], test_count


@compile_kernel
def initialize_scatter(scatter: Array, left: Array, right: Array, factor: float) -> None:
    """Add ``factor * left.T @ right``, the product over all samples, to ``scatter[0]``, and copy that to the rest."""
    if len(scatter):
        add_products(scatter[0], left, right, factor)
        flat = scatter.reshape(len(scatter), -1)
        for fold in range(1, len(flat)):
            copy_vector(flat[0], flat[fold])


@compile_kernel
def compute_block(factor: Array, excluded: Array, alpha: float) -> Array:
    """Return ``G[excluded][:, excluded]``."""
    if factor.shape[1] == len(factor):
        return take_block(factor, excluded, excluded)
    rows = take_rows(factor, excluded)
    block = np.dot(rows, rows.T)
    for i in range(len(block)):
        for j in range(len(block)):
            block[i, j] = ((i == j) - 1.0 / len(factor) - block[i, j]) / alpha
    return block


@compile_kernel
def downdate_folds(
    factor: Array | None, inverses: Array | None, alpha: float, Z: Array, duals: Array, folds: Array, out: tuple
) -> None:
    """Fill one set's predictions and scatter, the pair ``out``, from ``duals = G @ Z``.

    Pass either a ``factor`` or the folds' precomputed, flattened ``inverses`` of ``G[E, E]``, and None for the other.
    """
    predictions, scatter = out
    initialize_scatter(scatter, Z, duals, alpha)
    row = offset = 0
    for fold in range(len(folds)):
        excluded, test_count = find_excluded(folds[fold])
        size = len(excluded)
        if size == 0:
            continue
        residual_count = size if fold < len(scatter) else test_count
        right = take_rows(duals, excluded)
        if inverses is not None:  # numba removes the branch of the argument that is None.
            residuals = np.empty((residual_count, Z.shape[1]), Z.dtype)
            linalg.multiply_rows(inverses[offset : offset + size**2].reshape(size, size), duals, excluded, residuals)
        if factor is not None:
            block = compute_block(factor, excluded, alpha)
            is_partial = 2 * residual_count < size
            residuals = np.dot(solve(block, np.eye(size, test_count)).T, right) if is_partial else solve(block, right)
        for i in range(test_count):
            sample = excluded[i]
            for j in range(Z.shape[1]):
                predictions[row + i, j] = Z[sample, j] - residuals[i, j]
        if fold < len(scatter):
            add_products(scatter[fold], right, residuals, -alpha)
        row += test_count
        offset += size**2


@compile_kernel
def _downdate_sets(factors: Array, alphas: Array, Z: Array, duals: Array, folds: Array, scatter: Array) -> Array:
    """Fill ``scatter``, and return predictions (sets, held-out rows, columns) of ``Z`` (1 or sets, samples, ...)."""
    predictions = np.empty((len(factors), (folds == TEST).sum(), Z.shape[2]))
    for index in range(len(factors)):
        out = predictions[index], scatter[index]
        downdate_folds(factors[index], None, alphas[index], Z[index % len(Z)], duals[index], folds, out)
    return predictions


def solve_ridge_dual(inverses: Array, alphas: Array, batch: Batch, scatter: Array) -> Array:
    """Solve from each set's ``G``. Without a scatter, only the rows of ``G @ Z`` that a fold excludes are computed."""
    is_excluded = (batch.folds != TRAIN).any(axis=0)
    if scatter.size or is_excluded.mean() > 0.5:
        duals = multiply_targets(inverses, batch)
    else:
        duals = np.empty((*inverses.shape[:2], batch.flat_columns.shape[2]))
        duals[:, is_excluded] = multiply_targets(inverses.compress(is_excluded, axis=2), batch)
    return _downdate_sets(inverses, alphas, batch.flat_columns, duals, batch.folds, scatter)


def center_on_fitted(X: Array, products: Array, is_fitted: Array) -> tuple[Array, Array]:
    """Return the means and scatter of the samples ``is_fitted``. ``X`` is centred, and ``products = X.mT @ X``."""
    others = X.compress(~is_fitted, axis=1)
    means = -others.sum(axis=1, keepdims=True) / is_fitted.sum()
    return means, products - others.mT @ others - is_fitted.sum() * means.mT * means


def whiten_features(X: Array, products: Array, alphas: Array, is_fitted: Array) -> tuple[Array, Array]:
    """Return ``U`` of the fit to the samples ``is_fitted``, and the other samples under the same transform."""
    parts = X.compress(is_fitted, axis=1), X.compress(~is_fitted, axis=1)
    if not is_fitted.all():
        means, products = center_on_fitted(X, products, is_fitted)
        for part in parts:
            part -= means
    linalg.whiten_each(linalg.add_identity(products, alphas), *parts)
    return parts


def solve_ridge_woodbury(U: Array, others: Array, is_fitted: Array, batch: Batch, scatter: Array) -> Array:
    """Solve from the output of ``whiten_features``. Only a fold that trains on all of ``U`` may test ``others``."""
    Z, folds = batch.flat_columns, batch.folds
    if not is_fitted.all():
        Z, folds = (array.compress(is_fitted, axis=1) for array in (Z, folds))
    means = Z.mean(axis=1, keepdims=True)
    weights = multiply_targets(U, batch, is_fitted)
    samples = np.nonzero(batch.folds == TEST)[1]
    is_other = ~is_fitted[samples]
    predictions = np.empty((len(U), len(samples), Z.shape[2]))
    if (folds != TRAIN).any():
        residuals = U @ weights
        np.subtract(Z, np.add(residuals, means, out=residuals), out=residuals)
        downdated = _downdate_sets(U, np.ones(len(U)), Z, residuals, folds, scatter)
        if not is_other.any():
            return downdated
        predictions[:, ~is_other] = downdated
    elif scatter.size:
        for set_scatter, set_weights, centered in zip(scatter, weights, itertools.cycle(Z - means)):
            initialize_scatter(set_scatter, centered, centered, 1.0)
            initialize_scatter(set_scatter, set_weights, set_weights, -1.0)
    predictions[:, is_other] = others[:, np.cumsum(~is_fitted)[samples[is_other]] - 1] @ weights + means
    return predictions
