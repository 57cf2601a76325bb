"""Whiten samples with the noise covariance of a fold's training set.

The covariance is ``SHRINKAGE * (I + R @ R.T)``, where ``R`` holds the training residuals (features, rows), scaled so
that over all rows its diagonal would be 1. Nothing here sees labels.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from bidsmvpa.engine.linalg import add_identity, invert_each, whiten_each
from bidsmvpa.engine.patterns import Patterns, factorize_gram
from bidsmvpa.records import Array, Noise

SHRINKAGE = 0.5  # The weight of the diagonal. Estimators of it assume independent residuals, and shrink too little.
_MAX_LOG_SCALE_RATIO = np.log(1.25)
_JITTER = 1e-10
_MAX_FLOAT64_FEATURES = 8192


class Scatter:
    """The products of ``residuals`` (sets, features, rows). With more features than rows, only their Gram matrix."""

    def __init__(self, residuals: Array) -> None:
        self.residuals = residuals
        self.is_wide = residuals.shape[1] > residuals.shape[2]
        self.total = (residuals.mT @ residuals if self.is_wide else residuals @ residuals.mT).astype(float, copy=False)

    def compute_products(self, row_mask: Array) -> Array:
        """Return the products over ``row_mask``: (sets, rows, rows) if ``is_wide``, else (sets, features, features)."""
        if self.is_wide:
            return self.total[:, row_mask][:, :, row_mask]
        if 2 * row_mask.sum() < len(row_mask):
            included = self.residuals[:, :, row_mask]
            return (included @ included.mT).astype(float, copy=False)
        excluded = self.residuals[:, :, ~row_mask]
        return self.total - excluded @ excluded.mT


class Whitener:
    """Whitens a batch of sets. One product of the residuals is reused by all folds."""

    def __init__(self, patterns: Patterns, noise: Noise) -> None:
        self.patterns = patterns
        self.noise = noise
        index = patterns.feature_indices[:, : patterns.sizes.max()]
        self.is_used = index >= 0
        self.gains = _compute_run_gains(noise, noise.feature_rows[index], self.is_used)
        residuals = noise.values[noise.feature_rows[index]]
        for run in np.unique(noise.rows.run):  # A run's rows are contiguous.
            rows = np.flatnonzero(noise.rows.run == run)
            residuals[:, :, rows[0] : rows[-1] + 1] *= self.gains[:, :, [run]].astype(residuals.dtype)
        std = np.sqrt(np.einsum("sfr,sfr->sf", residuals, residuals) / residuals.shape[2])[:, :, None]
        std[std == 0] = 1
        residuals *= np.sqrt((1 - SHRINKAGE) / SHRINKAGE / residuals.shape[2]) / std
        self.gains /= np.sqrt(SHRINKAGE) * std
        self.scatter = Scatter(residuals)

    def _iter_scaled_tiles(self, patterns: Patterns, demean: bool) -> Iterator[tuple[slice, Array]]:
        """Yield each tile's feature slice, and the tile in the units of the residuals."""
        start = 0
        for tile in patterns.iter_tiles(demean):
            features = slice(start, start := start + tile.shape[1])
            yield features, tile * self.gains[:, features][:, :, self.noise.samples.run]

    def scale_patterns(self, patterns: Patterns, demean: bool, dtype: type) -> Array:
        """Return the patterns (sets, features, samples) in the units of the residuals."""
        rows: Array = np.empty((*self.is_used.shape, len(patterns.X)), dtype)
        for features, tile in self._iter_scaled_tiles(patterns, demean):
            rows[:, features] = tile
        return rows

    def make_fold_whitener(self, allow_rotation: bool) -> Callable[[Array], Patterns]:
        """Return a function from a fold to its whitened patterns, up to a rotation if ``allow_rotation``."""
        size = self.is_used.shape[1]
        dtype = np.float32 if size > _MAX_FLOAT64_FEATURES else float
        versions = self.patterns.versions
        get_scaled = cache(lambda: [self.scale_patterns(version, allow_rotation, dtype) for version in versions])
        get_whitened = cache(lambda: [self._whiten_with_all_rows(version) for version in versions])

        def whiten_fold(fold: Array) -> Patterns:
            row_mask = self.noise.mask_training_rows(fold)
            # A low-rank update is faster unless the fold excludes many residuals, as in a learning curve.
            if allow_rotation and size > len(fold) and (self.scatter.is_wide or (~row_mask).sum() < size / 2):
                updated = [self._append_low_rank_update(*pair, np.flatnonzero(~row_mask)) for pair in get_whitened()]
                return _as_patterns(updated, np.ones(updated[0].shape[:2], bool))
            if allow_rotation and not self.scatter.is_wide:
                systems = add_identity(self.scatter.compute_products(row_mask))
                whitened = [whiten_each(systems.copy(), rows.mT.copy()).mT for rows in get_scaled()]
                return _as_patterns(whitened, self.is_used)
            return _as_patterns(list(map(self.make_zca_transform(fold), get_scaled())), self.is_used)

        return whiten_fold

    def make_zca_transform(self, fold: Array) -> Callable[[Array], Array]:
        """Return the ZCA transform of arrays (sets, features, columns): the covariance's inverse square root."""
        row_mask = self.noise.mask_training_rows(fold)
        eigenvalues, eigenvectors = np.linalg.eigh(self.scatter.compute_products(row_mask))
        roots = np.sqrt(1 + np.maximum(eigenvalues, 0))[:, None]
        if not self.scatter.is_wide:
            matrix = (eigenvectors / roots) @ eigenvectors.mT
            return lambda rows: matrix @ rows
        residuals = self.scatter.residuals
        axes = np.zeros((len(eigenvectors), len(row_mask), row_mask.sum()), residuals.dtype)
        axes[:, row_mask] = eigenvectors / np.sqrt(roots * (1 + roots))
        return lambda rows: rows - residuals @ (axes @ (axes.mT @ (residuals.mT @ rows.astype(axes.dtype))))

    @cached_property
    def _inverse(self) -> Array:
        """``inv(I + scatter.total)`` if ``scatter.is_wide``, else a triangular square root of that inverse."""
        systems = add_identity(self.scatter.total)
        if self.scatter.is_wide:
            return invert_each(systems)
        return whiten_each(systems, add_identity(np.zeros_like(systems)))

    @cached_property
    def _whitened_residuals(self) -> Array:
        return self.scatter.residuals.mT @ self._inverse.astype(self.scatter.residuals.dtype)

    def _whiten_with_all_rows(self, patterns: Patterns) -> tuple[Array, Array]:
        """Return a factor of the whitened Gram matrices, and the samples' whitened products with each residual."""
        residuals = self.scatter.residuals
        if self.scatter.is_wide:
            gram = np.zeros((len(residuals), len(patterns.X), len(patterns.X)))
            cross_products = np.zeros((*gram.shape[:2], residuals.shape[2]))
            for features, tile in self._iter_scaled_tiles(patterns, True):
                gram += tile.mT @ tile
                cross_products += tile.mT.astype(residuals.dtype) @ residuals[:, features]
            residual_products = cross_products @ self._inverse
            gram -= residual_products @ cross_products.mT
        else:
            whitened = self.scale_patterns(patterns, True, float).mT @ self._inverse
            gram = whitened @ whitened.mT
            residual_products = (whitened.astype(residuals.dtype) @ self._whitened_residuals.mT).astype(float)
        try:  # A centred Gram matrix is singular, and rounding error can make it indefinite.
            factor = np.linalg.cholesky(add_identity(gram, _JITTER * (np.einsum("sii->s", gram) / gram.shape[1])))
        except np.linalg.LinAlgError:
            factor = factorize_gram(gram).mT
        return factor, residual_products

    def _append_low_rank_update(self, factor: Array, residual_products: Array, excluded: Array) -> Array:
        """Return (sets, components, samples): ``factor``, and components that undo the ``excluded`` residuals."""
        if not len(excluded):
            return factor.mT
        if self.scatter.is_wide:
            block = self._inverse[:, excluded][:, :, excluded]
        else:
            rows = self._whitened_residuals[:, excluded]
            block = np.eye(len(excluded)) - rows @ rows.mT
        update = whiten_each(np.ascontiguousarray(block), np.ascontiguousarray(residual_products[:, :, excluded]))
        return np.concatenate([factor, update], axis=2).mT


def _compute_run_gains(noise: Noise, indices: Array, is_used: Array) -> Array:
    """Return factors (sets, features, runs) that undo each run's scaling of each feature.

    A run whose overall noise level is far from the median may be in other units, so that difference is not restored.
    """
    if noise.scales is None:
        return np.repeat(is_used[:, :, None], noise.rows.run.max() + 1, axis=2).astype(float)
    log_scales = np.log(noise.scales[indices], dtype=float) * is_used[:, :, None]
    levels = log_scales.sum(axis=1, keepdims=True) / is_used.sum(axis=1)[:, None, None]
    levels -= np.clip(levels - np.median(levels, axis=2, keepdims=True), -_MAX_LOG_SCALE_RATIO, _MAX_LOG_SCALE_RATIO)
    return np.exp(log_scales - levels) * is_used[:, :, None]


def _as_patterns(versions: list[Array], is_used: Array) -> Patterns:
    """Wrap one array (sets, features, samples) per candidate response."""
    index = np.where(is_used, np.arange(is_used.size).reshape(is_used.shape), -1)
    first, *others = (Patterns(rows.reshape(is_used.size, -1).T, index, is_single_fold=True) for rows in versions)
    return replace(first, alternatives=tuple(others))
