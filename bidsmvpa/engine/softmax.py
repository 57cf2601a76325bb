"""Many L2-penalised softmax regressions on one design, by preconditioned conjugate gradients.

The last class's logit is fixed at zero, so there is one column fewer than classes. A sample's *margins* are the other
classes' logits minus that of its true class, whose column holds the last class. Its loss is then
``log(1 + sum(exp(margins)))``, which keeps its relative precision in float32 however well the sample is fitted.

Arrays have shape (problems, columns, samples or axes), with one problem per set and target.
"""

from typing import NamedTuple

import numpy as np

from bidsmvpa.engine.jit import compile_inline, compile_kernel
from bidsmvpa.engine.linalg import add_scaled
from bidsmvpa.errors import DataError
from bidsmvpa.records import Array

_TOLERANCE = 1e-6  # Stop when the Newton decrement is below this fraction of the loss.
_LOSS_ROUNDING_ERROR = 1e-5
_MAX_ITER = 3000
_MAX_LINE_SEARCH_ITER = 60
_MAX_MARGIN = np.float32(60)  # Margins are clipped to this before exp, against overflow and slow subnormal numbers.
_MASKED_MARGIN = np.float32(-1e6)  # The initial margin of unused samples and absent classes.
_ONE = np.float32(1)


class _Iterate(NamedTuple):
    """Each problem's weights, margins, exponentials of the margins, and penalised loss."""

    weights: Array
    margins: Array
    odds: Array
    loss: Array


def fit_softmax(design: Array, codes: Array, class_count: int, penalty: float) -> Array:
    """Return weights (sets, targets, classes - 1, axes) for ``codes`` (sets, targets, samples), where -1 is unused.

    ``design`` (sets, axes, samples) should be nearly orthogonal. Its last axis is the unpenalised intercept.
    """
    set_count, axis_count, sample_count = design.shape
    indicators = codes.reshape(-1, 1, sample_count) == np.arange(class_count)[:, None]
    is_present = indicators.any(axis=2, keepdims=True)
    is_used = np.where(indicators[:, :-1], is_present[:, -1:], is_present[:, :-1]) & indicators.any(1, keepdims=True)
    margins = np.ascontiguousarray(np.where(is_used, np.float32(0), _MASKED_MARGIN))
    indicators = np.ascontiguousarray(indicators[:, :-1], np.float32)
    scales = np.sqrt((design**2).sum(axis=2) / sample_count + penalty / sample_count)  # Keeps float32 in range.
    scaled = (design / scales[:, :, None]).astype(np.float32)
    transposed = np.ascontiguousarray(scaled.mT)
    norms = np.repeat((scaled**2).sum(axis=2), codes.shape[1], axis=0)
    penalties = np.repeat(penalty / scales**2, codes.shape[1], axis=0).astype(np.float32)
    penalties[:, -1] = 0

    def multiply(stacked: Array, matrix: Array) -> Array:
        return (stacked.reshape(set_count, -1, matrix.shape[1]) @ matrix).reshape(*stacked.shape[:2], -1)

    direction, previous_gradient = np.zeros((2, len(margins), class_count - 1, axis_count), np.float32)
    decrements = np.full(len(margins), np.inf)
    point = _Iterate(direction, margins, margins, decrements)
    point = _take_step(point, direction, margins, np.zeros(len(margins), np.float32), penalties)
    for _ in range(_MAX_ITER):
        residuals, mean_curvatures = _convert_to_probabilities(point.odds, indicators)
        gradient = multiply(residuals, transposed)
        hessian = norms, mean_curvatures, penalties
        slopes = _update_direction(direction, gradient, previous_gradient, decrements, point.weights, hessian)
        is_active = decrements > _TOLERANCE * point.loss
        if not is_active.any():
            return point.weights.reshape(*codes.shape[:2], -1, axis_count) / scales[:, None, None]
        change = multiply(direction, scaled)
        curvatures = _convert_to_margins(change, indicators, point.odds) + _compute_penalty(direction, penalties)
        steps = np.where(is_active, -slopes / np.maximum(curvatures, 1e-300), 0).astype(np.float32)
        point = _take_step(point, direction, change, steps, penalties)
        previous_gradient = gradient
    raise DataError("Logistic regression did not converge. Scale the features, or lower --param C.")


def _take_step(point: _Iterate, direction: Array, change: Array, steps: Array, penalties: Array) -> _Iterate:
    """Move the weights along ``direction`` and the margins along ``change``, halving steps that increase the loss."""
    for _ in range(_MAX_LINE_SEARCH_ITER):
        weights, margins = _add_step(point.weights, steps, direction), _add_step(point.margins, steps, change)
        odds = np.clip(margins, -_MAX_MARGIN, _MAX_MARGIN)
        np.exp(odds, out=odds)
        loss = np.log1p(odds.sum(axis=1)).sum(axis=1) + _compute_penalty(weights, penalties) / 2
        has_increased = loss > point.loss * (1 + _LOSS_ROUNDING_ERROR)
        if not has_increased.any():
            break
        steps[has_increased] /= 2
    return _Iterate(weights, margins, odds, loss)


@compile_kernel
def _add_step(start: Array, steps: Array, change: Array) -> Array:
    """Return ``start + steps[:, None, None] * change``."""
    result = np.empty_like(start)
    for problem, column in np.ndindex(start.shape[:2]):
        for i in range(start.shape[2]):
            result[problem, column, i] = start[problem, column, i] + steps[problem] * change[problem, column, i]
    return result


@compile_inline
def _sum_columns(columns: Array, sums: Array) -> None:
    sums.fill(0)
    for column in range(len(columns)):
        add_scaled(sums, columns[column], _ONE)


@compile_kernel
def _compute_penalty(weights: Array, penalties: Array) -> Array:
    """Return each problem's penalised sum of squared weights, about their mean over all classes."""
    totals = np.zeros(len(weights))
    sums = np.empty(weights.shape[2], np.float32)
    fraction = np.float32(1 / (weights.shape[1] + 1))
    for problem in range(len(weights)):
        _sum_columns(weights[problem], sums)
        total = np.float32(0)
        for column in range(weights.shape[1]):
            for j in range(len(sums)):
                weight = weights[problem, column, j]
                total += penalties[problem, j] * weight * (weight - fraction * sums[j])
        totals[problem] = total
    return totals


@compile_kernel
def _convert_to_probabilities(odds: Array, indicators: Array) -> tuple[Array, Array]:
    """Overwrite ``odds`` with probabilities. Return the loss's gradient in the logits, and its mean curvature."""
    problem_count, column_count, sample_count = odds.shape
    residuals = np.empty_like(odds)
    curvatures = np.empty(problem_count, np.float32)
    p_correct, p_wrong = np.empty(sample_count, np.float32), np.empty(sample_count, np.float32)
    for problem in range(problem_count):
        _sum_columns(odds[problem], p_wrong)
        trace = np.float32(0)
        for i in range(sample_count):
            p_correct[i] = _ONE / (_ONE + p_wrong[i])
            p_wrong[i] *= p_correct[i]
            trace += p_correct[i] * p_wrong[i]
        for column in range(column_count):
            for i in range(sample_count):
                odds[problem, column, i] = probability = odds[problem, column, i] * p_correct[i]
                residuals[problem, column, i] = -p_wrong[i] if indicators[problem, column, i] else probability
                trace += probability * (_ONE - probability)
        curvatures[problem] = trace / (sample_count * column_count)
    return residuals, curvatures


@compile_kernel
def _convert_to_margins(change: Array, indicators: Array, probabilities: Array) -> Array:
    """Overwrite a ``change`` of logits with that of the margins. Return the unpenalised loss's curvature along it."""
    problem_count, column_count, sample_count = change.shape
    curvatures = np.empty(problem_count)
    true_logits, means = np.empty(sample_count, np.float32), np.empty(sample_count, np.float32)
    for problem in range(problem_count):
        true_logits.fill(0)
        means.fill(0)
        for column in range(column_count):
            for i in range(sample_count):
                true_logits[i] += indicators[problem, column, i] * change[problem, column, i]
        curvature = np.float32(0)
        for column in range(column_count):
            for i in range(sample_count):
                margin = (_ONE - indicators[problem, column, i]) * change[problem, column, i] - true_logits[i]
                change[problem, column, i] = margin
                means[i] += probabilities[problem, column, i] * margin
                curvature += probabilities[problem, column, i] * margin * margin
        for i in range(sample_count):
            curvature -= means[i] * means[i]
        curvatures[problem] = np.maximum(curvature, 0)
    return curvatures


@compile_kernel
def _update_direction(
    direction: Array, gradient: Array, previous: Array, decrements: Array, weights: Array, hessian: tuple
) -> Array:
    """Update ``direction`` (Polak-Ribiere, preconditioned by a diagonal ``hessian``), and return the slopes along it.

    Also adds the penalty's term to ``gradient``, and updates ``decrements``. ``previous`` is the last gradient.
    """
    norms, curvatures, penalties = hessian
    problem_count, column_count, axis_count = direction.shape
    slopes = np.empty(problem_count)
    preconditioned = np.empty((column_count, axis_count), np.float32)
    sums = np.empty(axis_count, np.float32)
    fraction = np.float32(1 / (column_count + 1))
    for problem in range(problem_count):
        _sum_columns(weights[problem], sums)
        for i in range(column_count):
            for j in range(axis_count):
                gradient[problem, i, j] += penalties[problem, j] * (weights[problem, i, j] - fraction * sums[j])
        _sum_columns(gradient[problem], sums)
        decrement = overlap = slope = np.float32(0)
        for i in range(column_count):
            for j in range(axis_count):
                diagonal = norms[problem, j] * curvatures[problem] + penalties[problem, j]
                preconditioned[i, j] = (gradient[problem, i, j] + sums[j]) / diagonal
                decrement += gradient[problem, i, j] * preconditioned[i, j]
                overlap += previous[problem, i, j] * preconditioned[i, j]
                slope += gradient[problem, i, j] * direction[problem, i, j]
        beta = np.float32(np.maximum(decrement - overlap, 0) / max(decrements[problem], 1e-300))
        if beta * slope >= decrement:  # Restart unless the result is a descent direction.
            beta = np.float32(0)
        for i in range(column_count):
            for j in range(axis_count):
                direction[problem, i, j] = beta * direction[problem, i, j] - preconditioned[i, j]
        decrements[problem] = decrement
        slopes[problem] = beta * slope - decrement
    return slopes
