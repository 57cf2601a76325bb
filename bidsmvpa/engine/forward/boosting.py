"""Forward boosting, with early stopping on a validation part that is separate from the test part."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bidsmvpa.engine.forward import ForwardModel
from bidsmvpa.engine.jit import compile_kernel
from bidsmvpa.records import Array


@dataclass(frozen=True)
class Boosting(ForwardModel):
    """Coordinate-wise boosting: each step changes one weight by ``delta``, in SDs of stimulus and response.

    A fit reverts to its best step once the validation error has not decreased for ``patience`` steps. A test part is
    predicted by the mean of the kernels that are validated on each of the other parts.
    """

    delta: float = 0.005
    patience: float = 10
    uses_inner_folds: ClassVar[bool] = True

    def solve(self, operators: Array, cross: Array, squares: Array, fit_all: bool) -> Array:
        """Return the weights without each part and then, if ``fit_all``, their mean."""
        weights = np.zeros(cross.shape)
        for design, (moments, products) in enumerate(zip(operators, cross.astype(float))):
            for test, validation in np.argwhere(~np.eye(len(moments), dtype=bool)):
                train = np.setdiff1d(np.arange(len(moments)), [test, validation])
                system, right = moments[train].sum(axis=0), products[train].sum(axis=0)
                norms = np.sqrt(np.maximum(squares[train].sum(axis=0) - right[-1] ** 2 / system[-1, -1], 0))
                centered = *_center_moments(system, right), *_center_moments(moments[validation], products[validation])
                slopes = _run_boosting(*centered, self.delta * norms, int(self.patience)).T
                weights[design, test] += np.vstack([slopes, (right[-1] - system[-1, :-1] @ slopes) / system[-1, -1]])
        weights /= operators.shape[1] - 1
        return np.concatenate([weights, weights.mean(axis=1, keepdims=True)], axis=1) if fit_all else weights


def _center_moments(moments: Array, cross: Array) -> tuple[Array, Array]:
    """Return the moments (columns, columns) and cross-moments (features, columns) about the means."""
    means = moments[:-1, -1:] / moments[-1, -1]
    return moments[:-1, :-1] - means * moments[-1, :-1], np.ascontiguousarray((cross[:-1] - means * cross[-1]).T)


@compile_kernel
def _run_boosting(
    system: Array, right: Array, validation_system: Array, validation_right: Array, deltas: Array, patience: int
) -> Array:
    """Return the weights (features, columns) with the least validation error."""
    best_weights = np.zeros(right.shape)
    scales = np.array([1.0 / np.sqrt(system[j, j]) if system[j, j] > 1e-12 else 0.0 for j in range(len(system))])
    for feature in range(len(right)):
        weights = np.zeros(len(system))
        gradient, validation_gradient = right[feature].copy(), validation_right[feature].copy()
        error = min_error = 0.0
        steps_since_best = 0
        while steps_since_best < patience:
            max_gradient, k = 0.0, 0
            for j in range(len(system)):
                if abs(gradient[j]) * scales[j] > max_gradient:
                    max_gradient, k = abs(gradient[j]) * scales[j], j
            if 2 * max_gradient <= deltas[feature] * (1 + 1e-9):  # No step decreases the training error.
                break
            step = deltas[feature] * scales[k] * np.sign(gradient[k])
            weights[k] += step
            error += step * (step * validation_system[k, k] - 2 * validation_gradient[k])
            for j in range(len(system)):
                gradient[j] -= step * system[k, j]
                validation_gradient[j] -= step * validation_system[k, j]
            steps_since_best = 0 if error < min_error else steps_since_best + 1
            if error < min_error:
                min_error = error
                for j in range(len(system)):
                    best_weights[feature, j] = weights[j]
    return best_weights
