"""Forward ridge regression in the dual, for models with about as many predictors as volumes, or more.

With the stimuli's kernel ``K``, ``M = alpha * inv(K + alpha * I)`` maps series ``Y`` to the residuals of a fit to all
volumes, and the residuals of volumes ``S`` when held out are ``inv(M[S, S]) @ (M @ Y)[S]``. A permutation reorders
``K``, and confounds are a low-rank update of ``M``, so one eigendecomposition serves all folds and permutations.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import scipy.linalg

from bidsmvpa.engine.forward import ForwardFit, find_pieces, iter_series, load_tuning_series
from bidsmvpa.engine.forward.ridge import ForwardRidge
from bidsmvpa.engine.model import Batch
from bidsmvpa.engine.patterns import Patterns
from bidsmvpa.records import TEST, Array

_FLOAT32_RANGE = (1e-4, 1e3)  # Of alpha over the kernel's largest eigenvalue.
type _Matrices = dict[tuple[float, type], _ResidualMatrix]  # By penalty and dtype.
_invert = partial(scipy.linalg.inv, assume_a="pos", check_finite=False)


@dataclass(frozen=True)
class _Ordering:
    """One target's volumes, sorted by part and stimulus, so that most permutations differ only in their series."""

    volumes: Array  # The unused volumes come last.
    codes: Array
    parts: list[slice]
    confounds: Array  # An orthonormal basis, with shape (volumes, confounds of all runs).

    @classmethod
    def from_codes(cls, codes: Array, batch: Batch) -> _Ordering:
        is_test = batch.folds == TEST
        by_code = np.argsort(codes, kind="stable")
        parts = sorted((by_code[mask[by_code]] for mask in is_test), key=lambda rows: codes[rows].tobytes())
        volumes = np.concatenate([*parts, by_code[~is_test.any(axis=0)[by_code]]])
        positions = np.argsort(volumes)
        runs = sorted(batch.target.nuisance_bases, key=lambda run: positions[run[0]].min())
        confounds = np.zeros((len(codes), sum(basis.shape[1] for _, basis in runs)))
        start = 0
        for rows, basis in runs:
            confounds[positions[rows], start : (start := start + basis.shape[1])] = basis
        bounds = itertools.pairwise(np.cumsum([0, *map(len, parts)]).tolist())
        return cls(volumes, codes[volumes], list(itertools.starmap(slice, bounds)), confounds)

    @property
    def used(self) -> Array:
        return self.volumes[: self.parts[-1].stop]

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Equal for orderings with the same residual matrices."""
        return self.codes.tobytes(), hashlib.sha256(self.confounds.tobytes()).digest(), *self.parts


class _ResidualMatrix:
    """``M`` for one penalty and ordering, with the confounds regressed out of the stimuli and with an intercept."""

    def __init__(self, matrix: Array, ordering: _Ordering) -> None:
        self.parts, size = ordering.parts, len(ordering.used)
        if ordering.confounds.size:
            confounds = ordering.confounds.astype(matrix.dtype)
            _add_regressors(matrix, confounds)
            _add_product(matrix, confounds, confounds)  # What remains of them in the series is not predicted.
        regressors = np.eye(len(matrix), len(matrix) - size + 1, 1 - size, matrix.dtype)  # They absorb unused volumes.
        regressors[:, 0] = 1
        _add_regressors(matrix, regressors)
        self.values = matrix[:size, :size]
        self.inverses = [_invert(matrix[part, part]) for part in self.parts]
        self._pairs: dict[tuple[int, int], tuple[Array, Array]] = {}

    def predict_part(self, index: int, series: Array) -> Array:
        """Predict part ``index`` from the ``series`` (volumes, features) of all other parts."""
        part = self.parts[index]
        before, after = slice(part.start), slice(part.stop, None)
        product = self.values[part, before] @ series[before] + self.values[part, after] @ series[after]
        return -self.inverses[index] @ product

    def factorize_pair(self, first: int, second: int) -> tuple[Array, Array]:
        """Eliminate part ``first`` from the block of two parts. Return the multiplier and the inverse complement."""
        if (first, second) not in self._pairs:
            rows = self.values[self.parts[second]]
            multiplier = self.inverses[first] @ rows[:, self.parts[first]].T
            complement = rows[:, self.parts[second]] - rows[:, self.parts[first]] @ multiplier
            self._pairs[first, second] = multiplier, _invert(complement)
        return self._pairs[first, second]


def _add_product(matrix: Array, left: Array, right: Array) -> None:
    """Add the symmetric ``left @ right.T`` to the C-contiguous ``matrix`` in place."""
    gemm = scipy.linalg.get_blas_funcs("gemm", [matrix])
    gemm(1, left.T, right.T, 1, matrix.T, trans_a=True, overwrite_c=True)


def _add_regressors(matrix: Array, regressors: Array) -> None:
    """Update the residual ``matrix`` in place for further, unpenalised ``regressors``."""
    product = matrix @ regressors
    _add_product(matrix, -product, product @ np.linalg.inv(regressors.T @ product))


@dataclass(frozen=True)
class DualRidge(ForwardRidge):
    """``ForwardRidge`` for the permutations of the ``observed`` target, at a cost independent of the predictors."""

    observed: Batch = field(repr=False, compare=False)
    _bases: dict[tuple[float, type], Array] = field(default_factory=dict, init=False, repr=False, compare=False)
    _matrices: _Matrices = field(default_factory=dict, init=False, repr=False, compare=False)  # Of the observed target.

    @cached_property
    def _ordering(self) -> _Ordering:
        return _Ordering.from_codes(self.observed.codes[0, :, 0], self.observed)

    def _build_design(self) -> Array:
        values = np.asarray(self.observed.target.values)
        return values[self._ordering.codes] - values.mean(axis=0)

    @cached_property
    def _spectrum(self) -> tuple[Array, Array]:
        design = self._build_design()
        eigenvalues, eigenvectors = np.linalg.eigh(design @ design.T)
        return np.maximum(eigenvalues[-design.shape[1] :], 0), eigenvectors[:, -design.shape[1] :]

    def _get_matrix(self, ordering: _Ordering, matrices: _Matrices, alpha: float, is_exact: bool) -> _ResidualMatrix:
        """Return the residual matrix of ``ordering``, from the cache ``matrices`` if possible."""
        eigenvalues, eigenvectors = self._spectrum
        use_float32 = not is_exact and _FLOAT32_RANGE[0] * eigenvalues[-1] < alpha < _FLOAT32_RANGE[1] * eigenvalues[-1]
        if (key := (alpha, np.float32 if use_float32 else np.float64)) in matrices:
            return matrices[key]
        if (base := self._bases.get(key)) is None:
            factor = np.asarray(eigenvectors * np.sqrt(eigenvalues / (eigenvalues + alpha)), key[1])
            base = np.eye(len(factor), dtype=key[1]) - factor @ factor.T
            if matrices is not self._matrices and not is_exact:
                self._bases[key] = base
        if np.array_equal(ordering.codes, self._ordering.codes):
            return matrices.setdefault(key, _ResidualMatrix(base.copy(), ordering))
        rows = np.argsort(self._ordering.codes)[np.argsort(np.argsort(ordering.codes))]
        return matrices.setdefault(key, _ResidualMatrix(base.take(rows, axis=0).take(rows, axis=1), ordering))

    def iter_fits(self, patterns: Patterns, batch: Batch, fit_all: bool = False) -> Iterator[ForwardFit]:
        """Fit together the targets whose orderings have the same stimuli, parts and confounds."""
        groups: dict[tuple[object, ...], tuple[_Ordering, dict[int, Array]]] = {}
        for index, codes in enumerate(batch.codes[0].T):
            ordering = _Ordering.from_codes(codes, batch)
            groups.setdefault(ordering.key, (ordering, {}))[1][index] = ordering.used
        tuning = [load_tuning_series(subset) for subset in patterns.iter_sets()]
        starts, tuning_series = np.cumsum([0, *map(len, tuning[:-1])]), np.vstack(tuning, dtype=np.float32).T.copy()
        del tuning
        pieces, is_exact = find_pieces(batch)[0], batch.codes.shape[2] == 1  # float32 suffices for batches of the null.
        for ordering, volumes in groups.values():
            get_matrix = partial(
                self._get_matrix, ordering, self._matrices if ordering.key == self._ordering.key else {}
            )
            best = self._select_alphas(get_matrix, tuning_series, list(volumes.values()), starts)
            for set_index, subset in enumerate(patterns.iter_sets()):
                for series, means, scale in iter_series(subset, len(subset.X)):
                    series = series.T.astype(float if is_exact else np.float32, order="C")
                    for (target, rows), alphas in zip(volumes.items(), best[..., set_index]):
                        ordered, predictions = series[rows], np.full_like(series, np.nan)
                        for index, (part, alpha) in enumerate(zip(ordering.parts, alphas)):
                            matrix = get_matrix(alpha, is_exact)
                            predictions[rows[part]] = matrix.predict_part(index, ordered)
                        r = np.array([[_correlate_columns(predictions[piece], series[piece]) for piece in pieces]])
                        if fit_all:
                            kernel = self._fit_kernel(get_matrix(alphas[-1], is_exact), ordered) / alphas[-1]
                            yield ForwardFit(set_index, target, r, kernel * scale, predictions * scale + means)
                        else:
                            yield ForwardFit(set_index, target, r)

    def _select_alphas(
        self, get_matrix: Callable[[float, bool], _ResidualMatrix], series: Array, volumes: list[Array], starts: Array
    ) -> Array:
        """Return the penalties (targets, parts and then all parts, sets). ``starts`` are the sets' first columns."""
        alphas = sorted(self.alphas, reverse=True)
        shape = (len(volumes), len(self._ordering.parts) + 1, len(starts))
        best, min_errors = np.full(shape, float(alphas[0])), np.full(shape, np.inf)
        for alpha in alphas if self.uses_inner_folds else ():
            for target, rows in enumerate(volumes):
                errors = _compute_errors(get_matrix(alpha, False), series[rows], starts, min_errors[target])
                best[target, errors < min_errors[target]] = alpha
                min_errors[target] = np.minimum(errors, min_errors[target])
        return best

    def _fit_kernel(self, matrix: _ResidualMatrix, series: Array) -> Array:
        """Return ``alpha`` times the weights (predictors, features) of the fit to all parts."""
        residuals = np.pad(matrix.values @ series, [(0, len(self._ordering.codes) - len(series)), (0, 0)])
        confounds = self._ordering.confounds
        return self._build_design().T @ (residuals - confounds @ (confounds.T @ residuals))


def _compute_errors(matrix: _ResidualMatrix, series: Array, starts: Array, bounds: Array) -> Array:
    """Return the inner folds' squared errors (parts and then all parts, sets). A sum past ``bounds`` may be partial."""

    def sum_squares(residuals: Array) -> Array:
        return np.add.reduceat(np.einsum("tv,tv->v", residuals, residuals), starts, dtype=float)

    indices = range(len(matrix.parts))
    products = np.split(matrix.values @ series, [part.start for part in matrix.parts[1:]])
    residuals = [inverse @ product for inverse, product in zip(matrix.inverses, products)]
    errors = np.zeros(bounds.shape)
    errors[-1] = sum(map(sum_squares, residuals))  # The outer folds are the inner folds of the fit to all parts.
    # A fit without two parts is an inner fold of both. In this order, all parts accumulate errors at the same rate.
    for first, second in sorted(itertools.combinations(indices, 2), key=lambda pair: sum(pair) % len(indices)):
        if (errors[[first, second]] < bounds[[first, second]]).any():
            multiplier, inverse = matrix.factorize_pair(first, second)
            pair_residuals = inverse @ (products[second] - multiplier.T @ products[first])
            errors[first] += sum_squares(pair_residuals)
            errors[second] += sum_squares(residuals[first] - multiplier @ pair_residuals)
    return errors


def _correlate_columns(predictions: Array, series: Array) -> Array:
    """Return each column's correlation, or 0 if the series is constant or the prediction varies by rounding alone."""
    predictions, series = predictions - predictions.mean(axis=0), series - series.mean(axis=0)
    predicted, observed = (np.sqrt(np.einsum("tv,tv->v", one, one)) for one in (predictions, series))
    is_defined = (predicted > np.finfo(series.dtype).eps ** (2 / 3) * observed) & (predicted * observed > 0)
    return (np.einsum("tv,tv->v", predictions, series) / np.where(is_defined, predicted * observed, np.inf)).clip(-1, 1)
