"""Can the target be decoded before its event?"""

from collections.abc import Mapping

import numpy as np

from bidsmvpa.checks.rules import FAIL_P, HAS_PERMUTATIONS, Z_95, can_explain, is_decisive
from bidsmvpa.inference.pvalues import is_testable, run_permutation_test, standardize_scores
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import Array, Finding

_NO_BASELINE = "No time point lies clearly before the event. Start the times earlier."
_CAUSES = (
    "Either the order of trials lets the last trial predict this one, or something leaks backwards: onsets that are "
    "too late, or a filter that spreads a response in time. Look at the check of the order and at the onsets."
)


def check(evaluation: Evaluation) -> list[Finding]:
    """Test the target regions' time points before the event. There are no findings without ``--times``."""
    if not (points := evaluation.samples.over_time) or "timecourse" not in evaluation.table_scores:
        return []
    courses = {name: evaluation.table_scores["timecourse"][name] for name in evaluation.target_indices}
    return make_finding(courses, points.prestimulus_count, evaluation.plan.target.chance)


def make_finding(courses: Mapping[str, Array], before: int, chance: float) -> list[Finding]:
    """Test the first ``before`` times of ``courses`` (times, columns), and their mean: a leak may be brief or long."""
    if not before or not is_testable(next(iter(courses.values())).shape[1]):
        return [Finding("prestimulus", "not_run", HAS_PERMUTATIONS.reason if before else _NO_BASELINE)]
    baselines = [np.vstack([course[:before].mean(axis=0), course[:before]]) for course in courses.values()]
    p_values = np.reshape([test.p_fwe for test in run_permutation_test(np.vstack(baselines))], (len(courses), -1))
    findings = []
    for (region, course), baseline, p in zip(courses.items(), baselines, p_values.min(axis=1)):
        peak = course[:, 0].max() - chance
        row = baseline[standardize_scores(baseline)[:, 0].argmax() if p <= FAIL_P else 0]
        score, bound = row[0], row[0] + Z_95 * row[1:].std()
        if p <= FAIL_P:
            status = "fail" if is_decisive(p, course.shape[1]) and can_explain(score - chance, peak) else "warn"
            advice = _CAUSES
        elif not any(test.significant for test in run_permutation_test(course)):
            status, advice = "info", "No time point decodes clearly by itself, so there is nothing to compare."
        elif bound - chance < peak / 2:
            status, advice = "pass", "The information comes with the event."
        else:
            status, advice = "inconclusive", "Half of the effect could be there already. More trials would settle it."
        summary = f"Before the event the score is {score:.2f} (corrected p = {p:.2g})"
        message = f"{summary}, and at its peak {peak + chance:.2f}. {advice}"
        findings.append(Finding("prestimulus", status, message, region, score, bound, chance + peak / 2))
    return findings
