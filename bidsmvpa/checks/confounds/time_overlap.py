"""Is another trial decoded, at times when this trial's response has not begun or is over?"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from bidsmvpa.checks.rules import HAS_PERMUTATIONS
from bidsmvpa.inference.pvalues import ALPHA, is_testable, run_permutation_test
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import Array, Finding
from bidsmvpa.samples.events.overlap import measure_overlap

_INDEPENDENT_SECONDS = 4.0  # Times that are this far apart count as separate tests.
_NO_TRIALS = "This needs a label for each trial."
_UNPREDICTIVE = "From the event on, no time outside a trial's response holds that of another which predicts its target."
_ADVICE = (
    "So the score there need not be about this trial: do not say when the information starts or how long it lasts. "
    "In a new study, draw the order at random, or leave more time between trials."
)


def check(evaluation: Evaluation) -> list[Finding]:
    """Test the target regions from the event on. There are no findings without ``--times`` on BOLD."""
    samples, plan = evaluation.samples, evaluation.plan
    if not (points := samples.over_time) or not points.is_bold or "timecourse" not in evaluation.table_scores:
        return []
    if not samples.events:
        return [Finding("time_overlap", "not_run", _NO_TRIALS)]
    is_one_sided = bool(plan.layout.side.any()) and not evaluation.method.both_ways
    times = points.times[points.prestimulus_count :]
    rows = list(measure_overlap(samples.events, samples.target, times, is_one_sided))
    courses = {name: evaluation.table_scores["timecourse"][name] for name in evaluation.target_indices}
    first, *others = make_findings(courses, points.times, pd.DataFrame(rows, columns=["time", "p"]))
    return [replace(first, rows=rows, table="timeoverlap"), *others]


def make_findings(courses: Mapping[str, Array], times: Array, overlaps: pd.DataFrame) -> list[Finding]:
    """Test ``courses`` (times, columns) at the times that ``overlaps`` of any subjects show to be confounded."""
    if not len(confounded := _select_confounded_times(overlaps)):
        return [Finding("time_overlap", "pass", _UNPREDICTIVE)]
    if not is_testable(next(iter(courses.values())).shape[1]):
        return [Finding("time_overlap", "not_run", HAS_PERMUTATIONS.reason)]
    is_confounded = np.isin(times.round(6), confounded.round(6))
    parts = [course[is_confounded] for course in courses.values()]
    tests = run_permutation_test(np.vstack([np.vstack([part.mean(axis=0), part]) for part in parts]))
    p_values = np.reshape([test.p_fwe for test in tests], (len(parts), -1)).min(axis=1)
    windows = np.split(times[is_confounded], np.flatnonzero(np.diff(np.flatnonzero(is_confounded)) > 1) + 1)
    spans = " and ".join(f"{span[0]:g}{f' to {span[-1]:g}' * (len(span) > 1)} s" for span in windows)
    cause = (
        f"At {spans}, a trial's own response has not begun or is over, and the BOLD holds that of another trial which "
        "predicts its target."
    )
    findings = []
    for region, part, p in zip(courses, parts, p_values):
        status, advice = ("warn", _ADVICE) if p <= ALPHA else ("pass", "Nothing decodes there.")
        message = f"{cause} The score there reaches {part[:, 0].max():.2f} (corrected p = {p:.2g}). {advice}"
        findings.append(Finding("time_overlap", status, message, region, part[:, 0].max()))
    return findings


def _select_confounded_times(overlaps: pd.DataFrame) -> Array:
    """Combine the subjects' p by Fisher's method, or take the smallest if that is stronger. Correct over times."""
    if not len(overlaps):
        return np.zeros(0)
    by_time = overlaps.assign(log_p=np.log(overlaps["p"].clip(1e-300))).groupby("time")
    counts = by_time.size()
    p = np.minimum(chdtrc(2 * counts, -2 * by_time["log_p"].sum()), by_time["p"].min() * counts)
    return counts.index[p * len(np.unique(counts.index // _INDEPENDENT_SECONDS)) <= ALPHA].to_numpy()
