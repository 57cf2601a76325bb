"""Inner folds have the grouping, gaps and balance of the outer folds."""

import numpy as np
import pytest

import bidsmvpa
from bidsmvpa.errors import UsageError
from bidsmvpa.records import TEST, TRAIN
from tests.model_selection.test_folds import compute_min_gap, make_design, make_table_plan

FAST_OPTIONS = {"permutations": 0, "random_runs": 0}


def compute_selection_rate(results, value):
    return results.tables["tuning"]["parameters"].str.contains(value).mean()


def test_one_class_per_run_is_tuned_in_balanced_folds():
    table = make_design(12, order="by_run")
    plan = make_table_plan(table)
    for inner in plan.get_inner_folds(plan.folds[0]).folds:
        assert table["label"][inner == TEST].mean() == 0.5
        assert table["label"][inner == TRAIN].mean() == 0.5


def test_a_numeric_target_per_subject_selects_the_better_penalty():
    """Many noisy features need a large penalty, which would score worst if pooled over single held-out subjects."""
    rates = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        y = rng.standard_normal(40)
        X = rng.standard_normal((40, 32)) + 0.3 * y[:, None]
        options = {"subjects": np.arange(40), "regress": True, "model": "ridge", **FAST_OPTIONS}
        results = bidsmvpa.decode(X, y, np.zeros(40), params={"alpha": [1e-3, 1e4]}, **options)
        rates.append(compute_selection_rate(results, "10000"))
    assert np.mean(rates) > 0.85


def test_tuning_does_not_reward_recognising_items(without_slow_checks):
    """The nearest neighbour is best only on items that it was trained on."""
    rng = np.random.default_rng(0)
    items = np.tile(np.arange(20), 6)
    runs = np.arange(120) // 20
    X = 1.5 * rng.standard_normal((20, 10))[items] + 0.1 * rng.standard_normal((120, 10)) + 1.2 * (items % 2)[:, None]
    options = {"model": "sklearn.neighbors:KNeighborsClassifier", "params": {"n_neighbors": [1, 25]}, **FAST_OPTIONS}
    assert compute_selection_rate(bidsmvpa.decode(X, items % 2, runs, **options), "25") == 0
    assert compute_selection_rate(bidsmvpa.decode(X, items % 2, runs, items=items, **options), "25") > 0.3
    with pytest.raises(UsageError, match="three or more"):
        bidsmvpa.decode(X, items % 2, runs, items=items % 4, **options)


def test_custom_folds_that_hold_out_sessions_get_such_inner_folds():
    table = make_design(8)
    sessions = table["session"]
    pairs = [(np.flatnonzero(sessions != session), np.flatnonzero(sessions == session)) for session in range(4)]
    plan = make_table_plan(table, cv=pairs)
    inner_folds = plan.get_inner_folds(plan.folds[0]).folds
    assert [set(sessions[inner == TEST]) for inner in inner_folds] == [{1}, {2}, {3}]


def test_segments_of_one_run_leave_gaps_within_training_too():
    table = make_design(1, repeats=60).assign(onset=4.0 * np.arange(120))
    plan = make_table_plan(table, cv="segment:4")
    for inner in plan.get_inner_folds(plan.folds[1]).folds:
        assert compute_min_gap(table, inner) >= 17
