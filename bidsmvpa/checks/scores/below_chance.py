"""Is the score in the null's lower tail?"""

from bidsmvpa.checks.rules import HAS_IMAGES, Requirement, describe_safer_folds
from bidsmvpa.inference.pvalues import run_permutation_test
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import Finding

_ALPHA = 0.025
_NOT_TESTABLE = "This needs 40 or more permutations or arrangements of the labels."
REQUIREMENTS = (HAS_IMAGES, Requirement(lambda evaluation: evaluation.plan.column_count * _ALPHA >= 1, _NOT_TESTABLE))
_FOLD_CAUSE = "Folds that mix runs often cause this, as neighbouring estimates are anticorrelated."
_LABEL_CAUSE = (
    "Check for labels swapped in some runs, and for an order that is reversed between runs. It can also be chance."
)


def check(evaluation: Evaluation) -> list[Finding]:
    """Test the lower tail of each target region's score, corrected over those regions."""
    cause = f"{_FOLD_CAUSE} {describe_safer_folds(evaluation)}" if evaluation.plan.mixes_runs else _LABEL_CAUSE
    tests = run_permutation_test(-evaluation.scores.values[list(evaluation.target_indices.values())])
    findings = []
    for name, test in zip(evaluation.target_indices, tests):
        if test.p_fwe <= _ALPHA:
            summary = f"The score is lower than chance explains (p = {test.p_fwe:.2g})."
            status, message = "warn", f"{summary} That is no evidence of information: do not flip it. {cause}"
        else:
            status, message = "pass", "The score is not unusually far below chance."
        findings.append(Finding("below_chance", status, message, name, test.p_fwe, margin=_ALPHA))
    return findings
