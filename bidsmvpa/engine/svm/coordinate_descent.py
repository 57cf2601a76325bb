"""Coordinate descent on several small SVM problems at once, one in each SIMD lane.

Within one problem each step depends on the previous one. Interleaved, and with a float32 Gram matrix as in libsvm,
the same steps cost less than half. A problem that does not converge is left to ``smo``.
"""

import numpy as np

from bidsmvpa.engine.jit import compile_inline, compile_kernel
from bidsmvpa.engine.lanes import WIDTH, load, store
from bidsmvpa.engine.linalg import copy_vector
from bidsmvpa.engine.svm.smo import BETA, DIAGONAL, EPSILON, GRADIENT, LOWER, UPPER
from bidsmvpa.records import Array

LANE_COUNT = 8
MAX_PROBLEM_SIZE = 256  # With more samples, the problems' Gram matrices do not fit in the CPU cache together.
_MAX_SWEEPS = 50
_STEP = DIAGONAL
_TOTAL, _MULTIPLIER, _PENALTY, _MAX_GRADIENT = range(4)


@compile_kernel
def solve_interleaved(gram: Array, samples: Array, states: Array, sizes: Array, tolerance: float) -> Array:
    """Solve one initialised problem per row of ``samples`` and ``states``. Return intercepts, or NaN if unsolved."""
    row_size = -(-sizes.max() * LANE_COUNT // WIDTH) * WIDTH
    padded_size = row_size // LANE_COUNT
    grams = np.zeros((padded_size, padded_size, LANE_COUNT), np.float32)  # Interleaved, and padded with zeros.
    for i in range(padded_size):
        for lane in range(LANE_COUNT):
            if i < sizes[lane]:
                sample = samples[lane, i]
                for j in range(i + 1):
                    grams[i, j, lane] = gram[sample, samples[lane, j]]
        for j in range(i):
            store(grams, j * row_size + i * LANE_COUNT, load(grams, i * row_size + j * LANE_COUNT, LANE_COUNT))
    state = np.zeros((_STEP + 1, padded_size, LANE_COUNT), np.float32)
    scalars = np.zeros((4, LANE_COUNT), np.float32)
    for lane, size in enumerate(sizes):
        penalty = scalars[_PENALTY, lane] = 2 * states[lane, DIAGONAL, :size].sum() / max(size, 1) ** 2
        for i in range(size):
            for row in (GRADIENT, LOWER, UPPER):
                state[row, i, lane] = states[lane, row, i]
            state[_STEP, i, lane] = 1 / (states[lane, DIAGONAL, i] + penalty + EPSILON)
    buffer = np.zeros(WIDTH, np.float32)
    errors = np.empty(LANE_COUNT)
    for _ in range(_MAX_SWEEPS):
        _run_sweep(grams, state, scalars, buffer)
        for lane in range(LANE_COUNT):
            violation = abs(scalars[_TOTAL, lane]) * scalars[_PENALTY, lane] * padded_size
            errors[lane] = max(scalars[_MAX_GRADIENT, lane], violation)
        if errors.max() < tolerance:
            break
    intercepts = np.full(LANE_COUNT, np.nan)
    for lane, size in enumerate(sizes):
        slack = 0.0
        for i in range(size):
            beta = state[BETA, i, lane]
            slack = max(slack, min(beta - state[LOWER, i, lane], state[UPPER, i, lane] - beta) / state[_STEP, i, lane])
        # The multiplier is the unique intercept only if a coefficient is strictly inside its bounds.
        if errors[lane] < tolerance and slack > 10 * tolerance:
            intercepts[lane] = scalars[_MULTIPLIER, lane]
            copy_vector(state[BETA, :, lane], states[lane, BETA, :size])
    return intercepts


@compile_inline
def _run_sweep(grams: Array, state: Array, scalars: Array, buffer: Array) -> None:
    """Update each coefficient once, with the augmented Lagrangian of ``smo.run_coordinate_descent``."""
    total = load(scalars[_TOTAL], 0, LANE_COUNT)
    penalty = load(scalars[_PENALTY], 0, LANE_COUNT)
    multiplier = load(scalars[_MULTIPLIER], 0, LANE_COUNT)
    max_gradient = np.full_like(total, 0.0)
    for i in range(len(grams)):
        offset = i * LANE_COUNT
        sums = np.full_like(load(buffer, 0, WIDTH), 0.0)
        for j in range(0, len(grams) * LANE_COUNT, WIDTH):
            sums += load(grams[i], j, WIDTH) * load(state[BETA], j, WIDTH)
        store(buffer, 0, sums)
        gradient = load(state[GRADIENT], offset, LANE_COUNT) + multiplier + penalty * total
        for j in range(0, WIDTH, LANE_COUNT):
            gradient += load(buffer, j, LANE_COUNT)
        beta = load(state[BETA], offset, LANE_COUNT)
        lower, upper = load(state[LOWER], offset, LANE_COUNT), load(state[UPPER], offset, LANE_COUNT)
        updated = np.minimum(np.maximum(beta - gradient * load(state[_STEP], offset, LANE_COUNT), lower), upper)
        store(state[BETA], offset, updated)
        total += updated - beta
        curvature = load(grams[i], offset, LANE_COUNT) + penalty
        max_gradient = np.maximum(max_gradient, np.maximum(updated - beta, beta - updated) * curvature)
    store(scalars[_TOTAL], 0, total)
    store(scalars[_MULTIPLIER], 0, multiplier + penalty * total)
    store(scalars[_MAX_GRADIENT], 0, max_gradient)
