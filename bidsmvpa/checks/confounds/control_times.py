"""Does a control region decode at any time point? A brief artefact can be lost in the estimate of a whole trial."""

from collections.abc import Mapping
from itertools import product

import numpy as np

from bidsmvpa.checks.rules import FAIL_P, can_explain, is_decisive
from bidsmvpa.inference.pvalues import is_testable, run_permutation_test
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import Array, Finding

_CAUSE = "Something that is not specific to a region, such as a movement, goes with the target at that time."


def check(evaluation: Evaluation) -> list[Finding]:
    """Test the controls' time courses. There are no findings without ``--times`` or without a control."""
    if not (points := evaluation.samples.over_time):
        return []
    roles = dict(zip(evaluation.regions.names, evaluation.regions.roles))
    courses = evaluation.table_scores.get("timecourse", {})
    return make_finding(courses, roles, points.times, evaluation.plan.target.chance)


def make_finding(courses: Mapping[str, Array], roles: Mapping[str, str], times: Array, chance: float) -> list[Finding]:
    """Compare the controls' most significant point with each target's peak. ``courses`` are (times, columns)."""
    controls = [name for name in courses if roles[name] == "control"]
    if not controls or not is_testable(column_count := courses[controls[0]].shape[1]):
        return []
    tests = run_permutation_test(np.vstack([courses[name] for name in controls]))
    points = zip(tests, product(controls, times))
    best, (control, time) = min(points, key=lambda point: (point[0].p_fwe, -point[0].score))
    summary = f"The control region {control} scores {best.score:.2f} at {time:g} s (corrected p = {best.p_fwe:.2g})."
    if best.p_fwe > FAIL_P:
        message = f"No control decodes clearly at any time. {summary}"
        return [Finding("control_times", "pass", message, estimate=best.score)]
    peaks = {name: course[:, 0].max() - chance for name, course in courses.items() if roles[name] == "target"}
    findings = []
    for name, peak in peaks.items():
        status = "fail" if is_decisive(best.p_fwe, column_count) and can_explain(best.score - chance, peak) else "warn"
        findings.append(Finding("control_times", status, f"{summary} {_CAUSE}", name, best.score))
    return findings
