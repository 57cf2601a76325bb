"""A neighbouring trial that predicts the class must not pass as information that lasts."""

import numpy as np
import pytest

from bidsmvpa.group.aggregation import aggregate_results
from tests.checks.test_alternatives import analyse_study, draw_patterns, get_check, make_trials


def analyse_order(switch_probability, seed=0, times="0:24", gaps=(8, 8), **options):
    """Each trial's own response is over at 12 s."""

    def draw_run(rng):
        labels = np.cumsum(rng.random(24) < switch_probability) % 2
        events = make_trials(labels, keep=(rng.random(24) < 0.4) * 1)
        return events.assign(onset=4 + np.cumsum(rng.uniform(*gaps, 24)).round(2)), draw_patterns(2, 1.5)[labels]

    return analyse_study(draw_run, seed, times=times, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"samples": "condition", "run_count": 8},
        {"where": ("keep=1",), "gaps": (12, 12)},
        {"gaps": (10, 26), "run_count": 10, "times": "2:18"},
        {"train": ("keep=1",), "test": ("keep=0",), "train_times": "glm"},
    ],
)
def test_a_late_score_from_the_next_trials_warns(options, without_slow_checks):
    results = analyse_order(0.9, **options)
    assert results.tables["timecourse"].query("time > 12")["p_fwe"].min() <= 0.05
    assert get_check(results, "time_overlap")["status"] == "warn"
    assert 6 not in set(results.tables["timeoverlap"]["time"])


@pytest.mark.parametrize(("switch_probability", "times"), [(0.5, "0:24"), (0.85, "2:10")])
def test_a_random_order_or_times_within_the_response_pass(switch_probability, times, without_slow_checks):
    assert get_check(analyse_order(switch_probability, times=times), "time_overlap")["status"] == "pass"


@pytest.mark.parametrize(("first_probability", "expected"), [(0.5, "pass"), (0.95, "warn")])
def test_the_group_warns_if_one_participant_s_order_gives_its_late_score(
    first_probability, expected, without_slow_checks
):
    subjects = {str(seed): analyse_order(0.5 if seed else first_probability, seed) for seed in range(4)}
    assert get_check(aggregate_results(subjects, 199, 0), "time_overlap")["status"] == expected
