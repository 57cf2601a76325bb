"""p-values against counts made by hand, and clusters against SciPy's."""

import numpy as np
import pytest
from scipy import ndimage

from bidsmvpa.inference.pvalues import CLUSTER_Z, Correction, run_permutation_test, standardize_scores
from bidsmvpa.io.images.geometry import Geometry
from bidsmvpa.io.images.spaces import Volume


@pytest.mark.parametrize(
    ("tail_count", "column_count", "p"), [(1, 20, 0.05), (5, 100, 0.05), (4, 200, 0.02), (1, 40, 0.025)]
)
def test_a_corrected_p_on_a_threshold_is_exactly_on_it(tail_count, column_count, p):
    scores = np.roll(np.arange(column_count, dtype=float), tail_count)[None]
    assert (scores >= scores[0, 0]).sum() == tail_count
    (test,) = run_permutation_test(scores)
    assert test.p_fwe == p
    assert test.evidence == "above_chance"


@pytest.mark.parametrize(("shape", "column_count"), [((3, 2, 2), 30), ((9, 8, 7), 50), ((30, 25, 20), 600)])
def test_cluster_masses_and_their_p_equal_those_of_labelled_volumes(shape, column_count):
    volumes = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((*shape, column_count)), (1, 1, 1, 0))
    volumes[:2, :2, :2, 0] += 1
    scores = volumes.reshape(-1, column_count, order="F")
    features = np.arange(len(scores))
    correction = Correction(len(scores), Geometry(Volume(shape, np.eye(4)), features, {}).build_adjacency())
    correction.add(features, scores)
    _, clusters = correction.find_clusters()

    def compute_masses(z):
        labels, count = ndimage.label(z.reshape(shape, order="F") > CLUSTER_Z)
        return np.sort(ndimage.sum_labels(z, labels.ravel(order="F"), 1 + np.arange(count)))[::-1]

    column_masses = [compute_masses(z) for z in standardize_scores(scores).T]
    max_masses = np.array([masses.max(initial=0) for masses in column_masses])
    np.testing.assert_allclose(clusters["mass"], column_masses[0], rtol=1e-5)
    np.testing.assert_allclose(clusters["p_fwe"], [(max_masses >= mass).mean() for mass in column_masses[0]])
