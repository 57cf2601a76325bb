"""The group's checks. One that gains from more subjects is judged again, and the others' findings are tallied."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtr

from bidsmvpa.analysis.verdict import PROBLEM_STATUSES, get_worst_status
from bidsmvpa.checks.alternatives.nuisance import FIXED_ORDER
from bidsmvpa.checks.confounds import control_roi, control_times, prestimulus, time_overlap
from bidsmvpa.checks.design import equidistance, random_runs
from bidsmvpa.checks.rules import has_effect
from bidsmvpa.checks.scores import amplitude, robustness
from bidsmvpa.errors import format_count
from bidsmvpa.group.alternatives import is_within_chance, merge_tallies, pool_alternatives
from bidsmvpa.inference.pvalues import is_testable, run_permutation_test
from bidsmvpa.io.results import Results, Subjects, format_subjects, stack_tables
from bidsmvpa.records import Array, Finding

_STOCHASTIC_CHECKS = ("order", "nuisance", "below_chance")  # A sound subject trips these up to one time in twenty.


class GroupChecks:
    """``table_scores`` has the group's scores (points, 1 + permutations) by table and region."""

    def __init__(self, results: Results, subjects: Subjects, table_scores: Mapping[str, Mapping[str, Array]]) -> None:
        self._results = results
        self._subjects = subjects
        self._table_scores = table_scores
        self._chance = results.metadata.chance
        self._roles = dict(zip(results.scores["region"], results.scores["role"]))
        self._targets = results.scores[results.scores["role"] == "target"]
        tests = run_permutation_test(np.vstack(list(table_scores["scores"].values())), list(self._roles.values()))
        self._tests = dict(zip(self._roles, tests))
        self._scores = stack_tables(subjects, "scores")
        self._checks = pd.concat([_read_checks(subject).assign(subject=label) for label, subject in subjects.items()])

    def run(self) -> list[Finding]:
        """Return the tallies, then the findings that were judged again."""
        findings = [*self._check_random_runs(), *self._check_controls(), *self._check_amplitudes()]
        significant = set(self._targets["region"][self._targets["evidence"] == "above_chance"])
        for region, variants in self._table_scores.get("robustness", {}).items():
            if is_testable(variants.shape[1]):
                findings.append(robustness.make_finding(region, variants, region in significant))
        if courses := self._table_scores.get("timecourse"):  # A leak too weak to show in a subject can show here.
            targets = {region: courses[region] for region in self._targets["region"]}
            times = self._results.tables["timecourse"]["time"].unique()
            findings += prestimulus.make_finding(targets, self._results.metadata.times_before, self._chance)
            findings += control_times.make_finding(courses, self._roles, times, self._chance)
            if subjects := {label: one for label, one in self._subjects.items() if one.has("timeoverlap")}:
                findings += time_overlap.make_findings(targets, times, stack_tables(subjects, "timeoverlap"))
        if all(subject.has("equidistance") for subject in self._subjects.values()):  # A small bias can add up.
            fits = [self._results.tables[key] for key in ("fits", "fitstimecourse") if self._results.has(key)]
            findings += equidistance.make_findings(stack_tables(self._subjects, "equidistance"), fits)
        remaining = self._checks[~self._checks["check"].isin([finding.check for finding in findings])]
        tallies = [tally for _, rows in remaining.groupby("check", sort=False) for tally in _count_findings(rows)]
        effects = zip(self._targets["region"], self._targets["score"] - self._chance)
        has_effects = {region: has_effect(effect, region in significant) for region, effect in effects}
        return (
            merge_tallies(tallies, list(pool_alternatives(self._subjects, has_effects)), len(self._subjects)) + findings
        )

    def _check_controls(self) -> Iterator[Finding]:
        controls = [region for region, role in self._roles.items() if role == "control"]
        distinctness = {}
        if all(subject.has("controlroi") for subject in self._subjects.values()):
            scores = stack_tables(self._subjects, "controlroi").groupby("region")["z"]
            for region, z in (scores.sum() / scores.count() ** 0.5).items():  # Stouffer's method.
                distinctness[str(region)] = control_roi.Evidence(z, min(len(controls) * float(ndtr(-z)), 1.0))
        sizes = self._scores.groupby("region")["n_features"].median().to_dict()
        arguments = (self._tests, distinctness, controls, sizes)
        for row in self._targets.itertuples():
            if controls and "untestable" not in (row.evidence, self._tests[row.region].evidence):
                yield control_roi.make_finding(row.region, *arguments, self._chance, row.n_subjects, "participants")

    def _check_amplitudes(self) -> Iterator[Finding]:
        rows = self._checks.query("check == 'amplitude' and status == 'info'")
        means = rows.groupby("region")[["estimate", "bound"]].mean()
        for row in self._targets.join(means, on="region", how="inner").itertuples():
            is_significant = row.evidence == "above_chance"
            yield amplitude.make_finding(row.region, row.score, row.estimate, row.bound, self._chance, is_significant)

    def _check_random_runs(self) -> Iterator[Finding]:
        moments = {
            label: subject.tables.read("randomruns").groupby(["region", "runs"])["score"].agg(["mean", "var"]).unstack()
            for label, subject in self._subjects.items()
            if subject.has("randomruns")
        }
        if not moments:
            return
        is_judged = self._checks.query("check == 'random_runs'")["status"].isin(["pass", "inconclusive", "fail"]).any()
        table, scores = pd.concat(moments, names=["subject"]).swaplevel().sort_index(), self._results.scores
        for row in scores[scores["region"].isin(table.index.get_level_values("region"))].itertuples():
            rows = table.loc[row.region]
            true, random = rows["mean", "true"], rows["mean", "random"]
            error = np.sqrt(np.nanmax([rows["var", "random"].mean(), (random - true).var(), 0]) / len(rows))
            estimates = (true.mean(), random.mean(), error, row.score - self._chance)
            context = (is_judged, len(rows), "participants", self._results.metadata.metric)
            yield replace(random_runs.make_finding(*estimates, *context), region=row.region)


def _read_checks(results: Results) -> pd.DataFrame:
    """Messages are kept only where something is wrong: with an atlas, they would fill the memory."""
    checks = results.tables.read("checks")
    messages = checks["message"].astype(object).mask(checks["status"].isin(["pass", "info"]), "")
    return checks[["check", "status", "region", "estimate", "bound"]].assign(message=messages)


def _count_findings(rows: pd.DataFrame) -> Iterator[Finding]:
    """Yield a finding for the design and for each region in which any subject raised the check of ``rows``."""
    check = rows["check"].iloc[0]
    completed = rows[rows["status"] != "not_run"]
    count = completed["subject"].nunique()
    # With many subjects, a stochastic check is always inconclusive in some.
    raised = completed[completed["status"].isin(("fail", "warn") if check in _STOCHASTIC_CHECKS else PROBLEM_STATUSES)]
    if not count:
        yield Finding(check, "not_run", rows["message"].iloc[0])
    elif not len(raised):
        outcome = "No warning or failure" if (completed["status"] == "inconclusive").any() else "Nothing found"
        yield Finding(check, "pass", f"{outcome} in the {format_count(count, 'participant')} checked.", estimate=0)
    for region, findings in raised.groupby(raised["region"].fillna(""), sort=False):
        names = findings["subject"].unique()
        status = get_worst_status(findings["status"])
        is_fixed = findings["message"].str.contains(FIXED_ORDER, regex=False)
        example = findings[is_fixed if is_fixed.any() else findings["status"] == status].iloc[0]
        summary = f"Raised in {len(names)} of {count} participants ({format_subjects(names)})"
        can_downgrade = check in _STOCHASTIC_CHECKS and (check, status) != ("order", "warn")  # A fact of the design.
        if can_downgrade and is_within_chance(len(names), count):
            summary += ", which chance could explain"
            status = "warn" if status == "fail" else "info"
        message = f"{summary}. For sub-{example['subject']}: {example['message']}"
        yield Finding(check, status, message, str(region) or None, len(names))
