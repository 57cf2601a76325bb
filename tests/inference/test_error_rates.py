"""Statistical tests hold their level, have power, and do not depend on the unit."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.svm import SVC

import bidsmvpa
from benchmarks.calibration.__main__ import run_named_null
from bidsmvpa import BidsMvpaError
from bidsmvpa.analysis.analyse import analyse
from bidsmvpa.options import Method
from bidsmvpa.records import FeatureSets, Samples
from bidsmvpa.records.metadata import SampleMetadata
from bidsmvpa.samples.events.targets import make_class_target

RUNS = np.repeat(np.arange(12), 12)


def shuffle_within_runs(rng, labels, run_count=12):
    return np.concatenate([rng.permutation(labels) for _ in range(run_count)])


@pytest.mark.long
def test_noise_with_unequal_classes_is_rarely_significant(without_slow_checks):
    rng = np.random.default_rng(0)
    p_values = []
    for _ in range(200):
        X = rng.standard_normal((144, 50))
        y = shuffle_within_runs(rng, [0] * 10 + [1] * 2)
        p_values.append(bidsmvpa.decode(X, y, RUNS, subjects=RUNS, cv="subject", permutations=99, random_runs=0).p)
    assert np.mean(np.array(p_values) <= 0.05) <= 0.08


def test_a_perfect_score_has_a_tight_interval():
    rng = np.random.default_rng(0)
    y = shuffle_within_runs(rng, [0, 1])
    results = bidsmvpa.decode(rng.standard_normal((24, 30)) + 3 * y[:, None], y, RUNS[::6])
    assert results.score == 1
    assert results.ci_low == pytest.approx(0.8, abs=0.06)


@pytest.mark.parametrize(("offset", "is_amplitude"), [(1.0, True), (0.0, False)])
def test_amplitude_is_distinguished_from_pattern(offset, is_amplitude):
    rng = np.random.default_rng(0)
    y = shuffle_within_runs(rng, [0, 1] * 6)
    X = rng.standard_normal((144, 40)) + y[:, None] * (offset if is_amplitude else np.resize([-0.7, 0.7], 40))
    results = bidsmvpa.decode(X, y, RUNS)
    check = results.checks.set_index("check").loc["amplitude"]
    assert check["status"] == "info"
    assert (check["estimate"] < 0.65) == is_amplitude
    assert ("mean response alone" in repr(results)) == is_amplitude


def simulate_regression():
    rng = np.random.default_rng(0)
    y = rng.standard_normal(144)
    return rng.standard_normal((144, 40)) + 0.3 * np.outer(y, rng.standard_normal(40)), y


@pytest.mark.parametrize("unit", [1e-13, 1e-9, 1e12])
def test_default_models_ignore_the_unit(unit):
    X, y = simulate_regression()
    for labels, options in ((y, {"regress": True}), (y > 0, {})):
        plain, scaled = (bidsmvpa.decode(X * scale, labels, RUNS, permutations=19, **options) for scale in (1, unit))
        assert scaled.score == pytest.approx(plain.score)
        assert scaled.p == pytest.approx(plain.p)


@pytest.mark.parametrize("unit", [1e-13, 1e-9, 1e-4, 1e-2])
@pytest.mark.parametrize(
    ("name", "oracle"), [("ridge", Ridge()), ("svm", SVC(kernel="linear")), ("logistic", LogisticRegression(tol=1e-12))]
)
def test_a_named_model_equals_scikit_learns_or_raises(name, oracle, unit):
    X, y = simulate_regression()
    y = y if name == "ridge" else y > np.repeat(np.median(y.reshape(12, 12), axis=1), 12)
    options = {"model": name, "regress": name == "ridge", "normalize": "none", "permutations": 0, "random_runs": 0}
    if unit < 1e-7:
        with pytest.raises(BidsMvpaError, match=r"[Rr]escale|[Mm]ultiply"):
            bidsmvpa.decode(X * unit, y, RUNS, **options)
        return
    actual = bidsmvpa.decode(X * unit, y, RUNS, **options).predictions
    expected = cross_val_predict(oracle, X * unit, y, groups=RUNS, cv=LeaveOneGroupOut())
    if name == "ridge":
        assert actual == pytest.approx(expected)
    else:
        assert (actual.astype(str) == expected.astype(str)).mean() >= 0.98


def test_constant_or_masked_data_are_rejected():
    X, y = simulate_regression()
    with pytest.raises(BidsMvpaError, match=r"vary|varies|constant"):
        bidsmvpa.decode(np.ones_like(X), y, RUNS, regress=True)
    with pytest.raises(BidsMvpaError, match="mask"):
        bidsmvpa.decode(np.ma.masked_greater(X, 2), y > 0, RUNS)


def test_a_rare_class_is_not_decoded_across_participants_from_its_centring_offset():
    assert run_named_null("across participants, classes of 6:1", 60)["Mean score minus chance"] < 0.025
    assert run_named_null("across participants, classes of 6:1, `gnb`", 12)["False positives"] < 0.2


def test_naive_bayes_does_not_decode_that_a_mean_of_fewer_trials_is_noisier():
    table = pd.DataFrame({"subject": np.arange(96) // 12, "chunk": np.arange(96) // 3})
    labels = np.arange(96) % 3
    X = np.random.default_rng(0).standard_normal((96, 200)) * np.where(labels, 1, 0.4)[:, None]
    samples = Samples(X, table, make_class_target(labels), metadata=SampleMetadata(estimator="condition"))
    method = Method(model="gnb", cv="subject", permutations=0)
    scores = analyse(samples, method, FeatureSets.from_regions({"a": np.arange(200)})).tables["scores"]
    assert scores["score"][0] < 0.5  # With a variance for each class it is over 0.6.
