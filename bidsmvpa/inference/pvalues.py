"""Permutation p-values, and their family-wise correction by the maximum statistic, cluster mass and TFCE.

Scores have the shape (tests, columns), with the observed score in column 0 and a permutation in each other column.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bidsmvpa.records import Array, factorize_columns

ALPHA = 0.05
MAP_ALPHA = ALPHA + 1e-6  # For p-values that are read back from a map, which holds them in single precision.
_TIE_TOLERANCE = 1e-9
CLUSTER_Z = 2.33
_TFCE_STEP = 0.1  # Heights are rounded to this many SDs and stored as int8, so they saturate at 12.7.
_MIN_COLUMNS_FOR_TIES = 200
_NODES_PER_BATCH = 2**16


def compute_p_values(scores: Array) -> Array:
    """Return (1 + b) / (1 + B), with ties counted. It is NaN without permutations."""
    if scores.shape[1] == 1:
        return np.full(len(scores), np.nan)
    below = np.count_nonzero(scores < scores[:, :1] - _TIE_TOLERANCE, axis=1)  # NaN counts against significance.
    return (scores.shape[1] - below) / scores.shape[1]


def compute_min_p(scores: Array, is_discrete: bool) -> Array:
    """Return the p of each test's highest column, which no arrangement can undercut. It is NaN without permutations.

    Ties show the design's symmetries, but not in a constant row, nor in a short null of discrete scores.
    """
    column_count = scores.shape[1]
    ties = np.count_nonzero(scores >= scores.max(axis=1, keepdims=True) - _TIE_TOLERANCE, axis=1)
    for row in np.flatnonzero((ties > ALPHA * column_count) & (not is_discrete)):  # A symmetry ties every value.
        ties[row] = min(ties[row], np.unique(scores[row].round(9), return_counts=True)[1].min())
    is_incidental = (ties == column_count) | (is_discrete and column_count < _MIN_COLUMNS_FOR_TIES)
    return np.where(is_incidental, 1, ties) / (column_count if column_count > 1 else np.nan)


def standardize_scores(scores: Array) -> Array:
    """Return each test's z-scores. The observed column counts like any other, which keeps the test exact."""
    sds = scores.std(axis=1, keepdims=True)
    return (scores - scores.mean(axis=1, keepdims=True)) / np.where(sds > _TIE_TOLERANCE, sds, np.inf)


def _compare_with_maxima(observed: Array, maxima: Array) -> Array:
    """Return, for each observed statistic, the fraction of the columns' maxima that reach it."""
    if len(maxima) == 1:
        return np.full(len(observed), np.nan)
    counts = len(maxima) - np.searchsorted(np.sort(maxima), observed - _TIE_TOLERANCE)
    return counts / len(maxima)  # One division of whole numbers, so that 5 of 100 is exactly 0.05.


@dataclass(frozen=True)
class PermutationTest:
    """One feature set's observed score, its null, and its p before and after correction."""

    score: float
    null: Array
    p: float
    p_fwe: float

    @property
    def significant(self) -> bool:
        """Whether the corrected p is at most ``ALPHA``."""
        return self.p_fwe <= ALPHA

    @property
    def evidence(self) -> str:
        """``above_chance``, ``not_detected`` or ``untestable``."""
        if not is_testable(1 + len(self.null)):
            return "untestable"
        return "above_chance" if self.significant else "not_detected"


def is_testable(arrangement_count: int) -> bool:
    """Return whether so many arrangements of the labels, the observed one included, let p reach 0.05."""
    return arrangement_count >= round(1 / ALPHA)


@dataclass
class Correction:
    """Accumulates one family of ``size`` tests in batches, so that its null is never held whole."""

    size: int
    adjacency: sparse.csr_array | None = None  # Without it, no clusters are formed.
    is_two_sided: bool = False  # Tests the magnitude. Positive and negative scores form separate clusters.
    is_studentized: bool = False  # Such scores (t, say) are compared without standardizing each test's null.
    tfce_width: int | None = None  # How many of the first columns TFCE uses. By default, all.

    def __post_init__(self) -> None:
        self.added_count = 0
        self._observed, self._z, self._p = np.empty((3, self.size))
        self._maxima = np.array([-np.inf])
        self._exceedances: list[tuple[Array, Array, Array]] = []
        self._heights: Array = np.zeros((0, 0), np.int8)

    def add(self, indices: Array, scores: Array) -> None:
        """Add the ``scores`` of the tests at ``indices``."""
        magnitudes = np.abs(scores) if self.is_two_sided else scores
        z = magnitudes if self.is_studentized else standardize_scores(magnitudes)
        self._observed[indices] = magnitudes[:, 0]
        self._z[indices] = z[:, 0]
        self._p[indices] = compute_p_values(magnitudes)
        self._maxima = np.fmax(self._maxima, np.fmax.reduce(z, axis=0))
        self.added_count += len(indices)
        if self.adjacency is not None:
            rows, columns = np.divmod(np.flatnonzero(z > CLUSTER_Z), z.shape[1])
            nodes = indices[rows] + self.size * (self.is_two_sided & (scores[rows, columns] < 0))
            self._exceedances.append((z[rows, columns].astype("f4"), columns.astype("i4"), nodes.astype("i4")))
            self._add_heights(indices, z[:, : self.tfce_width], scores[:, : self.tfce_width])

    def _add_heights(self, indices: Array, z: Array, scores: Array) -> None:
        if not self._heights.size:
            self._heights = np.zeros((z.shape[1], self.size), np.int8)
        heights = np.fmax(np.rint(z / _TFCE_STEP), 0).clip(max=127).astype(np.int8)  # `fmax` replaces NaN.
        self._heights[:, indices] = (np.where(scores < 0, -heights, heights) if self.is_two_sided else heights).T

    def compute_tfce_p(self, compute_tfce: Callable[[Array, sparse.csr_array], tuple[Array, Array]]) -> Array:
        """Return each test's p by the maximum TFCE. ``compute_tfce`` is the engine's, a sibling layer."""
        if len(self._heights) == 1:
            return np.full(self.size, np.nan)
        return _compare_with_maxima(*compute_tfce(self._heights, self.adjacency))

    def compute_p_values(self) -> dict[str, Array]:
        """Return each test's ``p``, and its ``p_fwe`` by the maximum statistic."""
        return {"p": self._p, "p_fwe": np.maximum(_compare_with_maxima(self._z, self._maxima), self._p)}

    def find_clusters(self) -> tuple[Array, pd.DataFrame]:
        """Return each test's cluster (from 1 by falling mass, or 0), and a row for each cluster."""
        graph = sparse.csr_array(sparse.block_diag([self.adjacency] * 2)) if self.is_two_sided else self.adjacency
        assert graph is not None
        z, columns, nodes = map(np.concatenate, zip(*self._exceedances))
        column_count = len(self._maxima)
        maps = sparse.csr_array((z, (columns, nodes)), (column_count, graph.shape[0]))
        maps.sort_indices()
        step = max(_NODES_PER_BATCH * column_count // max(maps.nnz, 1), 1)
        largest = [_find_largest_masses(maps[start : start + step], graph) for start in range(0, column_count, step)]
        labels, masses = _label_clusters(maps[:1], graph)
        order = np.argsort(-masses, kind="stable")
        membership = np.zeros(self.size, int)
        membership[maps[:1].indices % self.size] = np.argsort(order)[labels] + 1
        numbers = 1 + np.arange(len(masses))
        ranking = np.lexsort((-self._observed, membership))
        peaks = ranking[np.searchsorted(membership[ranking], numbers)]
        table = {"cluster": numbers, "size": np.bincount(membership)[1:], "mass": masses[order]}
        p_fwe = _compare_with_maxima(masses[order], np.concatenate(largest))
        return membership, pd.DataFrame({**table, "p_fwe": p_fwe, "peak": peaks})


def run_permutation_test(scores: Array, families: Sequence[str] | None = None) -> list[PermutationTest]:
    """Test each row of ``scores``, corrected within its family. By default, all rows are one family."""
    codes = np.zeros(len(scores), int) if families is None else factorize_columns(families)
    p, p_fwe = np.empty((2, len(scores)))
    for rows in (np.flatnonzero(codes == code) for code in np.unique(codes)):
        correction = Correction(len(rows))
        correction.add(np.arange(len(rows)), scores[rows])
        p[rows], p_fwe[rows] = correction.compute_p_values().values()
    return [PermutationTest(float(row[0]), row[1:], *pair) for row, *pair in zip(scores, p.tolist(), p_fwe.tolist())]


def correct_over_families(p_fwe: Array, families: Array) -> Array:
    """Correct over ``families``, under any dependence, p-values that are corrected within each. NaN counts as 1.

    This is sequential rejection (Goeman and Solari 2010): Holm's method, in which a family leaves the count only once
    all its tests are rejected. To release it after its first rejection would not control the errors of its others.
    """
    p = pd.Series(p_fwe).fillna(1).sort_values(kind="stable")
    maxima = np.sort(p.groupby(families[p.index]).max())
    adjusted = (p * (len(maxima) - np.searchsorted(maxima, p))).cummax().clip(upper=1).sort_index()
    return np.maximum(adjusted.to_numpy().round(9), p_fwe)  # Stored p has 10 digits, and 3 times 1/60 must give 0.05.


def _label_clusters(maps: sparse.csr_array, adjacency: sparse.csr_array) -> tuple[Array, Array]:
    """Return each stored value's cluster and each cluster's mass. The rows of ``maps`` form one disconnected graph."""
    if not maps.nnz:
        return np.zeros(0, int), np.zeros(0)
    offsets = np.repeat(np.arange(maps.shape[0]) * maps.shape[1], np.diff(maps.indptr))
    keys = offsets + maps.indices
    neighbours = adjacency[maps.indices]
    neighbour_keys = np.repeat(offsets, np.diff(neighbours.indptr)) + neighbours.indices
    indices = np.searchsorted(keys, neighbour_keys).clip(max=len(keys) - 1)
    graph = sparse.csr_array((keys[indices] == neighbour_keys, indices, neighbours.indptr), (len(keys),) * 2)
    graph.eliminate_zeros()
    labels = connected_components(graph, directed=False)[1]
    return labels, np.bincount(labels, maps.data)


def _find_largest_masses(maps: sparse.csr_array, adjacency: sparse.csr_array) -> Array:
    labels, masses = _label_clusters(maps, adjacency)
    return sparse.csr_array((masses[labels], maps.indices, maps.indptr), maps.shape).max(axis=1).toarray().ravel()
