"""Activation patterns, against regressions on scikit-learn's held-out decision values."""

import numpy as np
import pytest
from scipy.stats import linregress
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from bidsmvpa.analysis.analyse import plan_analysis
from bidsmvpa.analysis.saved_maps import _compute_activation_patterns
from bidsmvpa.api.arrays import make_samples
from bidsmvpa.options import Method
from bidsmvpa.records import FeatureSets

RUNS = np.repeat(np.arange(4), 12)
ESTIMATOR = "sklearn.linear_model:RidgeClassifier"


def simulate_samples(class_count):
    rng = np.random.default_rng(0)
    y = np.concatenate([rng.permutation(12) % class_count for _ in range(4)])
    return (rng.normal(size=(48, 6)) + rng.normal(size=(class_count, 6))[y]).astype(np.float32), y


def compute_patterns(X, y, **options):
    method = Method(normalize="none", permutations=0, **options)
    evaluation = plan_analysis(make_samples(X, y, RUNS), method, FeatureSets.from_regions({"r": np.arange(6)}))
    return _compute_activation_patterns(evaluation, np.arange(6))


def compute_slopes(X, decisions):
    return [linregress(decisions, feature.astype(float)).slope for feature in X.T]


@pytest.mark.parametrize(("model", "class_count"), [("ridge", 2), ("ridge", 3), (ESTIMATOR, 2)])
def test_patterns_are_slopes_on_decision_values(model, class_count):
    X, y = simulate_samples(class_count)
    decisions = cross_val_predict(
        RidgeClassifier(), X, y, groups=RUNS, cv=LeaveOneGroupOut(), method="decision_function"
    )
    columns = [-decisions, decisions] if class_count == 2 else decisions.T
    expected = [compute_slopes(X, column) for column in columns]
    np.testing.assert_allclose(compute_patterns(X, y, model=model), expected, atol=1e-4)


def test_a_fold_without_a_class_is_omitted_from_its_pattern():
    X, y = simulate_samples(3)
    first, second = np.flatnonzero(RUNS < 2), np.flatnonzero(RUNS >= 2)
    folds = [(first, second), (second[y[second] != 2], first)]
    decisions = RidgeClassifier().fit(X[first], y[first]).decision_function(X[second])
    expected = compute_slopes(X[second], decisions[:, 2])
    np.testing.assert_allclose(compute_patterns(X, y, model=ESTIMATOR, cv=folds)[2], expected, atol=1e-4)
