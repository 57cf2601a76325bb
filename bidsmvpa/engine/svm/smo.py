"""The dual problem of a two-class SVM: minimise ``b' K b / 2 - y' b`` with ``sum(b) = 0`` and ``0 <= y * b <= C``.

Coordinate descent, or an active-set method if many targets have the same matrix, gives a warm start. SMO then runs to
libsvm's stopping rule. A problem's ``state`` has one column per sample, and the rows named below.
"""

import numpy as np

from bidsmvpa.engine.jit import compile_inline, compile_kernel
from bidsmvpa.engine.linalg import add_scaled, solve, take_block
from bidsmvpa.records import Array

STATE_ROW_COUNT = 8
BETA, GRADIENT, LOWER, UPPER, DIAGONAL, _STEP, _AT_UPPER, _AT_LOWER = range(STATE_ROW_COUNT)
EPSILON = 1e-12
_BOUND_PENALTY = 1e100
_MAX_SWEEPS = 60
_MAX_ACTIVE_SET_ITER = 20
_MAX_ITER = 200_000
_MAX_NEWTON_SIZE = 90
_INDEX_MASK = 2**18 - 1


@compile_inline
def initialize_problem(gram: Array, first: Array, second: Array, C: float, samples: Array, state: Array) -> None:
    """Merge two classes' sorted indices into ``samples``, and initialise ``state``. ``first`` has the label +1."""
    i = j = 0
    for k in range(len(first) + len(second)):
        is_first = j == len(second) or (i < len(first) and first[i] < second[j])
        samples[k] = sample = first[i] if is_first else second[j]
        i += is_first
        j += not is_first
        state[BETA, k] = 0.0
        state[GRADIENT, k] = 1.0 - 2.0 * is_first
        state[DIAGONAL, k] = gram[sample, sample]
        state[LOWER, k], state[UPPER, k] = C * (is_first - 1.0), C * is_first


@compile_inline
def _update_coefficient(gram: Array, state: Array, i: int, change: float) -> None:
    state[BETA, i] += change
    for j in range(len(gram)):
        state[GRADIENT, j] += change * gram[i, j]


@compile_inline
def _clip_to_bounds(state: Array, i: int, value: float) -> float:
    return min(max(value, state[LOWER, i]), state[UPPER, i])


@compile_inline
def run_coordinate_descent(gram: Array, state: Array, tolerance: float) -> None:
    """Approach the solution, with an augmented Lagrangian for the constraint ``sum(b) = 0``."""
    size = len(gram)
    penalty = total = multiplier = 0.0
    for i in range(size):
        penalty += 2.0 * state[DIAGONAL, i] / size**2
    for i in range(size):
        state[_STEP, i] = 1.0 / (state[DIAGONAL, i] + penalty + EPSILON)
    for _ in range(_MAX_SWEEPS):
        max_gradient = 0.0
        for i in range(size):
            gradient = state[GRADIENT, i] + multiplier + penalty * total
            change = _clip_to_bounds(state, i, state[BETA, i] - gradient * state[_STEP, i]) - state[BETA, i]
            if change != 0.0:
                max_gradient = max(max_gradient, abs(gradient))
                total += change
                _update_coefficient(gram, state, i, change)
        multiplier += penalty * total
        if max(max_gradient, abs(total) * penalty * size) < tolerance:
            break


@compile_kernel
def run_active_set(gram: Array, inverse: Array, state: Array) -> bool:
    """Fit the labels exactly, then fix coefficients at the bounds that they violate. Return whether that converged.

    Unlike coordinate descent, this does not slow down when features are correlated.
    """
    size = len(gram)
    unconstrained = np.dot(inverse, -state[GRADIENT, :size])
    beta = unconstrained.copy()
    multipliers = np.zeros(size)
    bounds = np.full(size, np.nan)  # NaN for a free coefficient.
    active = np.empty(size, np.int64)
    for _ in range(_MAX_ACTIVE_SET_ITER):
        count = 0
        has_converged = True
        for i in range(size):
            value = beta[i] - inverse[i, i] * multipliers[i]
            bound = np.nan if state[LOWER, i] <= value <= state[UPPER, i] else _clip_to_bounds(state, i, value)
            if not np.isnan(bounds[i]) and bound != bounds[i]:  # Free it before moving it to the opposite bound.
                bound = np.nan
            has_converged &= bound == bounds[i] or (np.isnan(bound) and np.isnan(bounds[i]))
            bounds[i] = bound
            multipliers[i] = 0.0
            active[count] = i
            count += not np.isnan(bound)
        if has_converged:
            for i in range(size):
                value = _clip_to_bounds(state, i, beta[i]) if np.isnan(bounds[i]) else bounds[i]
                _update_coefficient(gram, state, i, value)
            return True
        if count == 0 or count > 0.6 * size:
            return False
        right = np.empty((count, 1))
        for k in range(count):
            right[k, 0] = bounds[active[k]] - unconstrained[active[k]]
        solution = solve(take_block(inverse, active[:count], active[:count]), right)
        beta = unconstrained.copy()
        for k in range(count):
            multipliers[active[k]] = solution[k, 0]
            add_scaled(beta, inverse[active[k]], solution[k, 0])
    return False


@compile_inline
def _project_to_zero_sum(gram: Array, state: Array) -> None:
    """Restore ``sum(b) = 0``, preferably by changing free coefficients."""
    total = 0.0
    for i in range(len(gram)):
        total += state[BETA, i]
    for only_free in (True, False):
        for i in range(len(gram)):
            beta = state[BETA, i]
            if abs(total) > EPSILON * abs(beta) and (state[LOWER, i] < beta < state[UPPER, i] or not only_free):
                change = _clip_to_bounds(state, i, beta - total) - beta
                total += change
                _update_coefficient(gram, state, i, change)
                if abs(total) < EPSILON * abs(beta):
                    return


@compile_inline
def _mark_bounds(state: Array, k: int) -> None:
    """Penalise a coefficient at a bound, so that it is not selected to move beyond that bound."""
    tolerance = 1e-14 * (state[UPPER, k] - state[LOWER, k])
    state[_AT_UPPER, k] = _BOUND_PENALTY * (state[BETA, k] >= state[UPPER, k] - tolerance)
    state[_AT_LOWER, k] = _BOUND_PENALTY * (state[BETA, k] <= state[LOWER, k] + tolerance)


@compile_inline
def _find_argmax(values: Array, size: int) -> int:
    """Return the argmax of ``values[:size]``, vectorised as a maximum of integers whose low bits hold the index."""
    bits = values.view(np.int64)
    best = np.int64(-(2**63))
    for k in range(size):
        ordered = bits[k] ^ ((bits[k] >> 63) & (2**63 - 1))
        best = max(best, (ordered & ~_INDEX_MASK) | k)
    return int(best & _INDEX_MASK)


@compile_inline
def _run_smo(gram: Array, state: Array, tolerance: float, max_steps: int) -> bool:
    """Run SMO with second-order working set selection (Fan, Chen and Lin 2005). Return whether it converged."""
    size = len(gram)
    for k in range(size):
        _mark_bounds(state, k)
    for _ in range(max_steps):
        for k in range(size):
            state[_STEP, k] = -state[GRADIENT, k] - state[_AT_UPPER, k]
        i = _find_argmax(state[_STEP], size)
        min_gradient = -state[_STEP, i]
        diagonal = state[DIAGONAL, i]
        violation_count = 0
        for k in range(size):
            gap = state[GRADIENT, k] - state[_AT_LOWER, k] - min_gradient
            state[_STEP, k] = gap * abs(gap) / (abs(diagonal + state[DIAGONAL, k] - 2 * gram[i, k]) + EPSILON)
            violation_count += gap >= tolerance
        if violation_count == 0:
            return True
        j = _find_argmax(state[_STEP], size)
        max_step = min(state[UPPER, i] - state[BETA, i], state[BETA, j] - state[LOWER, j])
        change = min(state[_STEP, j] / (state[GRADIENT, j] - min_gradient), max_step)
        for k in range(size):
            state[GRADIENT, k] += change * (gram[i, k] - gram[j, k])
        state[BETA, i] += change
        state[BETA, j] -= change
        _mark_bounds(state, i)
        _mark_bounds(state, j)
    return False


@compile_kernel
def _run_newton(gram: Array, state: Array) -> None:
    """Minimise over the free coefficients, fixing each that reaches a bound. SMO alone is slow if classes overlap."""
    free = np.flatnonzero(state[_AT_UPPER, : len(gram)] + state[_AT_LOWER, : len(gram)] == 0)
    while 1 < len(free) <= _MAX_NEWTON_SIZE:
        system = take_block(gram, free, free)
        jitter = 1e-9 * np.trace(system) + EPSILON
        right = np.ones((len(free), 2))
        for k in range(len(free)):
            system[k, k] += jitter
            right[k, 0] = -state[GRADIENT, free[k]]
        solution = solve(system, right)
        direction = solution[:, 0] - solution[:, 1] * (solution[:, 0].sum() / solution[:, 1].sum())
        direction -= direction.mean()
        step, blocking_index = 1.0, -1
        for k in range(len(free)):
            distance = state[UPPER if direction[k] > 0 else LOWER, free[k]] - state[BETA, free[k]]
            if abs(distance) < step * abs(direction[k]):
                step, blocking_index = distance / direction[k], k
        for k in range(len(free)):
            _update_coefficient(gram, state, free[k], step * direction[k])
        if blocking_index < 0:
            return
        free[blocking_index] = free[-1]
        free = free[:-1]


@compile_kernel
def solve_dual(gram: Array, state: Array, tolerance: float) -> float:
    """Solve the problem from any ``state`` within the bounds, and return the intercept."""
    _project_to_zero_sum(gram, state)
    for _ in range(_MAX_ITER):
        if _run_smo(gram, state, tolerance, 40 + len(gram) // 2):
            break
        _run_newton(gram, state)
    free_sum, free_count = 0.0, 0
    min_gradient, max_gradient = _BOUND_PENALTY, -_BOUND_PENALTY
    for k in range(len(gram)):
        is_free = state[_AT_UPPER, k] + state[_AT_LOWER, k] == 0
        free_sum += is_free * state[GRADIENT, k]
        free_count += is_free
        min_gradient = min(min_gradient, state[GRADIENT, k] + state[_AT_UPPER, k])
        max_gradient = max(max_gradient, state[GRADIENT, k] - state[_AT_LOWER, k])
    return -free_sum / free_count if free_count else -(min_gradient + max_gradient) / 2
