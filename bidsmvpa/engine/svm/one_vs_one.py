"""An SVM for each pair of classes, and their vote. ``params`` is the tuple (class count, C, tolerance)."""

import numpy as np

from bidsmvpa.engine.jit import compile_inline, compile_kernel
from bidsmvpa.engine.linalg import solve, take_block
from bidsmvpa.engine.ridge.dual import invert_penalized_grams
from bidsmvpa.engine.svm import smo
from bidsmvpa.engine.svm.coordinate_descent import LANE_COUNT, MAX_PROBLEM_SIZE, solve_interleaved
from bidsmvpa.records import TEST, TRAIN, Array

_MAX_FAILURES = 3  # After this many consecutive failures, the active-set or interleaved solver is no longer tried.
_MIN_INTERLEAVED_PROBLEMS = 4
_MIN_ACTIVE_SET_SIZE = 41


@compile_kernel
def predict_one_vs_one(grams: Array, codes: Array, folds: Array, params: tuple, values: Array) -> None:
    """Fill ``values`` (sets, held-out rows, classes or 1, targets) for ``codes`` (1 or sets, samples, targets)."""
    empty = np.zeros((0, 0))
    for index, gram in enumerate(grams):
        labels = codes[index % len(codes)]
        # With two classes and no excluded sample, every target has the same Gram matrix.
        use_inverse = params[0] == 2 and len(gram) >= _MIN_ACTIVE_SET_SIZE and labels.min() >= 0
        jitter = np.full(1, 1e-7 * np.trace(gram) / len(gram) + smo.EPSILON)
        full_inverse = invert_penalized_grams(grams[index : index + 1], jitter)[0] if use_inverse else empty
        row = failure_count = 0
        for fold in folds:
            inverse = _downdate_inverse(full_inverse, fold) if use_inverse and failure_count < _MAX_FAILURES else empty
            fold_failures = _predict_fold(gram, inverse, not use_inverse, labels, fold, params, values[index, row:])
            failure_count = failure_count + fold_failures if fold_failures else 0
            row += int(np.count_nonzero(fold == TEST))


@compile_kernel
def _downdate_inverse(inverse: Array, fold: Array) -> Array:
    """Return the inverse for the training samples, a Schur complement of the ``inverse`` for all samples."""
    train, excluded = np.flatnonzero(fold == TRAIN), np.flatnonzero(fold != TRAIN)
    cross_block = take_block(inverse, excluded, train)
    downdated = np.dot(cross_block.T, solve(take_block(inverse, excluded, excluded), cross_block))
    for i in range(len(train)):
        for j in range(len(train)):
            downdated[i, j] = inverse[train[i], np.uint64(train[j])] - downdated[i, j]
    return downdated


@compile_kernel
def _predict_fold(
    gram: Array, inverse: Array, interleave: bool, codes: Array, fold: Array, params: tuple, values: Array
) -> int:
    """Fill the first rows of ``values``, and return the number of trailing active-set failures.

    ``inverse`` is that of the training Gram matrix, or empty to skip the active-set method.
    """
    class_count, C, tolerance = params
    train, test = np.flatnonzero(fold == TRAIN), np.flatnonzero(fold == TEST)
    members = np.empty((LANE_COUNT, class_count, len(train)), np.uint32)
    class_sizes = np.zeros((LANE_COUNT, class_count), np.int64)
    samples = np.zeros((LANE_COUNT, len(train)), np.uint32)
    states = np.empty((LANE_COUNT, smo.STATE_ROW_COUNT, len(train)))
    sizes = np.zeros(LANE_COUNT, np.int64)
    intercepts = np.empty(LANE_COUNT)
    votes = np.zeros((LANE_COUNT, len(test), class_count))
    margins = np.zeros_like(votes)
    buffer = np.empty(len(train) ** 2)
    block, block_samples = np.zeros((0, 0)), np.zeros(len(train), np.uint32)
    failure_count = interleaved_failure_count = 0
    for start in range(0, codes.shape[1], LANE_COUNT):
        lane_count = min(LANE_COUNT, codes.shape[1] - start)
        interleave &= lane_count >= _MIN_INTERLEAVED_PROBLEMS
        sizes.fill(0)
        votes.fill(0)
        margins.fill(0)
        for lane in range(lane_count):
            _group_by_class(codes[:, start + lane], train, members[lane], class_sizes[lane])
        for first in range(class_count):
            for second in range(first + 1, class_count):
                for lane in range(lane_count):
                    positives = members[lane, first, : class_sizes[lane, first]]
                    negatives = members[lane, second, : class_sizes[lane, second]]
                    sizes[lane] = len(positives) + len(negatives) if len(positives) and len(negatives) else 0
                    smo.initialize_problem(gram, positives, negatives, C, samples[lane], states[lane])
                intercepts.fill(np.nan)
                if interleave and sizes.max() <= MAX_PROBLEM_SIZE and interleaved_failure_count < _MAX_FAILURES:
                    intercepts = solve_interleaved(gram, samples, states, sizes, tolerance)
                    has_failed = 2 * np.isnan(intercepts[:lane_count]).sum() > lane_count
                    interleaved_failure_count = interleaved_failure_count + 1 if has_failed else 0
                for lane in range(lane_count):
                    size, indices, state = sizes[lane], samples[lane], states[lane]
                    if size and np.isnan(intercepts[lane]):
                        is_resized = size != len(block)
                        block = buffer[: size * size].reshape(size, size) if is_resized else block
                        _update_block(gram, indices, block, block_samples, is_resized)
                        use_active_set = len(inverse) == size and failure_count < _MAX_FAILURES
                        if use_active_set and smo.run_active_set(block, inverse, state):
                            failure_count = 0
                        else:
                            failure_count += 1
                            smo.run_coordinate_descent(block, state, tolerance)
                        intercepts[lane] = smo.solve_dual(block, state, tolerance)
                    for i in range(len(test) if size else 0):
                        margin = intercepts[lane]
                        for k in range(size):
                            margin += state[smo.BETA, k] * gram[test[i], indices[k]]
                        votes[lane, i, first if margin > 0 else second] += 1
                        margins[lane, i, first] += margin
                        margins[lane, i, second] -= margin
        for lane in range(lane_count):
            _count_votes(votes[lane], margins[lane], class_sizes[lane], values[:, :, start + lane])
    return failure_count


@compile_inline
def _group_by_class(codes: Array, train: Array, members: Array, class_sizes: Array) -> None:
    """List each class's training samples in a row of ``members``, and count them in ``class_sizes``."""
    class_sizes.fill(0)
    for i in train:
        if codes[i] >= 0:
            members[codes[i], class_sizes[codes[i]]] = i
            class_sizes[codes[i]] += 1


@compile_inline
def _update_block(gram: Array, samples: Array, block: Array, block_samples: Array, is_stale: bool) -> None:
    """Fill ``block`` with the Gram matrix of ``samples``, unless it is current for the same ``block_samples``."""
    for i in range(len(block)):
        is_stale |= samples[i] != block_samples[i]
        block_samples[i] = samples[i]
    for i in range(len(block) if is_stale else 0):
        for j in range(len(block)):
            block[i, j] = gram[samples[i], samples[j]]


@compile_inline
def _count_votes(votes: Array, margins: Array, class_sizes: Array, values: Array) -> None:
    """Write the margin of two classes, or else the votes, with ties to the first class as in libsvm."""
    class_count = len(class_sizes)
    for i in range(len(votes)):
        if class_count == 2:
            values[i, 0] = margins[i, 1] + (int(class_sizes[1] > 0) - int(class_sizes[0] > 0))
            continue
        for code in range(class_count):
            confidence = margins[i, code] / (1 + abs(margins[i, code]))
            values[i, code] = votes[i, code] + (class_sizes[code] > 0) + (confidence / 3 - code) / (2 * class_count)
