"""How much of the effect survives each recorded variable, the timing, the time in the run, and other events?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bidsmvpa.checks.alternatives import neighbours
from bidsmvpa.checks.alternatives.candidates import Candidates
from bidsmvpa.checks.alternatives.judgement import CHECK_NAMES, Alternative, make_findings
from bidsmvpa.checks.rules import has_effect
from bidsmvpa.errors import format_list
from bidsmvpa.inference.pvalues import compute_p_values
from bidsmvpa.inference.sequences import index_within_runs
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import Finding, factorize_columns, find_first_rows, is_constant_within
from bidsmvpa.samples.events.nuisances import NUISANCE_PREFIX

_REASONS = {
    "order": "This needs onsets, and decoded events.",
    "nuisance": "This needs another recorded variable: a column, onsets, or head motion.",
    "neighbours": "This needs BOLD series whose decoded events each come with another event, such as a cue.",
}
_NO_DECODING = "This needs decoding, or classes that recur. To allow for a variable in RSA, add --rsa column:NAME."
FIXED_ORDER = "Every run has the same order, so anything locked to time in the run is decoded too."


def check(evaluation: Evaluation) -> list[Finding]:
    """Test every alternative in every target region. Without images, only its association with the target."""
    plan = evaluation.plan
    is_recurring = not is_constant_within(plan.layout.chunk, plan.target.codes)
    if evaluation.method.no_decoding and (evaluation.method.rsa is None or not is_recurring):
        return [Finding(name, "not_run", _NO_DECODING) for name in ("order", "nuisance")]
    findings = list(_check_decoding(evaluation) if evaluation.plan.has_labels else _check_forward_model(evaluation))
    findings += neighbours.check_design(evaluation)
    completed = {finding.check for finding in findings}
    findings += [Finding(name, "not_run", _REASONS[name]) for name in CHECK_NAMES if name not in completed]
    named = [
        name.removeprefix(NUISANCE_PREFIX) for name in evaluation.samples.table if name.startswith(NUISANCE_PREFIX)
    ]
    tested = {
        row["nuisance"].removesuffix(" of the other events") for finding in findings for row in finding.rows or ()
    }
    if untested := [name for name in named if name not in tested]:
        note = f" Not usable, being constant within runs or unique to each sample: {format_list(untested)}."
        findings = [replace(row, message=row.message + note) if row.check == "nuisance" else row for row in findings]
    return sorted(findings, key=lambda finding: CHECK_NAMES.index(finding.check))


def _check_decoding(evaluation: Evaluation) -> Iterator[Finding]:
    if (candidates := Candidates(evaluation)).is_empty:
        return
    is_fixed = _has_fixed_order(evaluation)

    def classify_rows(rows: list[Alternative], is_explainable: bool) -> list[Finding]:
        rows = [replace(row, p=0.0) if is_fixed and row.check == "order" else row for row in rows]
        return [_add_fixed_order(finding) if is_fixed else finding for finding in make_findings(rows, is_explainable)]

    def check_region(name: str) -> list[Finding]:
        columns = evaluation.regions[evaluation.target_indices[name]]
        rows, template = candidates.test_features(evaluation.samples.X, columns, name)
        rows += neighbours.estimate_leaks(evaluation, columns, template)
        return classify_rows(rows, has_effect(evaluation.get_effect(name), evaluation.tests[name].significant))

    if not evaluation.target_indices:
        yield from classify_rows(candidates.list_associations(), False)
    raised = set()
    for findings in evaluation.executor.map("Alternative explanations", check_region, list(evaluation.target_indices)):
        raised |= {(finding.check, finding.region) for finding in findings if finding.status in ("warn", "fail")}
        yield from findings
    for peak in evaluation.peaks:  # An effect can be confined to a cluster or a moment, and so can its explanation.
        for finding in make_findings(candidates.test_features(peak.X, peak.columns, peak.region)[0], True):
            if finding.status in ("warn", "fail") and (finding.check, peak.region) not in raised:
                raised.add((finding.check, peak.region))
                yield replace(finding, status="warn", message=f"At {peak.description}: {finding.message}", rows=None)


def _check_forward_model(evaluation: Evaluation) -> Iterator[Finding]:
    """A forward model has no classes to attribute, so only ask whether the stimuli predict a nuisance."""
    if nuisances := evaluation.samples.nuisances:
        scores = evaluation.decode_arrays([nuisance.values for nuisance in nuisances], evaluation.plan)
        role = "recorded" if evaluation.target_indices else "named"
        tests = zip(nuisances, scores.observed.tolist(), compute_p_values(scores.values).tolist())
        rows = [Alternative(None, "nuisance", item.name, item.kind, role, "", r, r, p) for item, r, p in tests]
        yield from make_findings(rows, False)


def _has_fixed_order(evaluation: Evaluation) -> bool:
    """Return whether the runs agree trial by trial, or all present the classes consecutively, as in AAAABBBB."""
    layout = evaluation.plan.layout
    if evaluation.samples.metadata.estimator == "condition":  # Such a sample has no position in its run.
        return False
    rows = layout.order[np.sort(find_first_rows(layout.block[layout.order]))]
    runs, codes = factorize_columns(layout.chunk[rows]), evaluation.plan.target.codes[rows]
    is_change = np.append(True, np.diff(factorize_columns(runs, codes)) != 0)
    if is_change.sum() == factorize_columns(runs, codes).max() + 1:
        runs, codes = runs[is_change], codes[is_change]
    positions = index_within_runs(runs)
    return bool(runs.any() and positions.any() and is_constant_within(codes, positions))


def _add_fixed_order(finding: Finding) -> Finding:
    """The regressors cover only slow trends, so a fixed order is never cleared."""
    if finding.check != "order":
        return finding
    if finding.status in ("warn", "fail"):
        return replace(finding, message=f"{FIXED_ORDER} {finding.message}")
    return replace(finding, status="warn", message=f"{FIXED_ORDER} Give each run its own order.")
